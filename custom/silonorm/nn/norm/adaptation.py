"""BN statistics measured on new images (AdaBN, Li et al. 2016)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.nn.roles import batch_norm_layers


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
