"""From images' scores to those of breasts and exams.

    breast   the mean of its images' probabilities
    exam     those of its breast with the highest probability of the positive class

A case is positive if any of its images is. Otherwise it has the last class, in the study's order, of any.
"""

import numpy as np


def case_scores(
    probabilities: np.ndarray, breasts: np.ndarray, cases: np.ndarray, positive: int
) -> np.ndarray:
    """From N × C and each image's breast and case: a row for each case, in the order of their numbers."""
    _, first, owners, sizes = np.unique(breasts, return_index=True, return_inverse=True, return_counts=True)
    means = np.zeros((len(first), probabilities.shape[1]))
    np.add.at(means, owners, probabilities / sizes[owners, None])
    # Scores that have rounded to 1 keep their order in the other classes' sum.
    doubt = np.delete(means, positive, axis=1).sum(axis=1)
    return means[_first_of_each(cases[first], doubt, -means[:, positive])]


def case_labels(labels: np.ndarray, cases: np.ndarray, positive: int) -> np.ndarray:
    return labels[_first_of_each(cases, -labels, labels != positive)]


def _first_of_each(cases: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """The position of each case's member with the lowest keys, of which the last counts most."""
    order = np.lexsort((*keys, cases))
    return order[np.unique(cases[order], return_index=True)[1]]
