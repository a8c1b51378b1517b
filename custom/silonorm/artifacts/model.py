"""A trained model on disk: weights that load into the plain class, and a description of how to use them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.files import read_tensors, write_json, write_tensors
from silonorm.core.tensors import Tensors
from silonorm.data.images.settings import ImageSettings
from silonorm.nn.models.pretrained import WeightsFile
from silonorm.nn.models.zoo import build_network, network_input
from silonorm.nn.settings import ModelSettings
from silonorm.tasks.classification import Classification
from silonorm.version import VERSION

MODEL_FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"


class ModelDescription(BaseModel):
    format: int = MODEL_FORMAT
    silonorm: str = VERSION
    method: str
    round: int
    # None for the global model.
    site: str | None = None
    model: ModelSettings
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    images: ImageSettings
    # The file that training started from. Only the server knows it.
    pretrained: WeightsFile | None = None
    # What never left the sites, and so still has its initial values in a global model.
    lacks: Literal["bn_statistics", "weights"] | None = None


@dataclass(frozen=True)
class TrainedModel:
    network: nn.Module
    description: ModelDescription

    def inputs(self, images: Tensor) -> Tensor:
        """What `network` takes, from preprocessed images in [0, 1]."""
        return network_input(images, self.description.model).to(next(self.network.parameters()))

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """N × classes, from preprocessed images in [0, 1]."""
        return Classification.predictions(self.network.eval()(self.inputs(images)))


def write_model(folder: Path, tensors: Tensors, description: ModelDescription) -> None:
    content = description.model_dump(mode="json")
    # A path means nothing on another machine.
    content["model"]["pretrained"] = None
    # The weights carry the description too, so the two cannot come apart.
    write_tensors(folder / WEIGHTS_FILE, tensors, content)
    write_json(folder / DESCRIPTION_FILE, content)


def load_model(folder: Path | str) -> TrainedModel:
    """The model in a run's or a site's folder, on the CPU. Check `description.lacks` before relying on it."""
    path = Path(folder) / WEIGHTS_FILE
    if not path.is_file():
        raise ConfigError(
            f"{folder} holds no {WEIGHTS_FILE}. Give the folder of a finished run, or of a site."
        )
    tensors, header = read_tensors(path, MODEL_FORMAT)
    description = ModelDescription.model_validate(header)
    network = build_network(description.model, len(description.classes), description.image_shape, seed=0)
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        detail = str(error).splitlines()[-1].strip()[:200]
        raise ConfigError(f"{path} no longer fits the class {description.model.name}: {detail}") from error
    return TrainedModel(network.eval(), description)
