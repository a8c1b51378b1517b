"""The seam between the sites' mean change Δ and the next global model.

−Δ of the trainable weights is a gradient for a `torch.optim` optimiser (Reddi et al. 2021). All else, such as
BN statistics, is an estimate and no step, so its Δ is added as it is.
"""

import torch

from silonorm.core.tensors import Tensors
from silonorm.nn.roles import Role, Roles
from silonorm.training.optimizers import stepped
from silonorm.training.settings import ServerSettings


class ServerOptimizer:
    def __init__(self, settings: ServerSettings, roles: Roles, state: Tensors) -> None:
        self._recipe = settings.recipe
        self._roles = roles
        # The optimiser's own, as `weight's name/entry`. It is part of the checkpoint.
        self.state = state

    @property
    def only_adds(self) -> bool:
        return self._recipe == ServerSettings().recipe

    def apply(self, model: Tensors, change: Tensors) -> Tensors:
        result = added(self._roles, model, change)
        descent = {
            name: -change[name] for name in self._roles.trainable if name in change and not self.only_adds
        }
        if descent:
            weights, state = stepped(self._recipe, model, descent, self.state, self._recipe.lr)
            self.state |= state
            result |= self._roles.with_aliases(weights)
        return result


def added(roles: Roles, model: Tensors, change: Tensors) -> Tensors:
    """w + Δ"""
    result = dict(model)
    for name, step in change.items():
        old = model[name]
        result[name] = old + (step if old.is_floating_point() else step.round().to(old.dtype))
        if roles.by_name[name] is Role.BN_VARIANCE:
            # Rounding, or a site's noise, can carry a small variance below zero.
            result[name].clamp_min_(torch.finfo(old.dtype).tiny)
    return result
