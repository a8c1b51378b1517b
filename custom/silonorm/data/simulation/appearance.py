"""Make simulated sites' images differ as those of different scanners do."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from silonorm.data.dataset import Images
from silonorm.data.simulation.settings import AppearanceSettings


@dataclass(frozen=True)
class ShiftedImages:
    original: Images
    settings: AppearanceSettings
    # For each row, from 0 (unchanged) to 1 (the settings' full effect).
    strength: np.ndarray

    def take(self, rows: np.ndarray) -> Tensor:
        return self.shifted(self.original.take(rows), rows)

    def shifted(self, images: Tensor, rows: np.ndarray) -> Tensor:
        strength = torch.from_numpy(self.strength[rows]).float().view(-1, *[1] * (images.dim() - 1))
        images = torch.lerp(images, torch.tensor(0.5), strength * self.settings.contrast)
        if self.settings.noise:
            # Seeded by row: an image has one noise pattern, as a real one does.
            noise = [np.random.default_rng(row).standard_normal(images.shape[1:], np.float32) for row in rows]
            images += torch.from_numpy(np.stack(noise)) * strength * self.settings.noise
        return images.clamp_(0, 1)
