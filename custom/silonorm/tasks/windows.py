"""A network's outputs for a whole volume, which it sees a patch at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

OVERLAP = 0.5
_AT_ONCE = 4


def over_windows(
    network: Callable[[Tensor], Tensor], volume: Tensor, patch: Sequence[int], is_dense: bool
) -> Tensor:
    """Logits for each voxel, blended towards each window's centre, or else the mean of the windows' logits.

    `volume` is 1 × C × X × Y × Z. It and the result stay on the CPU, wherever the network is.
    """
    from monai.data.utils import dense_patch_slices
    from monai.inferers import sliding_window_inference
    from monai.transforms import SpatialPad

    def run(windows: Tensor) -> Tensor:
        return network(windows).cpu()

    if is_dense:
        return sliding_window_inference(volume, patch, _AT_ONCE, run, OVERLAP, "gaussian")
    padded = torch.as_tensor(SpatialPad(patch)(volume[0]).numpy())
    steps = [max(int(side * (1 - OVERLAP)), 1) for side in patch]
    windows = dense_patch_slices(padded.shape[1:], patch, steps)
    return torch.stack([run(padded[None, :, *window]) for window in windows]).mean(dim=0)
