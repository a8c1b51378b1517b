"""Read a file of weights as people save them: bare, from a wrapped model, or in a training checkpoint."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors

# torchvision's DenseNet files were written when layer names could hold a dot: norm.1 is now norm1.
_DOTTED_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
# Those of its ViTs have mlp.linear_1 and mlp.linear_2 for mlp.0 and mlp.3.
_NAMED_VIT_LAYER = re.compile(r"(encoder_layer_\d+\.mlp\.)linear_([12])")
_MOVING_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])")
_NUMPY_SCALAR = np.float64().__reduce__()[0]
# What training scripts save beside the weights: their arguments and their best score. These only hold values.
_PLAIN_VALUES: list[Any] = [
    *(Namespace, PosixPath, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType),
    *(_NUMPY_SCALAR, (_NUMPY_SCALAR, "numpy.core.multiarray.scalar")),
]


def read_weights(path: Path, wanted: Tensors) -> Tensors:
    """The tensors of the model in the file that is most like `wanted`."""
    if not path.is_file():
        raise ConfigError(f"model.pretrained: {path} is not a file.")
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            # weights_only admits tensors and plain containers, and runs no code from the file.
            with torch.serialization.safe_globals(_PLAIN_VALUES):
                content = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {_renamed(name): tensor for name, tensor in _flattened(content)}
    except Exception as error:
        raise ConfigError(
            f"model.pretrained: {path} is neither a safetensors file nor a PyTorch file of tensors alone. "
            "Save the model's state_dict(), without other objects."
        ) from error
    prefix = _prefix(path, tensors, wanted)
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _renamed(name: str) -> str:
    name = _NAMED_VIT_LAYER.sub(lambda found: found[1] + {"1": "0", "2": "3"}[found[2]], name)
    return _DOTTED_DENSENET_NAME.sub(r"\1\2", name)


def _flattened(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")


def _prefix(path: Path, tensors: Tensors, wanted: Tensors) -> str:
    """What stands before the names of most tensors that fit, such as `state_dict.module.`."""
    fitting = Counter(
        name[:start]
        for name, tensor in tensors.items()
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in wanted and wanted[name[start:]].shape == tensor.shape
    )
    best = [prefix for prefix, count in fitting.items() if count == max(fitting.values())]
    if not best or "" in best:
        return ""
    best = [prefix for prefix in best if not _MOVING_AVERAGE.search(prefix)] or best
    if len(best) > 1:
        raise ConfigError(
            f"model.pretrained: {path} holds several models that fit, under {best[0][:-1]!r} and "
            f"{best[1][:-1]!r}. Save the one to start from in a file of its own."
        )
    return best[0]
