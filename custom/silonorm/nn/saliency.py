"""Where a network finds its evidence for a class (HiResCAM, Draelos and Carin 2020).

    map = max(0, Σ_c A_c · ∂s/∂A_c)

A is the last feature map, and s the class's log odds. Before global pooling and one linear layer, that is
Grad-CAM. MONAI's needs the layer's name, and its hooks fail on in-place activations.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.errors import ConfigError

_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


def saliency(network: nn.Module, inputs: Tensor, target: int) -> Tensor:
    """For 1 × C × H × W inputs: H × W values, where 1 is as strong as any evidence, for the class or against it."""
    last: list[Tensor] = []

    def keep(layer: nn.Module, arguments: object, output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.dim() == 4 and min(output.shape[2:]) > 1):
            return None
        last[:] = [output]
        # The next layer may work in place.
        return output.clone()

    layers = (
        layer for layer in network.modules() if not [*layer.children()] and not isinstance(layer, _POOLS)
    )
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        with torch.enable_grad():
            logits = network.eval()(inputs.detach().requires_grad_())[0]
            if not last:
                raise ConfigError("This model has no feature map, so --explain has nothing to draw.")
            others = torch.cat([logits[:target], logits[target + 1 :]])
            [gradient] = torch.autograd.grad(logits[target] - others.logsumexp(0), last)
    finally:
        for hook in hooks:
            hook.remove()
    evidence = (gradient * last[0].detach()).sum(dim=1, keepdim=True)
    evidence = functional.interpolate(evidence, inputs.shape[2:], mode="bilinear")[0, 0]
    return (evidence.relu() / evidence.abs().max().clamp_min(torch.finfo(evidence.dtype).tiny)).cpu()
