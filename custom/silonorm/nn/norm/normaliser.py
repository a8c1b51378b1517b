"""The seam for how BN layers normalise in training. The network keeps its classes and its tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.nn.norm.layers import has_own_forward
from silonorm.nn.roles import BatchNorm, batch_norm_layers

Layer = TypeVar("Layer", bound=nn.Module)
Forward = Callable[[Tensor], Tensor]


class Normaliser:
    """Normalisers nest: a layer that the inner one does not take is left to the outer one, or to itself."""

    @contextmanager
    def over(self, network: nn.Module) -> Iterator[None]:
        """Subclasses prepare before this, and afterwards leave the running statistics of a plain network."""
        layers = batch_norm_layers(network)
        forwards = {layer: partial(self._run, name, layer, layer.forward) for name, layer in layers.items()}
        with forwards_replaced(forwards):
            yield

    def begin_step(self, step: int) -> None:
        """Called before each of a round's steps, which are counted from 0."""

    def takes(self, layer: BatchNorm) -> bool:
        return layer.training

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        """γ·x̂ + β, without any activation that is fused into the layer."""
        raise NotImplementedError

    def _run(self, name: str, layer: BatchNorm, otherwise: Forward, x: Tensor) -> Tensor:
        if not self.takes(layer):
            return otherwise(x)
        if not has_own_forward(layer):
            return self.forward(name, layer, x)
        # Told not to track, the layer leaves its batch counter to the normaliser.
        with _Intercepted(layer, partial(self.forward, name, layer)) as mode:
            tracks, layer.track_running_stats = layer.track_running_stats, False
            try:
                output = type(layer).forward(layer, x)
            finally:
                layer.track_running_stats = tracks
        if not mode.calls:
            raise ConfigError(
                f"{name} is a {type(layer).__name__}, whose forward pass does not hand its weight and bias "
                "to torch's batch_norm, so its statistics cannot be changed. Use plain BatchNorm layers."
            )
        return output


class Frozen(Normaliser):
    """y = γ·(x − running mean)/√(running variance + ε) + β, in training too."""

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        running = layer.running_mean, layer.running_var
        return functional.batch_norm(x, *running, layer.weight, layer.bias, eps=layer.eps)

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
    return (
        scale if layer.weight is None else scale * layer.weight,
        torch.zeros_like(var) if layer.bias is None else layer.bias,
    )


class _Intercepted(TorchFunctionMode):
    """Stands in for the normalisation inside a layer that does more, as timm's BatchNormAct2d does."""

    def __init__(self, layer: BatchNorm, forward: Forward) -> None:
        super().__init__()
        self._layer, self._forward, self.calls = layer, forward, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer, kwargs = self._layer, kwargs or {}
        if (
            function is functional.batch_norm
            and kwargs["weight"] is layer.weight
            and kwargs["bias"] is layer.bias
        ):
            self.calls += 1
            return self._forward(args[0])
        return function(*args, **kwargs)


@contextmanager
def forwards_replaced(forwards: Mapping[Layer, Forward]) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, earlier in before.items():
            del vars(layer)["forward"]
            if earlier:
                vars(layer)["forward"] = earlier


@torch.no_grad()
def override_problem(network: nn.Module, inputs: Tensor) -> str | None:
    """Why no normaliser can take this network's BN layers."""
    try:
        network.eval()
        with _Probe().over(network):
            network(inputs)
    except ConfigError as error:
        return str(error)
    return None


class _Probe(Frozen):
    def takes(self, layer: BatchNorm) -> bool:
        return has_own_forward(layer)


# BN statistics measured on new images (AdaBN, Li et al. 2016).


def reestimate_statistics(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set each BN layer's running statistics to the mean over `batches` of network input, by their size.

    Batches should be drawn at random and hold at least two images. No weight changes.
    """
    layers = batch_norm_layers(network).values()
    if not layers:
        raise ConfigError("This model has no BN layer, so it has no statistics to re-estimate.")
    momenta = [layer.momentum for layer in layers]
    network.eval()
    seen = 0
    try:
        with torch.no_grad():
            for batch in batches:
                seen += len(batch)
                for layer in layers:
                    layer.train().momentum = len(batch) / seen
                network(batch)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval().momentum = momentum
