"""A study that trains nothing: its sites score a finished model. It has `rounds: 0`."""

import hashlib
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError
from silonorm.core.settings import validate
from silonorm.core.tensors import Tensors
from silonorm.nn.models.pretrained import WeightsFile
from silonorm.results.model import WEIGHTS_FILE, ModelDescription, read_model, require_weights
from silonorm.study.schema import Study

# What a study says of its sites and of the figures. The rest is the model's, or is about training.
_KEPT = {"sites", "test_sites", "simulate", "dataset", "seed", "federation", "privacy", "device", "compute"}


def evaluating(study: Study, folder: Path) -> Study:
    """The study's sites and `evaluation:`, for the model in `folder`."""
    description = read_model(folder)[1]
    require_weights(folder, description)
    if description.task != study.task:
        raise ConfigError(
            f"The model in {folder} is for task {description.task}, and the study for {study.task}."
        )
    # Under another split, the model would be tested on its own training patients.
    split = description.evaluation.split if description.evaluation else "by_id"
    reads_files = study.has_label_sheets
    content: dict[str, Any] = study.model_dump(include=_KEPT) | {
        "name": f"{study.name[:52]}-evaluation",
        "rounds": 0,
        "task": description.task,
        "method": _method(description),
        "model": description.model.model_dump()
        | {"pretrained": (folder / WEIGHTS_FILE).resolve(), "freeze": ()},
        "local": {"batch_size": study.local.batch_size},
        "classes": description.classes,
        "images": (description.file_settings() if reads_files else description.images).model_dump(),
        "evaluation": study.evaluation.model_dump()
        | {"every": 0, "split": split if study.training_sites else "all_test"},
    }
    content["federation"]["participation"] = 1
    if not study.training_sites:
        content |= {"sites": study.site_names, "test_sites": ()}
    return validate(Study, content, None, "the evaluation")


def evaluated_model(study: Study) -> tuple[Tensors, ModelDescription, WeightsFile]:
    path = study.model.pretrained
    assert isinstance(path, Path)
    tensors, description = read_model(path.parent, path.name)
    require_weights(path.parent, description)
    if (study.method.name, study.classes) != (_method(description), description.classes):
        raise ConfigError(
            "rounds is 0, but the study does not fit its model. Give --evaluate MODEL_DIR instead."
        )
    with path.open("rb") as file:
        return tensors, description, WeightsFile(path.name, hashlib.file_digest(file, "sha256").hexdigest())


def _method(description: ModelDescription) -> str:
    """These only hand the model out. Under silobn, each site first measures its own BN statistics."""
    return "silobn" if description.lacks else "fedavg"
