"""A model as one ONNX file: from images in [0, 1] to probabilities, with its facts and card inside."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from silonorm.artifacts.model import TrainedModel
from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import atomic_path, write_text
from silonorm.handover.model_card import facts
from silonorm.nn.norm.reference_images import reference_images

if TYPE_CHECKING:
    import onnx

INPUT, OUTPUT = "images", "probabilities"
TOLERANCE = 1e-4
_POOLS: dict[Any, Callable[[Tensor, int], Tensor]] = {
    functional.adaptive_avg_pool3d: torch.mean,
    functional.adaptive_max_pool3d: torch.amax,
}


class Scorer(nn.Module):
    """A model as one module, from images or a volume's patches in [0, 1] to their probabilities."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network, self._model = model.network, model

    def forward(self, images: Tensor) -> Tensor:
        return self._model.risks(self.network(self._model.inputs(images))).float()


class _PoolingByAxis(TorchFunctionMode):
    """ONNX has no adaptive pooling, and torch spells it out only in 2-D."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function not in _POOLS or len(args) < 2:
            return function(*args, **(kwargs or {}))
        maps, size = args[:2]
        for axis, cells in zip((-3, -2, -1), [size] * 3 if isinstance(size, int) else size, strict=True):
            side = maps.shape[axis]
            n = cells or side
            # Cell i of n spans ⌊i·side/n⌋ to ⌈(i + 1)·side/n⌉.
            edges = [(i * side // n, -(-(i + 1) * side // n)) for i in range(n)]
            pooled = [_POOLS[function](maps.narrow(axis, start, end - start), axis) for start, end in edges]
            maps = torch.stack(pooled, axis)
        return maps


class _Exportable(Scorer):
    def forward(self, images: Tensor) -> Tensor:
        with _PoolingByAxis():
            return super().forward(images)


def write_onnx(model: TrainedModel, card: str, path: Path) -> None:
    """The card goes beside the file too. Nothing is written unless onnxruntime gives the model's scores."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ConfigError("Writing ONNX needs more packages: pip install 'silonorm[export]'.")
    card_path = path.with_name(f"{path.name.removesuffix('.onnx')}.card.md")
    if taken := next((each for each in (path, card_path) if each.exists()), None):
        raise ConfigError(f"{taken} exists. Give --out the name of a new file, such as model.onnx.")
    import onnx
    import onnxruntime

    images = reference_images(3, model.description.image_shape, seed=0).float()
    expected = model.probabilities(images).numpy()
    graph = _graph(model, images[:2])
    graph.doc_string = card
    onnx.helper.set_model_props(
        graph, {key: json.dumps(value) for key, value in facts(model.description).items()}
    )
    content = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gap = np.abs(session.run([OUTPUT], {INPUT: images.numpy()})[0] - expected).max()
    if not gap <= TOLERANCE:
        raise RunError(f"In ONNX the model's probabilities are off by {gap:.2g}. Use --format bundle.")
    write_text(card_path, card)
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def _graph(model: TrainedModel, example: Tensor) -> "onnx.ModelProto":
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Exportable(model).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise RunError(
            f"{model.description.model.name} cannot be written as ONNX ({cause}). Use --format bundle."
        ) from error
    assert program
    graph = program.model_proto
    # Each node's notes hold a stack trace, with this machine's paths.
    for holder in (graph.graph, *graph.graph.node):
        del holder.metadata_props[:]
    return graph
