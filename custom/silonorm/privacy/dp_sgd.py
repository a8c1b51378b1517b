"""DP-SGD's gradient (Abadi et al. 2016).

    g = (Σ_j g_j·min(1, C/‖g_j‖) + N(0, (z·C)²)) / B

The sum is over a Poisson sample of units, and B is its expected number of images. A unit is an image, or a
patient, whose g_j is the sum over their images. Adding or removing one unit moves the sum by at most C.

Opacus's optimiser is not used because its noise comes from a seeded generator, nor are its per-sample
gradients, which fail on in-place operations or on DenseNet.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors
from silonorm.nn.norm.normaliser import Frozen
from silonorm.nn.per_sample import Loss, per_sample_gradients
from silonorm.nn.roles import batch_norm_layers, trainable_weights
from silonorm.privacy.randomness import with_noise

# Per-sample gradients are held for this many values at a time: 256 MB in float32.
_VALUES_AT_ONCE = 1 << 26
# Activations count too: networks make about so many values of each input value.
_ACTIVATIONS_PER_VALUE = 32


class Mechanism(NamedTuple):
    clip: float
    # z·C, or one site's share of it.
    deviation: float
    expected_size: float


class Piece(NamedTuple):
    """Some images of a sample. Those of one unit follow each other, and may go on in the next piece."""

    inputs: Tensor
    labels: Tensor
    units: Tensor


def images_at_once(network: nn.Module, image_shape: tuple[int, ...]) -> int:
    weights = sum(each.numel() for each in trainable_weights(network).values())
    return max(1, _VALUES_AT_ONCE // (weights + _ACTIVATIONS_PER_VALUE * math.prod(image_shape)))


def private_gradient(
    network: nn.Module, normaliser: Frozen | None, pieces: Iterable[Piece], loss: Loss, mechanism: Mechanism
) -> Tensors:
    """`pieces` make one sample, which may be empty. `normaliser` is that of `model.norm`."""
    total, clip = (
        {name: torch.zeros_like(each) for name, each in trainable_weights(network).items()},
        mechanism.clip,
    )
    with normaliser.held(network) if normaliser else nullcontext(dict) as completed:
        for gradients in _by_unit(network, pieces, loss):
            norms = torch.stack(
                [each.reshape(len(each), -1).norm(dim=1) for each in gradients.values()]
            ).norm(dim=0)
            # A unit whose gradient is not finite counts as zero, since a failure would betray it.
            factors = (clip / norms.clamp_min(clip)).nan_to_num(0)
            for name, each in gradients.items():
                finite = each if norms.isfinite().all() else each.nan_to_num(0, 0, 0)
                total[name] += torch.tensordot(factors, finite, dims=1)
    noisy = {name: with_noise(sum_, mechanism.deviation) for name, sum_ in total.items()}
    return completed({name: (each / mechanism.expected_size).to(total[name]) for name, each in noisy.items()})


def _by_unit(network: nn.Module, pieces: Iterable[Piece], loss: Loss) -> Iterator[Tensors]:
    """Gradients with a row for each unit. A piece's last unit waits until it is known to be whole."""
    waiting: Tensors = {}
    waiting_unit = None
    for inputs, labels, units in pieces:
        gradients = per_sample_gradients(network, inputs, labels, loss)
        distinct, rows = units.to(labels.device).unique_consecutive(return_inverse=True)
        if len(distinct) < len(units):
            gradients = {
                name: each.new_zeros(len(distinct), *each.shape[1:]).index_add_(0, rows, each)
                for name, each in gradients.items()
            }
        if waiting_unit == int(distinct[0]):
            # vmap gives an unused weight's rows one place in memory.
            gradients = {name: each.contiguous() for name, each in gradients.items()}
            for name, each in waiting.items():
                gradients[name][:1] += each
        elif waiting:
            yield waiting
        waiting, waiting_unit = (
            {name: each[-1:].clone() for name, each in gradients.items()},
            int(distinct[-1]),
        )
        if len(distinct) > 1:
            yield {name: each[:-1] for name, each in gradients.items()}
    if waiting:
        yield waiting


def network_problem(network: nn.Module, inputs: Tensor, normaliser: Frozen | None = None) -> str | None:
    """Why DP-SGD cannot protect this network. `inputs` are three made-up images."""
    layers = batch_norm_layers(network)
    if layers and not normaliser:
        return (
            f"its BN layer {next(iter(layers))} mixes the images of a batch, so no image's share of the "
            "gradient can be bounded. Use model.norm: group, reference or frozen, or privacy.unit: site"
        )
    stored = network.state_dict()
    for name, buffer in network.named_buffers():
        if name in stored and buffer.is_floating_point() and name.rpartition(".")[0] not in layers:
            return f"its buffer {name} could carry the images past the noise. Use privacy.unit: site"
    with normaliser.held(network.train()) if normaliser else nullcontext():
        return _mixing_problem(network, inputs)


def _mixing_problem(network: nn.Module, inputs: Tensor) -> str | None:
    def first_class(logits: Tensor, _: Tensor) -> Tensor:
        return -logits.log_softmax(dim=1)[:, 0].mean()

    labels = torch.zeros(2, dtype=torch.long, device=inputs.device)
    last_image_gradients = []
    for before in (1, 2):
        # The same dropout both times.
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else []):
            try:
                each = per_sample_gradients(network.train(), inputs[[before, 0]], labels, first_class)
            except (RuntimeError, ValueError) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                return f"it gives no gradient for a single image ({reason}). Use privacy.unit: site"
        last_image_gradients.append(torch.cat([gradient[1].flatten() for gradient in each.values()]))
    first, second = last_image_gradients
    # Each image passes alone, but a layer may remember the one before.
    if (first - second).norm() > 1e-3 * first.norm():
        return "one image's gradient depends on the other images of its batch. Use privacy.unit: site"
    return None
