"""Where a network finds its evidence for a class (HiResCAM, Draelos and Carin 2020).

    map = max(0, Σ_c A_c · ∂s/∂A_c)

A is the last feature map, and s the class's log odds. Before global pooling and one linear layer, that is
Grad-CAM. MONAI's needs the layer's name, and draws a strided network's map half a cell out of place.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.errors import ConfigError

_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


class _LastMap:
    """A forward hook. Cell i of the map is centred on the input's pixel `start + i·step`, on each axis."""

    def __init__(self, inputs: Tensor) -> None:
        self.values: Tensor | None = None
        self.size, self.start, self.step = np.array(inputs.shape[2:]), np.zeros(2), np.ones(2)

    def __call__(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.dim() == 4 and min(output.shape[2:]) > 1):
            return None
        size = np.array(output.shape[2:])
        if (size != self.size).any():
            # A layer of another kind is taken to pool evenly.
            kernel = stride = self.size / size
            padding = np.zeros(2)
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) and not isinstance(
                layer.padding, str
            ):
                kernel, stride, padding = map(np.array, (layer.kernel_size, layer.stride, layer.padding))
            self.start = self.start + self.step * ((kernel - 1) / 2 - padding)
            self.size, self.step = size, self.step * stride
        self.values = output
        # The next layer may work in place.
        return output.clone()

    def on_input(self, values: Tensor, shape: torch.Size) -> Tensor:
        rows, columns = (
            torch.from_numpy(2 * (np.arange(side) - start) / step / (size - 1) - 1)
            for side, start, step, size in zip(shape, self.start, self.step, self.size, strict=True)
        )
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)[None].to(values)
        return functional.grid_sample(values, grid, padding_mode="border", align_corners=True)[0, 0]


def saliency(network: nn.Module, inputs: Tensor, target: int) -> Tensor:
    """For 1 × C × H × W inputs: H × W values, of which 1 is the strongest evidence for or against."""
    last = _LastMap(inputs)
    layers = (
        layer for layer in network.modules() if not [*layer.children()] and not isinstance(layer, _POOLS)
    )
    hooks = [layer.register_forward_hook(last) for layer in layers]
    try:
        with torch.enable_grad():
            logits = network.eval()(inputs.detach().requires_grad_())[0]
            if last.values is None:
                raise ConfigError("This model has no feature map, so --explain has nothing to draw.")
            others = torch.cat([logits[:target], logits[target + 1 :]])
            [gradient] = torch.autograd.grad(logits[target] - others.logsumexp(0), last.values)
    finally:
        for hook in hooks:
            hook.remove()
    evidence = (gradient * last.values.detach()).sum(dim=1, keepdim=True).cpu()
    scale = evidence.abs().max().clamp_min(torch.finfo(evidence.dtype).tiny)
    return last.on_input(evidence.relu() / scale, inputs.shape[2:])
