"""What a server knows of one site's round. The attack is given this and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass(frozen=True)
class SharedStatistics:
    """One BN layer's Σ_t b_t·s_t, where s_t are the statistics of step t's batch and the b_t add up to 1."""

    mean: Tensor
    var: Tensor
    step_weights: list[float]
    # Running variances have Bessel's correction, and variates do not.
    unbiased: bool


@dataclass(frozen=True)
class Observation:
    # At the weights that were broadcast, each layer in the mode in which the site runs it.
    network: nn.Module
    # From images in [0, 1] to what the network takes.
    to_input: Callable[[Tensor], Tensor]
    # From logits and labels.
    loss: Callable[[Tensor, Tensor], Tensor]
    image_shape: tuple[int, ...]
    # For each local step.
    batch_sizes: list[int]
    rates: list[float]
    # w_E − w₀ as it was sent, for the trainable tensors that leave the site.
    change: dict[str, Tensor]
    statistics: dict[str, SharedStatistics] = field(default_factory=dict)
    momentum: float = 0.0
    weight_decay: float = 0.0
    gradient_clip: float | None = None
    adam: bool = False
    # Clipping or noise came between the training and `change`.
    protected: bool = False

    @property
    def step_weights(self) -> list[float]:
        """a_t in w₀ − w_E = Σ a_t·g_t: a step's gradient also acts on the later steps, through momentum."""
        weights, later = [], 0.0
        for rate in reversed(self.rates):
            later = rate + self.momentum * later
            weights.append(later)
        return weights[::-1]

    def mean_gradient(self) -> dict[str, Tensor]:
        """Σ a_t·g_t / Σ a_t without the weight decay, up to any clipping and noise."""
        total, start = sum(self.step_weights), self.network.state_dict()
        return {
            name: -change / total - self.weight_decay * start[name] for name, change in self.change.items()
        }
