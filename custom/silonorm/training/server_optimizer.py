"""The seam between the sites' mean change Δ and the next global model.

−Δ of the trainable weights is a gradient for a `torch.optim` optimiser (Reddi et al. 2021). All else, such as
BN statistics, is an estimate and no step, so its Δ is added as it is.
"""

import torch

from silonorm.core.tensors import Tensors, in_group
from silonorm.nn.roles import Role, Roles
from silonorm.training.settings import ServerSettings


class ServerOptimizer:
    def __init__(self, settings: ServerSettings, roles: Roles, state: Tensors) -> None:
        self._settings = settings
        self._roles = roles
        # The optimiser's own, as `weight's name/entry`. It is part of the checkpoint.
        self.state = state

    @property
    def only_adds(self) -> bool:
        return self._settings == ServerSettings()

    def apply(self, model: Tensors, change: Tensors) -> Tensors:
        result = dict(model)
        for name, step in change.items():
            old = model[name]
            result[name] = old + (step if old.is_floating_point() else step.round().to(old.dtype))
            if self._roles.by_name[name] is Role.BN_VARIANCE:
                # Rounding, or a site's noise, can carry a small variance below zero.
                result[name].clamp_min_(torch.finfo(old.dtype).tiny)
        return result if self.only_adds else result | self._stepped(model, change)

    def _stepped(self, model: Tensors, change: Tensors) -> Tensors:
        weights = {name: model[name].clone() for name in self._roles.trainable if name in change}
        optimizer = self._new(list(weights.values()))
        for name, weight in weights.items():
            weight.grad = -change[name]
            optimizer.state[weight] = in_group(self.state, name)
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in weights.items():
            self.state |= {f"{name}/{entry}": value for entry, value in optimizer.state[weight].items()}
        tied = {alias: weights[name] for alias, name in self._roles.aliases.items() if name in weights}
        return weights | tied

    def _new(self, weights: list[torch.Tensor]) -> torch.optim.Optimizer:
        lr, momentum, decay = self._settings.lr, self._settings.momentum, self._settings.weight_decay
        if self._settings.optimizer == "sgd":
            return torch.optim.SGD(weights, lr or 1.0, momentum or 0.0, weight_decay=decay)
        betas = (0.9 if momentum is None else momentum, 0.999)
        return torch.optim.AdamW(weights, lr or 0.001, betas, weight_decay=decay)
