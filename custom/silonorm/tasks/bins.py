"""A score histogram's bins: of equal width in asinh(2z), where z = log(p / mean of the other classes' p).

They are narrow near chance, where a weak model's scores crowd, and reach to float32's limit.
"""

import numpy as np
from numpy.typing import ArrayLike

# float32 holds no probability below e^−104.
_REACH = np.arcsinh(2 * 104.0)


def score_bins(classes: int) -> int:
    return 512 if classes == 2 else 128


def log_odds_of(probabilities: np.ndarray) -> np.ndarray:
    """Summing the other classes, in place of 1 − p, keeps the order of scores that have rounded to 1."""
    others, floor = probabilities @ (1 - np.eye(probabilities.shape[1])), np.finfo(np.float64).tiny
    return np.log(np.maximum(probabilities, floor)) - np.log(np.maximum(others, floor))


def bins_of(probabilities: np.ndarray) -> np.ndarray:
    classes = probabilities.shape[1]
    z = log_odds_of(probabilities) + np.log(max(classes - 1, 1))
    return np.clip(_place(z, classes), 0, score_bins(classes) - 1).astype(np.int64)


def log_odds_at(place: ArrayLike, classes: int) -> np.ndarray:
    """log(p / (1 − p)) at a place on the scale, on which bin b runs from b to b + 1."""
    return np.sinh((2 * np.asarray(place) / score_bins(classes) - 1) * _REACH) / 2 - np.log(classes - 1)


def probability_at(place: ArrayLike, classes: int) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds_at(place, classes)))


def edge_at(log_odds: float, classes: int) -> int:
    return round(float(_place(log_odds + np.log(classes - 1), classes)))


def _place(z: np.ndarray, classes: int) -> np.ndarray:
    return (np.arcsinh(2 * z) / _REACH + 1) / 2 * score_bins(classes)
