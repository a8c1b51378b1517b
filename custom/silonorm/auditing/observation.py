"""What a server knows of one site's round, or of a secure sum. The attack is given this and nothing else."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.func import functional_call

from silonorm.core.tensors import Tensors
from silonorm.nn.norm.normaliser import Normaliser
from silonorm.training.settings import LocalSettings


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
    local: LocalSettings
    # For each local step, of one site after another.
    batch_sizes: list[int]
    # For each step of one site.
    rates: list[float]
    # w_E − w₀ as it was sent, for the trainable tensors that leave the site.
    change: Tensors
    statistics: dict[str, SharedStatistics]
    # Clipping or noise came between the training and `change`.
    protected: bool
    # That of `model.norm`, if BN layers do not follow their batch.
    normaliser: Normaliser | None = None
    # `change` and `statistics` are the mean over so many sites.
    sites: int = 1

    @property
    def step_weights(self) -> list[float]:
        """a_t in w₀ − w_E = Σ a_t·g_t: a step's gradient also acts on the later steps, through momentum."""
        weights, later = [], 0.0
        for rate in reversed(self.rates):
            later = rate + self.local.momentum * later
            weights.append(later)
        return weights[::-1]

    def mean_gradient(self) -> Tensors:
        """Σ a_t·g_t / Σ a_t without the weight decay, up to any clipping and noise."""
        total, decay, start = sum(self.step_weights), self.local.weight_decay, self.network.state_dict()
        return {name: -change / total - decay * start[name] for name, change in self.change.items()}

    def forward(self, images: Tensor, weights: Tensors, watched: Iterable[str]) -> tuple[Tensor, Tensors]:
        """The logits, and the last input of each `watched` layer, in the order in which those came."""
        inputs: Tensors = {}

        def record(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.pop(name, None)
            inputs[name] = arguments[0]

        with ExitStack() as hooks:
            if self.normaliser:
                hooks.enter_context(self.normaliser.over(self.network))
            for name in watched:
                layer = self.network.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
            return functional_call(self.network, weights, self.to_input(images)), inputs
