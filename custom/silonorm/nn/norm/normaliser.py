"""The seam for how BN layers normalise in training. The network keeps its classes and its tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.nn import roles
from silonorm.nn.roles import BatchNorm


class Statistics(NamedTuple):
    """Per-channel mean and biased variance; leading dimensions, if any, count batches."""

    mean: Tensor
    var: Tensor


class Normaliser:
    """Normalisers nest: a layer that the inner one does not take is left to the outer one, or to itself."""

    @contextmanager
    def over(self, network: nn.Module) -> Iterator[None]:
        """Subclasses prepare before this, and afterwards leave the running statistics of a plain network."""
        layers = roles.batch_norm_layers(network)
        forwards = {layer: partial(self._run, name, layer, layer.forward) for name, layer in layers.items()}
        with roles.forwards_replaced(forwards):
            yield

    def begin_step(self, step: int) -> None:
        """Called before each of a round's steps, which are counted from 0."""

    def takes(self, layer: BatchNorm) -> bool:
        return layer.training

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        """γ·x̂ + β, without any activation that is fused into the layer."""
        raise NotImplementedError

    def _run(self, name: str, layer: BatchNorm, otherwise: roles.Forward, x: Tensor) -> Tensor:
        if not self.takes(layer):
            return otherwise(x)
        if not roles.has_own_forward(layer):
            return self.forward(name, layer, x)
        # The layer does more, as timm's BatchNormAct2d does, so only the normalisation inside it is replaced.
        replaced = False

        def stand_in(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal replaced
            is_norm = function is nn.functional.batch_norm
            if not (is_norm and kwargs["weight"] is layer.weight and kwargs["bias"] is layer.bias):
                return function(*args, **kwargs)
            replaced = True
            return self.forward(name, layer, args[0])

        with roles.restoring("track_running_stats", [layer]), roles.Intercept(stand_in):
            # Told not to track, the layer leaves its batch counter to the normaliser.
            layer.track_running_stats = False
            output = type(layer).forward(layer, x)
        if not replaced:
            raise ConfigError(
                f"{name} is a {type(layer).__name__}, whose forward pass does not hand its weight and bias "
                "to torch's batch_norm, so its statistics cannot be changed. Use plain BatchNorm layers."
            )
        return output


class Frozen(Normaliser):
    """y = γ·(x − μ)/√(σ² + ε) + β in training too. A layer not in `statistics` uses its running ones."""

    statistics: Mapping[BatchNorm, Statistics] = {}

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        mean, var = self.statistics.get(layer) or (layer.running_mean, layer.running_var)
        return nn.functional.batch_norm(x, mean, var, layer.weight, layer.bias, eps=layer.eps)

    @contextmanager
    def held(self, network: nn.Module) -> Iterator[Callable[[Tensors], Tensors]]:
        """The statistics as constants, so that each image's gradient can be taken alone.

        What it yields makes a gradient that was taken so into the whole one, and touches no image.
        """
        with self.over(network):
            yield dict


def scale_and_shift(layer: BatchNorm, var: Tensor) -> tuple[Tensor, Tensor]:
    """γ/√(σ² + ε) and β"""
    scale = (var + layer.eps).rsqrt()
    shift = torch.zeros_like(var) if layer.bias is None else layer.bias
    return scale if layer.weight is None else scale * layer.weight, shift


@torch.no_grad()
def override_problem(network: nn.Module, inputs: Tensor) -> str | None:
    """Why no normaliser can take this network's BN layers."""
    try:
        with _Probe().over(network):
            network.eval()(inputs)
    except ConfigError as error:
        return str(error)
    return None


class _Probe(Frozen):
    def takes(self, layer: BatchNorm) -> bool:
        return roles.has_own_forward(layer)


@torch.no_grad()
def reestimate_statistics(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set each BN layer's running statistics to their mean over the batches, by size (AdaBN, Li et al. 2016).

    Batches should be drawn at random and hold at least two images. No weight changes.
    """
    layers = roles.batch_norm_layers(network).values()
    if not layers:
        raise ConfigError("This model has no BN layer, so it has no statistics to re-estimate.")
    network.eval()
    seen = 0
    with roles.restoring("momentum", layers), roles.restoring("training", network.modules()):
        for batch in batches:
            seen += len(batch)
            for layer in layers:
                layer.train().momentum = len(batch) / seen
            network(batch)
