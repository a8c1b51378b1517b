"""BN-SCAFFOLD around a user's own model, optimiser and loop, for any server that takes a weighted mean.

The variates ride in two buffers of the model. A site sends c_i and k_i in them and gets back their means,
which are c and k, so the server need not know of them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors, add, pick, scaled
from silonorm.methods.bn_scaffold import BNScaffold, Down, Site
from silonorm.methods.parts.statistic_variates import Corrected, zero_variate
from silonorm.methods.scaffold import mean_descent
from silonorm.nn.roles import Roles, copy_tensors, find_roles
from silonorm.training.loop import gradient_shift
from silonorm.training.schedule import rate_sum


def add_variates(model: nn.Module) -> nn.Module:
    """Give the model the two buffers. The server's model needs them too."""
    for buffer, like in _layouts(find_roles(model)).items():
        if not hasattr(model, buffer):
            model.register_buffer(
                buffer, next(model.parameters()).new_zeros(sum(each.numel() for each in like.values()))
            )
    return model


def _layouts(roles: Roles) -> dict[str, Tensors]:
    return {"gradient_variate": pick(roles.layout, roles.trainable), "statistic_variate": zero_variate(roles)}


class BNScaffoldSite:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        correction: Literal["renormalised", "additive", "none"] = "renormalised",
    ) -> None:
        if not isinstance(optimizer, torch.optim.SGD):
            raise ConfigError(
                f"BN-SCAFFOLD reads its variates off SGD's steps, not {type(optimizer).__name__}."
            )
        if any(
            group[key]
            for group in optimizer.param_groups
            for key in ("nesterov", "dampening", "maximize", "fused")
        ):
            raise ConfigError(
                "BN-SCAFFOLD needs plain SGD: leave out nesterov, dampening, maximize and fused."
            )
        if correction not in ("renormalised", "additive", "none"):
            raise ConfigError(f"correction is {correction!r}. Choose renormalised, additive or none.")
        self._model, self._optimizer, self._roles = add_variates(model), optimizer, find_roles(model)
        self._method, self._state = BNScaffold(correction=correction), Site()

    @contextmanager
    def round(self) -> Iterator[None]:
        """Correct every step inside. Load the server's model before, and send the model's state after."""
        down, start = self._received(), copy_tensors(self._model, self._roles.trainable)
        shift = gradient_shift(self._model, add(down.gradient_variate, self._state.gradient_variate, -1))
        corrected = Corrected(
            self._method.corrections(self._model, self._state, down), self._method.statistics_decay
        )
        rates: list[list[float]] = []

        def before_step(*_: object) -> None:
            shift()
            rates.append([float(group["lr"]) for group in self._optimizer.param_groups])

        # Option II's A holds only if the momentum starts at zero.
        self._optimizer.state.clear()
        with self._optimizer.register_step_pre_hook(before_step), corrected.over(self._model):
            yield
        if not rates:
            raise ConfigError("The round took no step. Call optimizer.step() inside `with round()`.")
        # c_i⁺ = c_i − c + (w₀ − w_E)/A
        variate = add(
            add(self._state.gradient_variate, down.gradient_variate, -1), self._descent(start, rates)
        )
        self._state = Site(gradient_variate=variate, statistic_variate=corrected.variate(self._roles))
        for buffer, like in _layouts(self._roles).items():
            for name, place in self._places(buffer, like).items():
                place.copy_(getattr(self._state, buffer)[name])

    def state_dict(self) -> Tensors:
        """c_i and k_i, for a site whose process does not last from round to round."""
        return self._state.flat()

    def load_state_dict(self, state: Tensors) -> None:
        self._state = Site.from_flat(state, {})

    def _received(self) -> Down:
        def read(buffer: str) -> Tensors:
            places = self._places(buffer, _layouts(self._roles)[buffer])
            return {name: place.to("cpu", copy=True) for name, place in places.items()}

        return Down(gradient_variate=read("gradient_variate"), statistic_variate=read("statistic_variate"))

    def _places(self, buffer: str, like: Tensors) -> Tensors:
        pieces = self._model.get_buffer(buffer).split([each.numel() for each in like.values()])
        return {name: piece.view(like[name].shape) for name, piece in zip(like, pieces, strict=True)}

    def _descent(self, start: Tensors, rates: list[list[float]]) -> Tensors:
        """Each of the optimiser's groups has its own A."""
        names = {weight: name for name, weight in self._model.named_parameters() if weight.requires_grad}
        end = copy_tensors(self._model, self._roles.trainable)
        descent = scaled(end, 0)
        for group, own_rates in zip(self._optimizer.param_groups, zip(*rates, strict=True), strict=True):
            trained = pick(start, [names[weight] for weight in group["params"] if weight in names])
            # Steps at a rate of zero, as at the start of a warm-up, tell nothing of the gradient.
            descent |= mean_descent(trained, end, rate_sum(own_rates, group["momentum"]) or math.inf)
        return descent
