"""The Poisson bootstrap of a site's patients. Each patient's draws follow from a key of their own."""

import hashlib
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WEIGHTS_AT_ONCE = 1 << 21


def patient_keys(patients: np.ndarray, labels: np.ndarray, seed: int, simulated: bool) -> dict[int, bytes]:
    """By patient. If `simulated`, it depends on the seed and their number alone, at whichever site."""
    names, owners = np.unique(patients, return_inverse=True)
    # The server knows the seed. With the seed alone it could solve for each patient's place in the sheet.
    secret = "" if simulated else hashlib.sha256(owners.tobytes() + labels.tobytes()).hexdigest()
    return {name: f"{seed} {secret} {name}".encode() for name in names.tolist()}


def resample(by_patient: "csr_array | np.ndarray", keys: list[bytes], replicates: int) -> np.ndarray:
    """Sums of the rows, each taken a Poisson(1) number of times: replicates × columns.

    Drawing n of a site's n patients would shrink the variance by (n − 1)/n, and tie the draws to the site.
    """
    sums = np.zeros((replicates, by_patient.shape[1]), np.int64)
    at_once = max(1, _WEIGHTS_AT_ONCE // max(replicates, 1))
    for start in range(0, len(keys) if replicates else 0, at_once):
        bits = b"".join(
            hashlib.shake_128(key).digest(2 * replicates) for key in keys[start : start + at_once]
        )
        times = _poisson_quantiles()[np.frombuffer(bits, "<u2")].reshape(-1, replicates)
        sums += (by_patient[start : start + at_once].T @ times).T
    return sums


def resampled_sums(
    values: np.ndarray, patients: np.ndarray, keys: dict[int, bytes], replicates: int
) -> np.ndarray:
    """From a row of whole numbers for each image: their sums in the data, and then in each resample."""
    names, owners = np.unique(patients, return_inverse=True)
    by_patient = np.zeros((len(names), values.shape[1]), np.int64)
    np.add.at(by_patient, owners, values)
    return np.vstack(
        [by_patient.sum(axis=0), resample(by_patient, [keys[name] for name in names.tolist()], replicates)]
    )


@cache
def _poisson_quantiles() -> np.ndarray:
    from scipy.special import pdtr

    return np.searchsorted(pdtr(np.arange(12), 1), (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.int32)
