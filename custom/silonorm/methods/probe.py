"""The probe: a linear head on frozen features, in closed form (Fed3R, Fanì et al. 2024).

With z an image's features and y its 0/1 targets, a site sends its means of z, z·zᵀ, y and z·yᵀ. Their
weighted sums are the pooled data's, however those are split, so one round gives the pooled solution:

    x = (z − μ)/(σ + 0.1·mean σ)        w = (Σ x·xᵀ + d·I)⁻¹ Σ x·(y − π)        d features, π = mean y

That is ridge regression, and ŷ = π + w·x is no logit. If ŷ is normal within each class, the log odds are

    (ŷ − π − R²·(½ − π))/e + logit π        R² = 1 − e/(π·(1 − π))

where e is the squared error on new images, estimated by generalised cross-validation (Golub et al. 1979).
An unknown label counts as π, and w is scaled up by the share that is known.

That head is already sure of its training images, so their gradients would teach the body little. Fine-tuning
therefore starts from a softer one, which ranks the images in the same way:

    logits ← logit π + τ·(logits − logit π)        τ is `model.softening`

A weak head is best left as it is, since the noise of the steps would drown what is left of it.

Training on batch statistics would give the head other features than it was fitted to. Before such training,
each BN layer therefore moves to the data's statistics and keeps its function. With u = (x − m)/√(s² + ε):

    m ← m + ū·√(s² + ε)        s² ← var(u)·(s² + ε)        β ← β + γ·ū        γ ← γ·√((new s² + ε)/(s² + ε))
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from silonorm.core.settings import Choice
from silonorm.core.tensors import Tensors
from silonorm.methods.base import (
    Broadcast,
    Method,
    Records,
    ServerState,
    SiteState,
    Total,
    Update,
    Visit,
    tensors,
)
from silonorm.methods.plan import Kind, Plan, Sent, Setup, Sharing
from silonorm.methods.workbench import ServerRound, Workbench
from silonorm.nn.models.backbone import MAX_FEATURES
from silonorm.nn.roles import batch_norm_layers, copy_tensors
from silonorm.training.loop import Training

DEVIATION_FLOOR = 0.1
# Of π·(1 − π). It bounds the logits where the classes lie apart.
_LEAST_ERROR = 0.1


class Down(Broadcast):
    # Sites measure their features in this, because a secure sum has a fixed range and a fixed precision.
    unit: float = 1.0


class Up(Update):
    moments: Tensors = tensors()
    # By BN layer, the means of u and of u².
    normalised: Tensors = tensors()


class Probe(Method):
    name: Literal["probe"] = "probe"

    records = Records(down=Down, up=Up)
    choose_when = "for a model in one round, from pretrained weights, with nothing to tune"

    def defaults(self, rounds: int) -> Iterable[Choice]:
        yield Choice("evaluation.every", 1, "there is one round")
        yield Choice("local.warmup_rounds", 0, "no step is taken")

    def plan(self) -> Plan:
        what = "the means of its images' features, and of their products with each other and with the labels"
        sends = {"moments": Sent(what, Kind.UNCOVERED, _layout)}
        what = "before training on batch statistics, the mean and mean square of each BN channel"
        sends["normalised"] = Sent(what, Kind.MEAN, _normalised_layout)
        return Plan(Sharing(None), sends, needs=(needs_linear_head,), one_round=True)

    def site_step(self, site: Workbench, state: Any, down: Any) -> SiteState:
        site.load(down.model)
        with _watching_batch_norm(site) as normalised:
            moments = measure(site, down.unit)
        site.send(Up(moments=moments, normalised=normalised))
        site.training = Training(steps=0, mean_loss=0, rate_sum=0)
        return state

    def broadcast(self, current: ServerRound, state: Any, visit: Visit) -> Down:
        return Down(model=state.model, unit=_unit(current, state.model) if visit.trains else 1)

    def server_step(self, current: ServerRound, state: Any, total: Total[Up]) -> ServerState:
        head = fitted_head(current.setup, total.mean.moments, current.samples, _unit(current, state.model))
        moved = _moved_statistics(current.trainer.network, total.mean.normalised)
        return replace(state, model=state.model | current.setup.roles.with_aliases(head | moved))


def needs_linear_head(setup: Setup, network: nn.Module) -> str | None:
    if setup.task.is_dense:
        return f"fits a head for whole images, not for task {setup.task.name}."
    name = _head_name(setup)
    head = dict(network.named_modules()).get(name)
    if not (isinstance(head, nn.Linear) and setup.head == {f"{name}.weight", f"{name}.bias"}):
        return f"needs a model that ends in one linear layer with a bias, which {setup.model.name} does not."
    if head.in_features > MAX_FEATURES:
        return f"takes up to {MAX_FEATURES:,} features, and {setup.model.name} has {head.in_features:,}."
    return None


def _head_name(setup: Setup) -> str:
    return min(setup.head, default="").rpartition(".")[0]


def _layout(setup: Setup) -> Tensors:
    outputs, width = setup.roles.layout[f"{_head_name(setup)}.weight"].shape
    by_output, upper = [outputs, 1 + width], [width * (width + 1) // 2]
    shapes = {"features": [width], "products": upper, "known": by_output, "targets": by_output}
    return {name: torch.empty(shape, dtype=torch.float64, device="meta") for name, shape in shapes.items()}


def _normalised_layout(setup: Setup) -> Tensors:
    is_due = setup.model.fits_head and setup.model.has_batch_statistics
    return {
        layer: torch.empty(2, channels, dtype=torch.float64, device="meta")
        for layer, channels in setup.roles.batch_norms.items()
        if is_due and {f"{layer}.weight", f"{layer}.bias"} <= setup.roles.by_name.keys()
    }


@contextmanager
def _watching_batch_norm(site: Workbench) -> Iterator[Tensors]:
    """Afterwards, what it yields holds the means of u and u². A layer that never ran has 0 and 1."""
    layout, counts = _normalised_layout(site.setup), Counter[str]()
    means = {
        name: torch.tensor([[0.0], [1.0]]).double().repeat(1, like.shape[1]) for name, like in layout.items()
    }

    def record(name: str, layer: Any, arguments: tuple[Tensor, ...]) -> None:
        by_channel = arguments[0].transpose(0, 1).flatten(1).T
        u = (by_channel - layer.running_mean) / (layer.running_var + layer.eps).sqrt()
        counts[name] += len(u)
        own = torch.stack([u.mean(0), u.square().mean(0)]).cpu().double()
        means[name].lerp_(own, len(u) / counts[name])

    with ExitStack() as hooks:
        for name in layout:
            hooks.enter_context(
                site.network.get_submodule(name).register_forward_pre_hook(partial(record, name))
            )
        yield means


@torch.no_grad()
def _moved_statistics(network: nn.Module, normalised: Tensors) -> Tensors:
    """`network` holds the model that the sites measured."""
    moved, layers = Tensors(), batch_norm_layers(network)
    for name, (mean, square) in normalised.items():
        old, eps = copy_tensors(layers[name]), layers[name].eps
        spread = old["running_var"] + eps
        new = {"running_mean": old["running_mean"] + mean * spread.sqrt()}
        new["running_var"] = (square - mean**2).clamp_min(0) * spread
        new["weight"] = old["weight"] * ((new["running_var"] + eps) / spread).sqrt()
        new["bias"] = old["bias"] + old["weight"] * mean
        moved |= {f"{name}.{part}": each.to(old[part].dtype) for part, each in new.items()}
    return moved


@torch.no_grad()
def _features(setup: Setup, network: nn.Module, inputs: Tensor) -> Tensor:
    seen: list[Tensor] = []
    head = network.eval().get_submodule(_head_name(setup))
    with head.register_forward_pre_hook(lambda layer, arguments: seen.append(arguments[0])):
        network(inputs)
    return seen[-1].cpu().double()


def _unit(current: ServerRound, model: Tensors) -> float:
    """The largest feature of a made-up image. Real ones may be 8,000 times that."""
    setup, network = current.setup, current.trainer.network
    network.load_state_dict(model)
    setup.finalise(network)
    inputs = setup.architecture.inputs(network, setup.input_spec.references(1, seed=0))
    # A power of two, so that a device which rounds otherwise at its second try gives the same.
    return 2.0 ** math.frexp(float(_features(setup, network, inputs).abs().max()))[1]


def measure(site: Workbench, unit: float = 1) -> Tensors:
    """The site's means. `known` and `targets` hold, for each output, the mean of k·(1, z) and of y·(1, z)."""
    setup = site.setup
    sums = {name: torch.zeros_like(like, device="cpu") for name, like in _layout(setup).items()}
    setup.finalise(site.network)
    width = len(sums["features"])
    products = torch.zeros(1 + width, 1 + width, dtype=torch.float64)
    for batch, weights in site.disguised_batches():
        rows = nn.functional.pad(_features(setup, site.network, batch.inputs) / unit, (1, 0), value=1)
        weighted, targets = weights[:, None] * rows, setup.task.as_rows(batch.labels.cpu(), setup.classes)
        products.addmm_(weighted.T, rows)
        sums["known"] += targets.isfinite().double().T @ weighted
        sums["targets"] += targets.nan_to_num().double().T @ weighted
    sums |= {"features": products[0, 1:], "products": products[1:, 1:][_upper(width)]}
    return {name: each / products[0, 0] for name, each in sums.items()}


def _upper(width: int) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool).triu()


def fitted_head(setup: Setup, moments: Tensors, images: int, unit: float = 1) -> Tensors:
    """The head's weight and bias, from the means over so many images."""
    mean, known, targets = moments["features"], moments["known"], moments["targets"]
    width, rarest = len(mean), 0.5 / images
    upper = mean.new_zeros(width, width).masked_scatter_(_upper(width), moments["products"])
    covariance = upper + upper.triu(1).T - mean.outer(mean)
    deviation = covariance.diag().clamp_min(0).sqrt()
    scale = deviation + DEVIATION_FLOOR * (deviation.mean() or 1)

    share_known = known[:, 0].clamp_min(rarest)
    prevalence = targets[:, 0] / share_known
    with_target = (targets[:, 1:] - prevalence[:, None] * known[:, 1:]) / scale
    ridge = width / images
    system = covariance / scale.outer(scale) + ridge * torch.eye(width)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    weights = with_target @ inverse

    prevalence = prevalence.clamp(rarest, 1 - rarest)
    variance = prevalence * (1 - prevalence)
    explained = ((weights * with_target).sum(1) + ridge * weights.square().sum(1)) / share_known**2
    freedom = width - ridge * inverse.trace()
    error = ((variance - explained) / (1 - freedom / images) ** 2).clamp(_LEAST_ERROR * variance, variance)
    weight = weights / scale / (share_known * error)[:, None]
    bias = -weight @ mean - (1 - error / variance) * (0.5 - prevalence) / error
    return _as_head(setup, weight / unit, bias + _prior(setup, prevalence))


def softened(setup: Setup, model: Tensors, class_counts: Sequence[int], images: int) -> Tensors:
    """`model`, which has a fitted head, as fine-tuning takes it up."""
    prevalence = torch.tensor(class_counts).clamp(0.5, images - 0.5) / images
    blank = _as_head(setup, torch.zeros(()), _prior(setup, prevalence))
    share = setup.model.softening
    head = {name: share * model[name] + (1 - share) * each for name, each in blank.items()}
    return model | setup.roles.with_aliases(head)


def _prior(setup: Setup, prevalence: Tensor) -> Tensor:
    """Balanced training has none in its logits, and the calibration puts it back."""
    return prevalence.logit() * (setup.local.balance == "none")


def _as_head(setup: Setup, weight: Tensor, bias: Tensor) -> Tensors:
    """From each output's log odds."""
    # A softmax takes differences, and of two classes each one's log odds are the other's negative.
    factor = 1 - 1 / setup.classes if setup.task.has_one_class else 1
    head = {f"{_head_name(setup)}.{part}": each for part, each in (("weight", weight), ("bias", bias))}
    return {name: (factor * each).to(setup.roles.layout[name].dtype) for name, each in head.items()}
