"""Replace a network's BN layers by the normalisation that the study names."""

import math

from torch import nn

from silonorm.nn.roles import BatchNorm
from silonorm.nn.settings import ModelSettings


def convert_normalisation(network: nn.Module, settings: ModelSettings) -> None:
    if settings.norm == "batch":
        return
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, BatchNorm):
                groups = math.gcd(settings.groups, layer.num_features)
                setattr(parent, name, nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine))
