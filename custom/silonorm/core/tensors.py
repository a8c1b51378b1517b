"""Arithmetic on named tensors. Nothing here changes its arguments."""

from collections.abc import Iterable

import torch

Tensors = dict[str, torch.Tensor]


def pick(tensors: Tensors, names: Iterable[str]) -> Tensors:
    return {name: tensors[name] for name in names}


def zeros_like(tensors: Tensors) -> Tensors:
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def add(left: Tensors, right: Tensors, scale: float = 1.0) -> Tensors:
    """left + scale·right, where a name that one side lacks counts as zero."""
    result = dict(left)
    for name, tensor in right.items():
        result[name] = torch.add(left[name], tensor, alpha=scale) if name in left else tensor * scale
    return result


def difference(new: Tensors, old: Tensors) -> Tensors:
    """new − old for the names in `new`, keeping integer types."""
    return {name: tensor - old[name] if name in old else tensor for name, tensor in new.items()}


def weighted_sum(terms: Iterable[tuple[float, Tensors]]) -> Tensors:
    """Σ weight·tensors in the order given, holding one term at a time. Integers add up as float64."""
    total: Tensors = {}
    for weight, tensors in terms:
        for name, tensor in tensors.items():
            term = tensor if tensor.is_floating_point() else tensor.double()
            if name in total:
                total[name].add_(term, alpha=weight)
            else:
                total[name] = term * weight
    return total
