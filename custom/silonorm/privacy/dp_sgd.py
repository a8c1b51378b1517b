"""DP-SGD's gradient (Abadi et al. 2016), from Opacus's per-sample gradients.

    g = (Σ_j g_j·min(1, C/‖g_j‖) + N(0, (z·C)²)) / B

The sum is over a Poisson sample of the images, and B is that sample's expected size. Adding or removing one
image moves the sum by at most C. Opacus's optimiser is not used because its noise comes from a seeded
generator, nor are its hooks, which fail on the in-place operations of torchvision's networks.
"""

import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from silonorm.privacy.randomness import with_noise
from silonorm.privacy.settings import PrivacySettings

# Per-sample gradients are held for this many values at a time: 256 MB in float32.
_VALUES_AT_ONCE = 1 << 26

# The mean loss of logits and labels.
Loss = Callable[[Tensor, Tensor], Tensor]


def images_at_once(network: nn.Module) -> int:
    return max(1, _VALUES_AT_ONCE // sum(parameter.numel() for parameter in network.parameters()))


def private_gradient(
    network: nn.Module,
    pieces: Iterable[tuple[Tensor, Tensor]],
    loss: Loss,
    expected_size: float,
    settings: PrivacySettings,
) -> dict[str, Tensor]:
    """`pieces` are the inputs and labels of one sample, which may be empty."""
    total = {name: torch.zeros_like(tensor) for name, tensor in _trainable(network).items()}
    for inputs, labels in pieces:
        gradients = per_sample_gradients(network, inputs, labels, loss)
        norms = torch.stack([each.flatten(1).norm(dim=1) for each in gradients.values()]).norm(dim=0)
        # An image whose gradient is not finite counts as zero, since a failure would betray it.
        factors = (settings.clip / norms.clamp_min(settings.clip)).nan_to_num(0)
        for name, each in gradients.items():
            total[name] += torch.tensordot(factors, each.nan_to_num_(0, 0, 0), dims=1)
    deviation = settings.noise_multiplier * settings.clip
    return {name: (with_noise(sum_, deviation) / expected_size).to(sum_) for name, sum_ in total.items()}


def per_sample_gradients(network: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss) -> dict[str, Tensor]:
    # Importing Opacus takes seconds, which studies without it need not pay.
    from opacus.grad_sample import GradSampleModuleExpandedWeights

    wrapped = GradSampleModuleExpandedWeights(network, loss_reduction="mean")
    try:
        loss(wrapped(inputs), labels).backward()
        found = {name: getattr(tensor, "grad_sample", None) for name, tensor in _trainable(network).items()}
        return {name: each for name, each in found.items() if each is not None}
    finally:
        wrapped.cleanup()


def network_problem(network: nn.Module, inputs: Tensor) -> str | None:
    """Why DP-SGD cannot protect this network. `inputs` are three made-up images."""
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm):
            return (
                f"its BN layer {name} mixes the images of a batch, so no image's share of the gradient can "
                "be bounded. Use model.norm: group, or privacy.unit: site"
            )
    stored = network.state_dict()
    for name, buffer in network.named_buffers():
        if name in stored and buffer.is_floating_point():
            return f"its buffer {name} could carry the images past the noise. Use privacy.unit: site"
    labels = torch.zeros(2, dtype=torch.long, device=inputs.device)
    first_image_gradients = []
    for partner in (1, 2):
        # The same dropout both times.
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else []), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                each = per_sample_gradients(
                    network.train(), inputs[[0, partner]], labels, functional.cross_entropy
                )
            except (RuntimeError, NotImplementedError) as error:
                reason = str(error).splitlines()[0].rstrip(".")
                return f"Opacus cannot take its per-image gradients ({reason}). Use privacy.unit: site"
        first_image_gradients.append(torch.cat([gradient[0].flatten() for gradient in each.values()]))
    first, second = first_image_gradients
    if (first - second).norm() > 1e-3 * first.norm():
        return "one image's gradient depends on the other images of its batch. Use privacy.unit: site"
    return None


def _trainable(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
