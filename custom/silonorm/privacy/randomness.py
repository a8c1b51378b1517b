"""Random numbers from the operating system. The server knows the study's seed, so nothing here has one."""

import os

import numpy as np
import torch
from torch import Tensor


def uniform(count: int) -> Tensor:
    """float64 in the open interval (0, 1), on a grid of 2⁻⁵²."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) * 2.0**-52)


def with_noise(values: Tensor, deviation: float) -> Tensor:
    """values + N(0, deviation²), in float64 on the CPU.

    Callers round the sum to the model's type, which discards the low bits that could betray `values`.
    """
    values = values.cpu().double()
    if not deviation:
        return values
    return torch.special.ndtri(uniform(values.numel())).view(values.shape).mul_(deviation).add_(values)


def poisson_sample(units: np.ndarray, rate: float) -> np.ndarray:
    """The positions of each unit, independently with probability `rate`, and one unit after another."""
    names, owners = np.unique(units, return_inverse=True)
    positions = np.flatnonzero((uniform(len(names)).numpy() < rate)[owners])
    return positions[np.argsort(owners[positions], kind="stable")]
