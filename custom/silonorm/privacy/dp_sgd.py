"""DP-SGD's gradient (Abadi et al. 2016).

    g = (Σ_j g_j·min(1, C/‖g_j‖) + N(0, (z·C)²)) / B

The sum is over a Poisson sample of the images, and B is that sample's expected size. Adding or removing one
image moves the sum by at most C. Opacus's optimiser is not used because its noise comes from a seeded
generator, nor are its per-sample gradients, which fail on in-place operations or on DenseNet.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from silonorm.nn.per_sample import Loss, per_sample_gradients
from silonorm.nn.roles import trainable_weights
from silonorm.privacy.randomness import with_noise
from silonorm.privacy.settings import PrivacySettings

# Per-sample gradients are held for this many values at a time: 256 MB in float32.
_VALUES_AT_ONCE = 1 << 26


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
    total = {name: torch.zeros_like(tensor) for name, tensor in trainable_weights(network).items()}
    for inputs, labels in pieces:
        gradients = per_sample_gradients(network, inputs, labels, loss)
        norms = torch.stack([each.reshape(len(each), -1).norm(dim=1) for each in gradients.values()]).norm(
            dim=0
        )
        # An image whose gradient is not finite counts as zero, since a failure would betray it.
        factors = (settings.clip / norms.clamp_min(settings.clip)).nan_to_num(0)
        for name, each in gradients.items():
            total[name] += torch.tensordot(factors, each.nan_to_num(0, 0, 0), dims=1)
    deviation = settings.noise_multiplier * settings.clip
    return {name: (with_noise(sum_, deviation) / expected_size).to(sum_) for name, sum_ in total.items()}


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
    last_image_gradients = []
    for before in (1, 2):
        # The same dropout both times.
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else []):
            try:
                each = per_sample_gradients(
                    network.train(), inputs[[before, 0]], labels, functional.cross_entropy
                )
            except (RuntimeError, ValueError) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                return f"it gives no gradient for a single image ({reason}). Use privacy.unit: site"
        last_image_gradients.append(torch.cat([gradient[1].flatten() for gradient in each.values()]))
    first, second = last_image_gradients
    # Each image passes alone, but a layer may remember the one before.
    if (first - second).norm() > 1e-3 * first.norm():
        return "one image's gradient depends on the other images of its batch. Use privacy.unit: site"
    return None
