"""BN-SCAFFOLD around a user's own model, optimiser and loop, for any server that takes a weighted mean.

The variates ride in buffers of the model. A site sends c_i and k_i in them and gets back their means, which
are c and k if all sites replied, so the server need not know of them. If only the sites S did, then

    c⁺ = (c + r·(mean_S c_i⁺ − mean_S c_i)) / (1 + r·n)        and k alike

where r is the weight of S over that of the sites which c holds, and n the share of S that is new to c. So a
site also sends the c and c_i that it started from. The server tells no weights, but each site marks a few
random slots with 1, and their mean is its share of the round.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn, optim

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.tensors import Tensors, add, as_group, in_group, pick, scaled
from silonorm.methods.bn_scaffold import BNScaffold, Corrected, Down, Site, zero_variate
from silonorm.methods.scaffold import mean_descent
from silonorm.nn.roles import Roles, copy_tensors, find_roles
from silonorm.training.loop import gradient_shift, rate_sum

Form = Literal["renormalised", "additive", "none"]

# One slot that it shares with no other is enough for a site. Of 100 sites, each lacks one once in 200,000.
_SLOTS, _SLOTS_OF_A_SITE = 8192, 4
# A smaller share is rounding.
_NO_SHARE = 1e-6
# Rounds after which a site counts as gone. One that lost its state has come back with other slots.
_PATIENCE = 20
_VARIATES = ("gradient_variate", "statistic_variate")
_NOT_PLAIN = ("nesterov", "dampening", "maximize", "fused")


def add_variates(model: nn.Module, *, absences: bool = True) -> nn.Module:
    """Give the model its buffers. The server's model needs them too.

    Without `absences`, half as much is sent, and a site that misses a round is an error.
    """
    if hasattr(model, "variate_attendance"):
        return model
    layout, zeros = _layout(find_roles(model)), next(model.parameters()).new_zeros
    for name in _VARIATES:
        model.register_buffer(name, zeros(sum(each.numel() for each in getattr(layout, name).values())))
    # c and k, and then c_i and k_i, as they were before the round.
    model.register_buffer("variates_before", zeros(2, len(_variates(model)) if absences else 0))
    # For each slot: the marks of the sites that c holds, those of new sites, its weight in c, its last round.
    model.register_buffer("variate_attendance", zeros(4, _SLOTS))
    model.register_load_state_dict_pre_hook(_without_attendance)
    model.register_load_state_dict_post_hook(_settle)
    return model


def _without_attendance(model: nn.Module, tensors: Tensors, prefix: str, *_: Any) -> None:
    """A stored model may have only the two variates."""
    for buffer in ("variates_before", "variate_attendance"):
        tensors.setdefault(prefix + buffer, torch.zeros_like(model.get_buffer(buffer)))


@torch.no_grad()
def _settle(model: nn.Module, *_: Any) -> None:
    """Turn the mean over the sites that replied into c and k over all. A second call changes nothing."""
    known, new, weights, last_round = model.get_buffer("variate_attendance")
    shares, before = known + new, model.get_buffer("variates_before")
    if not (present := shares > _NO_SHARE).any():
        return
    absent, returned = ~present & (weights > _NO_SHARE), known > _NO_SHARE
    last_round.round_()
    if absent.any() and not before.numel():
        raise RunError(
            "A site missed the last round, so the variates are no longer the mean of all sites'. Make the "
            "server wait for every site, or leave absences=False out of add_variates."
        )
    if returned.any() and (last_round[absent] > last_round.max() - _PATIENCE).any():
        # A slot that an absent site shares gives too much.
        ratio = (weights[returned] / known[returned]).min()
        total = 1 + ratio * new.sum() / _SLOTS_OF_A_SITE
        _set_variates(model, (before[0] + ratio * (_variates(model) - before[1])) / total)
        weights.copy_((weights + ratio * new) / total)
    else:
        # c is now the mean of these alone. Any others join again as new sites.
        weights.copy_(shares)
    last_round[present] = last_round.max() + 1
    for spent in (known, new, before):
        spent.zero_()


def _variates(model: nn.Module) -> Tensor:
    return torch.cat([model.get_buffer(name) for name in _VARIATES])


def _set_variates(model: nn.Module, joined: Tensor) -> None:
    gradient, statistic = map(model.get_buffer, _VARIATES)
    gradient[:], statistic[:] = joined.split([len(gradient), len(statistic)])


def _layout(roles: Roles) -> Site:
    return Site(gradient_variate=pick(roles.layout, roles.trainable), statistic_variate=zero_variate(roles))


class BNScaffoldSite:
    def __init__(self, model: nn.Module, optimizer: optim.SGD, *, correction: Form = "renormalised") -> None:
        if not isinstance(optimizer, optim.SGD):
            kind = type(optimizer).__name__
            raise ConfigError(f"BN-SCAFFOLD reads its variates off SGD's steps, not {kind}.")
        if any(group[key] for group in optimizer.param_groups for key in _NOT_PLAIN):
            remedy = "leave out nesterov, dampening, maximize and fused"
            raise ConfigError(f"BN-SCAFFOLD needs plain SGD: {remedy}.")
        if correction not in get_args(Form):
            raise ConfigError(f"correction is {correction!r}. Choose renormalised, additive or none.")
        self._model, self._optimizer, self._roles = add_variates(model), optimizer, find_roles(model)
        self._method, self._layout = BNScaffold(correction=correction), _layout(self._roles).flat()
        # The server may drop a reply, so the state before it is kept, with the round that it was for.
        self._state, self._state_before, self._replied_to = Site(), Site(), 0
        # Sites often seed their random streams alike.
        self._slots = torch.tensor(secrets.SystemRandom().sample(range(_SLOTS), _SLOTS_OF_A_SITE))

    @contextmanager
    def round(self) -> Iterator[None]:
        """Correct every step inside. Load the server's model before, and send the model's state after."""
        _settle(self._model)
        last_round = self._model.get_buffer("variate_attendance")[3]
        if self._replied_to > last_round[self._slots].min().round():
            self._state = self._state_before
        pieces = _variates(self._model).cpu().split([each.numel() for each in self._layout.values()])
        named = zip(self._layout.items(), pieces, strict=True)
        down = Down.from_flat({name: piece.view(like.shape) for (name, like), piece in named}, {})
        start = copy_tensors(self._model, self._roles.trainable)
        offset = self._method.gradient_offset(self._state, down)
        shift = gradient_shift(self._model, offset)
        corrections = self._method.corrections(self._model, self._state, down)
        corrected = Corrected(corrections, self._method.statistics_decay)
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
        variate = add(self._descent(start, rates), offset, -1)
        self._reply(Site(gradient_variate=variate, statistic_variate=corrected.variate(self._roles)))

    def state_dict(self) -> Tensors:
        """c_i, k_i and the site's slots, for a site whose process does not last from round to round."""
        own = {"slots": self._slots, "replied_to": torch.tensor(self._replied_to)}
        return self._state.flat() | as_group(self._state_before.flat(), "before") | own

    def load_state_dict(self, state: Tensors) -> None:
        self._state = Site.from_flat(state, {})
        self._state_before = Site.from_flat(in_group(state, "before"), {})
        self._slots, self._replied_to = state.get("slots", self._slots), int(state.get("replied_to", 0))

    def _reply(self, state: Site) -> None:
        known, new, weights, last_round = self._model.get_buffer("variate_attendance")
        is_known = bool(self._state.gradient_variate) and bool((weights[self._slots] > _NO_SHARE).all())
        (known if is_known else new)[self._slots] = 1
        if (before := self._model.get_buffer("variates_before")).numel():
            before[0] = _variates(self._model)
            if is_known:
                before[1] = self._joined(self._state)
        _set_variates(self._model, self._joined(state))
        self._state_before, self._state = self._state, state
        self._replied_to = round(float(last_round.max())) + 1

    def _joined(self, state: Site) -> Tensor:
        return torch.cat([each.flatten() for each in pick(state.flat(), self._layout).values()])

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
