"""Format 1 of checkpoints and site states kept some methods' fields under `extra` and among the numbers."""

import torch

from silonorm.core.tensors import Tensors

# By method: how a name began, and how it begins now.
_RENAMED = {
    "bn_scaffold": {"extra/": "affine_gradients/"},
    "fedbps": {"extra/": "levels/"},
    "fedgkt": {"extra/top/": "top/", "extra/server_logits": "teacher/logits"},
    "fedadp": {"batch_size/": "batch_sizes/", "batch": "trained/batch", "group": "trained/group"},
}


def from_format_1(method: str, tensors: Tensors, numbers: dict[str, float]) -> Tensors:
    """The tensors under today's names, with the numbers that have become tensors."""
    renamed, result = _RENAMED.get(method, {}), dict(tensors)
    for name, value in (tensors | numbers).items():
        if old := next(filter(name.startswith, renamed), None):
            tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
            result[renamed[old] + name.removeprefix(old)] = tensor
    return result
