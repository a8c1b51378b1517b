"""Write a trained model for other programs, with its card."""

from pathlib import Path
from typing import Literal

from silonorm.artifacts.model import load_model, require_whole
from silonorm.core.errors import ConfigError
from silonorm.handover.bundle import write_bundle
from silonorm.handover.model_card import model_card
from silonorm.handover.onnx_file import write_onnx


def export(model: Path | str, out: Path | str, *, format: Literal["onnx", "bundle"]) -> Path:
    """As `silonorm export`. Returns the path of the file or the folder."""
    if format not in ("onnx", "bundle"):
        raise ConfigError(f"format is {format!r}; choose onnx or bundle.")
    folder, path = Path(model), Path(out)
    trained = load_model(folder)
    require_whole(folder, trained.description)
    card = model_card(folder, trained.description)
    (write_onnx if format == "onnx" else write_bundle)(trained, card, path)
    return path
