"""How close reconstructions come to the originals, once each original is paired with its own."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

# Identical images would otherwise score infinity.
MAX_PSNR = 100.0
# Wang et al. 2004.
_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


@dataclass(frozen=True)
class Pairing:
    """Row j of `images` is the reconstruction that goes with original j."""

    images: Tensor
    # In dB, for images in [0, 1].
    psnr: Tensor
    ssim: Tensor


def pair(originals: Tensor, reconstructions: Tensor) -> Pairing:
    """The one-to-one pairing of least squared error. Originals that are left over take their nearest."""
    errors = torch.cdist(originals.flatten(1).double(), reconstructions.flatten(1).double()).square()
    partners = errors.argmin(1)
    rows, columns = linear_sum_assignment(errors.numpy())
    partners[rows] = torch.from_numpy(columns)
    paired = reconstructions[partners]
    psnr = -10 * (originals - paired).double().square().flatten(1).mean(1).log10()
    return Pairing(paired, psnr.clamp_max(MAX_PSNR), ssim(originals, paired))


def ssim(first: Tensor, second: Tensor) -> Tensor:
    from monai.metrics.regression import compute_ssim_and_cs

    window = [min(_SSIM_WINDOW, side - 1 + side % 2) for side in first.shape[2:]]
    local, _ = compute_ssim_and_cs(first.float(), second.float(), 2, window, [_SSIM_SIGMA] * 2)
    return local.flatten(1).mean(1).double()
