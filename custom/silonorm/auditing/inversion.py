"""Gradient inversion (Geiping et al. 2020), with a term for shared BN statistics (after Yin et al. 2021).

    minimise over images x in [0, 1]:   1 − cos(Σ a_t·g_t(x_t), w₀ − w_E) + α·TV(x) + β·BN(x)

    BN(x) = the mean over layers of √mean((μ − μ*)²/σ*² + ln²(σ²/σ*²)),   * marking what was sent

by Adam on the gradient's sign. The guessed images take the site's own local steps, so the true images score
zero. The derivative leaves out how one step's images move the weights of later steps. That keeps memory to
one batch, however many steps there are.
"""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from silonorm.auditing.observation import Observation
from silonorm.nn.roles import trainable_weights

# Chosen on a CIFAR-10 image and a mammogram patch that no reported figure uses.
LEARNING_RATE = 0.3
TOTAL_VARIATION_WEIGHT = 0.3
# With less, the images fit the noise, and noise would look safer than it is.
TOTAL_VARIATION_WEIGHT_UNDER_NOISE = 0.7
STATISTICS_WEIGHT = 0.1
_FINAL_RATE_SHARE = 0.01
_EPSILON = 1e-5


class Matcher:
    """How far the update that some images would cause lies from the one that was seen."""

    def __init__(self, seen: Observation, labels: Tensor, use_statistics: bool = True) -> None:
        self.smoothing = TOTAL_VARIATION_WEIGHT_UNDER_NOISE if seen.protected else TOTAL_VARIATION_WEIGHT
        self._seen = seen
        self._like = next(seen.network.parameters())
        self._labels = labels.to(self._like.device).split(seen.batch_sizes)
        self._target = seen.mean_gradient()
        self._target_norm = _norm(list(self._target.values())).clamp_min(1e-30)
        self._statistics = seen.statistics if use_statistics else {}

    def distance(self, images: Tensor) -> float:
        return float(self._mismatch(self._summed(images.to(self._like)))[0])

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
        batches = list(zip(images.split(self._seen.batch_sizes), self._labels, strict=True))
        steps = len(self._seen.rates)
        for start in range(0, len(batches), steps):
            yield from self._steps_of_a_site(batches[start : start + steps], differentiable)

    def _steps_of_a_site(
        self, batches: list[tuple[Tensor, Tensor]], differentiable: bool
    ) -> Iterator[list[Tensor]]:
        seen, local, step_weights = self._seen, self._seen.local, self._seen.step_weights
        weights = trainable_weights(seen.network)
        velocity = {name: torch.zeros(()) for name in weights}
        for step, (batch, labels) in enumerate(batches):
            logits, inputs = seen.forward(batch, weights, self._statistics)
            loss = seen.loss(logits, labels)
            gradient = torch.autograd.grad(loss, weights, create_graph=differentiable, materialize_grads=True)
            shrink = 1.0
            if local.clip:
                norm = float(_norm([each.detach() for each in gradient.values()]))
                shrink = local.clip / max(norm, local.clip)
            share = shrink * step_weights[step] / sum(step_weights) / seen.sites
            terms = [gradient[name] * share for name in self._target]
            for name, shared in self._statistics.items():
                x = inputs[name]
                var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=int(shared.unbiased))
                terms += [each * shared.step_weights[step] / seen.sites for each in (mean, var)]
            yield terms
            with torch.no_grad():
                for name, weight in weights.items():
                    pull = shrink * gradient[name] + local.weight_decay * weight
                    velocity[name] = pull + local.momentum * velocity[name]
                    weights[name] = (weight - seen.rates[step] * velocity[name]).requires_grad_()

    def _mismatch(self, total: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The cosine distance, and the same with the statistics' term added."""
        gradient, moments = total[: len(self._target)], total[len(self._target) :]
        if self._seen.local.optimizer == "adamw":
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
    matcher: Matcher, start: Tensor, iterations: int, seconds: float, progress: Callable[[int, float], None]
) -> tuple[Tensor, int]:
    """The images, and the iterations taken. The rate falls with whichever runs out sooner, those or time."""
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
    return images.detach(), done


def total_variation(images: Tensor) -> Tensor:
    steps = [images.diff(dim=axis).abs().mean() for axis in (2, 3) if images.shape[axis] > 1]
    return sum(steps, images.mean() * 0)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack([(a * b).sum() for a, b in zip(left, right, strict=True)]).sum()


def _norm(tensors: list[Tensor]) -> Tensor:
    return (_dot(tensors, tensors) + 1e-30).sqrt()
