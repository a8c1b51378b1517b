"""A model as a MONAI bundle, which scores a folder of images or volumes as `silonorm predict` does."""

import secrets
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from silonorm.artifacts.model import ModelDescription, TrainedModel, write_model
from silonorm.core.errors import ConfigError
from silonorm.core.files import write_json, write_text, writing
from silonorm.handover.model_card import facts
from silonorm.tasks.by_name import TASKS
from silonorm.version import VERSION

_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
)
_USE = """
## Use

With silonorm installed, this writes `predictions.csv`: each file's path, then its probabilities. A
segmentation writes a mask for each file, and lists the mask's path and any remark instead.

```
python -m monai.bundle run --config_file BUNDLE/configs/inference.json --bundle_root BUNDLE \\
    --dataset_dir IMAGES --output_dir OUT
```

The weights are `models/model.safetensors`. There is no `model.pt`, because loading a pickle can run code.
`network_def` has them loaded, and gives probabilities from one preprocessed image, or one patch of a volume.
"""
_LICENSE = """\
The sites that trained this model hold the rights to it, and their agreement sets its terms of use.
This file grants no licence. To publish the model, replace it with the licence that they choose.

Any weights that the training started from remain under their own licence. models/model.json names them.

The model is for research. It is not a medical device, and comes with no warranty.
"""
_INFERENCE = {
    "imports": ["$import csv", "$import pathlib", "$import functools", "$import silonorm"],
    "bundle_root": ".",
    "dataset_dir": "images",
    "output_dir": "$str(@bundle_root) + '/eval'",
    "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
    "model": "$silonorm.load_model(str(@bundle_root) + '/models')",
    "network_def": {"_target_": "silonorm.Scorer", "model": "@model"},
    "network": "$@network_def.network.to(@device)",
    "paths": "$sorted(pathlib.Path(str(@dataset_dir)).rglob('[!.]*'))",
    "files": "$[path for path in @paths if path.is_file() and path.name != 'DICOMDIR']",
    "preprocessing": {"_target_": "Lambda", "func": "$functools.partial(silonorm.preprocess, model=@model)"},
    "dataset": {"_target_": "Dataset", "data": "@files", "transform": "@preprocessing"},
    "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 8},
    "inferer": {"_target_": "SimpleInferer"},
    "scores": "$[row for batch in @dataloader for row in @inferer(batch, @model.probabilities).tolist()]",
    "output": "$pathlib.Path(str(@output_dir), 'predictions.csv').open('w', newline='', encoding='utf-8')",
    "initialize": ["@network", "$pathlib.Path(str(@output_dir)).mkdir(parents=True, exist_ok=True)"],
    "run": [
        "@scores",
        "$csv.writer(@output).writerows([p.absolute(), *row] for p, row in zip(@files, @scores))",
    ],
    "finalize": ["$@output.close()"],
}
# A volume is a NIfTI file or a folder of slices, and volumes differ in size.
_FOR_VOLUMES = {
    "stored": _INFERENCE["files"],
    "files": "$sorted({p if p.name.lower().endswith(('.nii', '.nii.gz')) else p.parent for p in @stored})",
    "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 1},
}
# silonorm puts each mask back on its image's own grid.
_FOR_MASKS = {
    "scores": "$list(silonorm.predict(str(@bundle_root) + '/models', [str(@dataset_dir)], "
    "device=str(@device), out=str(@output_dir)))",
    "run": ["@scores", "$csv.writer(@output).writerows([s.image, s.mask, s.remark] for s in @scores)"],
}


def write_bundle(model: TrainedModel, card: str, folder: Path) -> None:
    inference = dict(_INFERENCE)
    if model.description.file_settings().kind == "volume":
        inference |= _FOR_VOLUMES
    if TASKS[model.description.task].is_dense:
        inference |= _FOR_MASKS
    with writing(folder):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise ConfigError(f"{folder} exists. Give --out a new or empty folder.")
        folder = folder.resolve()
        scratch = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
        try:
            write_model(scratch / "models", model.network.state_dict(), model.description)
            write_json(scratch / "configs" / "metadata.json", _as_text(_metadata(model.description)))
            write_json(scratch / "configs" / "inference.json", inference)
            write_text(scratch / "LICENSE", _LICENSE)
            write_text(scratch / "docs" / "README.md", card + _USE)
            scratch.replace(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _metadata(description: ModelDescription) -> dict[str, Any]:
    channels, *sides = description.image_shape
    is_dense = TASKS[description.task].is_dense
    common = {"dtype": "float32", "value_range": [0, 1], "is_patch_data": description.images.kind == "volume"}
    image = {"type": "image", "format": "magnitude", "num_channels": channels, "spatial_shape": sides}
    image |= {"modality": "MG" if description.images.kind == "mammogram" else "n/a"}
    image |= {"channel_def": dict(enumerate(["grey"] if channels == 1 else ["red", "green", "blue"]))}
    scores = {"type": "probabilities", "format": "classes", "num_channels": len(description.classes)}
    scores |= {"spatial_shape": [], "channel_def": dict(enumerate(description.classes))}
    if is_dense:
        scores |= {"type": "image", "format": "segmentation", "spatial_shape": sides}
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        **{
            f"{name}_version": version(package)
            for name, package in (("monai",) * 2, ("pytorch", "torch"), ("numpy",) * 2)
        },
        "required_packages_version": {"silonorm": VERSION},
        "task": "Image segmentation" if is_dense else "Image classification",
        "description": f"{description.model.name}, trained by {description.method}. See docs/README.md.",
        "authors": "The sites of the study",
        "copyright": "Held by the sites of the study",
        "intended_use": "Research only, not for clinical use",
        "network_data_format": {"inputs": {"image": image | common}, "outputs": {"pred": scores | common}},
        "silonorm": facts(description),
    }


def _as_text(value: Any) -> Any:
    """MONAI takes text that starts with $, @ or % for code, a reference or a macro."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_text, value)]
    return f" {value}" if isinstance(value, str) and value.startswith(("$", "@", "%")) else value
