"""Gradient inversion (Geiping et al. 2020), with a term for shared BN statistics (after Yin et al. 2021).

    minimise over images x in [0, 1]:   1 − cos(Σ a_t·g_t(x_t), w₀ − w_E) + α·TV(x) + β·BN(x)

    BN(x) = the mean over layers of √mean((μ − μ*)²/σ*² + ln²(σ²/σ*²)),   * marking what was sent

by Adam on the gradient's sign. The guessed images take the site's own local steps, so the true images score
zero. The derivative leaves out how one step's images move the weights of later steps. That keeps memory to
one batch, however many steps there are.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from silonorm.auditing.observation import Observation

# Chosen on a CIFAR-10 image and a mammogram patch that no reported figure uses.
LEARNING_RATE = 0.3
TOTAL_VARIATION_WEIGHT = 0.3
# With less, the images fit the noise, and noise would look safer than it is.
TOTAL_VARIATION_WEIGHT_UNDER_NOISE = 0.7
STATISTICS_WEIGHT = 0.1
_FINAL_RATE_SHARE = 0.01
_EPSILON = 1e-5


@dataclass(frozen=True)
class Reconstruction:
    images: Tensor
    # 1 − cos. The attacker can see it, so it may choose among restarts by it.
    distance: float
    iterations: int


class Matcher:
    """How far the update that some images would cause lies from the one that was seen."""

    def __init__(self, seen: Observation, labels: Tensor, use_statistics: bool = True) -> None:
        self.smoothing = TOTAL_VARIATION_WEIGHT_UNDER_NOISE if seen.protected else TOTAL_VARIATION_WEIGHT
        self._seen = seen
        self._labels = labels.split(seen.batch_sizes)
        self._start: dict[str, Tensor] = {
            name: tensor for name, tensor in seen.network.named_parameters() if tensor.requires_grad
        }
        self._target = seen.mean_gradient()
        self._target_norm = _norm(list(self._target.values())).clamp_min(1e-30)
        self._statistics = seen.statistics if use_statistics else {}

    def distance(self, images: Tensor) -> float:
        return float(self._mismatch(self._summed(images))[0])

    def descend(self, images: Tensor) -> tuple[float, Tensor]:
        """The distance, and the derivative of the distance and the statistics' term by the images."""
        images = images.detach().requires_grad_()
        if len(self._labels) == 1:
            distance, objective = self._mismatch(next(self._steps(images, differentiable=True)))
            return float(distance.detach()), torch.autograd.grad(objective, images)[0]
        total = [tensor.requires_grad_() for tensor in self._summed(images)]
        distance, objective = self._mismatch(total)
        direction = torch.autograd.grad(objective, total, materialize_grads=True)
        for terms in self._steps(images, differentiable=True):
            _dot(terms, list(direction)).backward(inputs=[images])
        assert images.grad is not None
        return float(distance.detach()), images.grad

    def _summed(self, images: Tensor) -> list[Tensor]:
        steps = self._steps(images.detach(), differentiable=False)
        total = [tensor.detach() for tensor in next(steps)]
        for terms in steps:
            total = [sum_ + term.detach() for sum_, term in zip(total, terms, strict=True)]
        return total

    def _steps(self, images: Tensor, differentiable: bool) -> Iterator[list[Tensor]]:
        """Each step's share of the update: the gradients, then each layer's mean and variance."""
        seen, weights = self._seen, self._start
        velocity: dict[str, Tensor] = {}
        step_weights, end = seen.step_weights, 0
        for step, labels in enumerate(self._labels):
            batch = images[end : (end := end + len(labels))]
            with self._watching(step) as statistics:
                loss = seen.loss(functional_call(seen.network, weights, seen.to_input(batch)), labels)
            gradient = torch.autograd.grad(loss, weights, create_graph=differentiable, materialize_grads=True)
            shrink = 1.0
            if seen.gradient_clip:
                norm = float(_norm([each.detach() for each in gradient.values()]))
                shrink = seen.gradient_clip / max(norm, seen.gradient_clip)
            share = shrink * step_weights[step] / sum(step_weights)
            yield [gradient[name] * share for name in self._target] + [
                moment for layer in self._statistics for moment in statistics[layer]
            ]
            with torch.no_grad():
                for name, weight in weights.items():
                    pull = shrink * gradient[name] + seen.weight_decay * weight
                    velocity[name] = pull + seen.momentum * velocity[name] if step else pull
                weights = {
                    name: weight - seen.rates[step] * velocity[name] for name, weight in weights.items()
                }
            weights = {name: weight.requires_grad_() for name, weight in weights.items()}

    @contextmanager
    def _watching(self, step: int) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
        found: dict[str, tuple[Tensor, Tensor]] = {}

        def watcher(name: str) -> Callable[[nn.Module, tuple[Tensor, ...]], None]:
            def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
                shared, x = self._statistics[name], inputs[0]
                var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=int(shared.unbiased))
                found[name] = (mean * shared.step_weights[step], var * shared.step_weights[step])

            return record

        network = self._seen.network
        hooks = [
            network.get_submodule(name).register_forward_pre_hook(watcher(name)) for name in self._statistics
        ]
        try:
            yield found
        finally:
            for hook in hooks:
                hook.remove()

    def _mismatch(self, total: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The cosine distance, and the same with the statistics' term added."""
        gradient, moments = total[: len(self._target)], total[len(self._target) :]
        if self._seen.adam:
            # Adam's first steps follow the gradient's sign, for which this stands in smoothly.
            gradient = [each / (each.abs() + each.detach().abs().mean() + 1e-30) for each in gradient]
        cosine = _dot(gradient, list(self._target.values())) / _norm(gradient) / self._target_norm
        gaps = []
        for shared, mean, var in zip(self._statistics.values(), moments[::2], moments[1::2], strict=True):
            spread = shared.var.clamp_min(0) + _EPSILON
            gap = (mean - shared.mean).square() / spread + ((var + _EPSILON) / spread).log().square()
            gaps.append((gap.mean() + 1e-12).sqrt())
        return 1 - cosine, 1 - cosine + STATISTICS_WEIGHT * sum(gaps) / max(len(gaps), 1)


def invert(
    matcher: Matcher,
    start: Tensor,
    iterations: int,
    seconds: float = math.inf,
    progress: Callable[[int, float], None] = lambda iteration, distance: None,
) -> Reconstruction:
    """Descend from `start`. The rate falls with whichever is running out sooner, iterations or time."""
    images = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([images], LEARNING_RATE)
    began, done, spent = time.monotonic(), 0, 0.0
    while spent < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * _FINAL_RATE_SHARE**spent
        distance, derivative = matcher.descend(images)
        smoothing = torch.autograd.grad(matcher.smoothing * total_variation(images), images)[0]
        images.grad = (derivative.nan_to_num() + smoothing).sign()
        optimizer.step()
        with torch.no_grad():
            images.clamp_(0, 1)
        done += 1
        spent = max(done / iterations, (time.monotonic() - began) / seconds)
        progress(done, distance)
    return Reconstruction(images.detach(), matcher.distance(images), done)


def total_variation(images: Tensor) -> Tensor:
    steps = [images.diff(dim=axis).abs().mean() for axis in (2, 3) if images.shape[axis] > 1]
    return sum(steps, images.mean() * 0)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack([(a * b).sum() for a, b in zip(left, right, strict=True)]).sum()


def _norm(tensors: list[Tensor]) -> Tensor:
    return (_dot(tensors, tensors) + 1e-30).sqrt()
