"""MONAI's residual U-Net of four levels, with BN."""

from collections.abc import Sequence

from torch import nn

_HALVINGS = 3


def unet(num_classes: int, in_channels: int, sides: Sequence[int], width: int = 16) -> nn.Module:
    from monai.networks.nets import UNet

    if any(side % 2**_HALVINGS for side in sides):
        raise ValueError(f"each side of images.size must be a multiple of {2**_HALVINGS}")
    channels = [width << level for level in range(_HALVINGS + 1)]
    return UNet(
        len(sides), in_channels, num_classes, channels, [2] * _HALVINGS, num_res_units=2, norm="batch"
    )
