"""timm's smallest architectures with random weights, as Hugging Face has them, and tiny hospitals."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import silonorm


def published(folder, architecture, mean=0.5):
    import timm

    folder.mkdir(parents=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_file(timm.create_model(architecture, num_classes=2).state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": [mean] * 3, "std": [0.25] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hospitals(folder, patients=(40, 30, 30), signal=40, side=16, **keys):
    """Two images a patient. A cancer is a bright square in noise. Returns the sites' names."""
    names = "abcd"[: len(patients)]
    for name, count in zip(names, patients, strict=True):
        random, rows = np.random.default_rng(ord(name)), ["image,patient_id,label,age"]
        (folder / name).mkdir(parents=True)
        for image in range(2 * count):
            patient, pixels = image // 2, random.normal(110, 30, (side, side))
            pixels[side // 4 : -side // 4, side // 4 : -side // 4] += signal * (patient % 2)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{image}.png")
            label = ("benign", "malignant")[patient % 2]
            rows.append(f"{image}.png,{name}{patient},{label},{45 + 10 * (patient % 3 == 0)}")
        (folder / f"{name}.csv").write_text("\n".join(rows))
        (folder / f"{name}.yaml").write_text(json.dumps({"images": name, "labels": f"{name}.csv"} | keys))
    return list(names)


def write_study(path, **keys):
    path.write_text(json.dumps({"classes": ["benign", "malignant"]} | keys))
    return path


def run(folder, site_configs, resume=False, progress=None, **keys):
    study = write_study(folder / "study.yaml", **keys)
    options = {"site_configs": site_configs, "resume": resume, "progress": progress}
    return silonorm.run(study, engine="local", out=folder / "run", **options)
