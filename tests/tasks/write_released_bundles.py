"""Wrote released_bundles.zip, with the code of release a908248 on the path.

For each task that it could bundle: the MONAI bundle of a short study, and under `eval/` the scores that the
bundle then gave for `images/`. The images are made up.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from monai.bundle import run
from PIL import Image

import silonorm

STUDIES = {
    "classification": {"classes": ["benign", "malignant"], "images": {"kind": "mammogram", "size": [16, 12]}},
    "multilabel": {"classes": ["mass", "calc"], "images": {"kind": "plain", "size": 12}},
}
COMMON = {
    "method": "fedavg",
    "sites": ["a"],
    "model": {"name": "small_cnn", "arguments": {"width": 2}},
    "rounds": 3,
    "local": {"steps": 10, "batch_size": 8, "lr": 0.05, "warmup_rounds": 0},
    "evaluation": {"replicates": 0},
}


def write_site(folder):
    (folder / "images").mkdir()
    random, rows = np.random.default_rng(0), ["image,patient_id,label,mass,calc"]
    for number in range(40):
        mass, calc = number % 2, number // 2 % 2
        pixels = np.zeros((80, 64), np.uint8)
        pixels[8:72, :40] = random.integers(60, 100, (64, 40))
        pixels[20:40, 8:24] += np.uint8(120 * mass)
        pixels[50:60, 8:30] += np.uint8(150 * calc)
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        rows.append(f"{number}.png,p{number},{('benign', 'malignant')[mass]},{mass},{calc}")
    (folder / "labels.csv").write_text("\n".join(rows))
    (folder / "a.yaml").write_text("images: images\nlabels: labels.csv\ncache: cache")


with tempfile.TemporaryDirectory() as name:
    work, kept = Path(name), Path(name, "kept")
    write_site(work)
    (kept / "images").mkdir(parents=True)
    for number in range(4):
        shutil.copy(work / "images" / f"{number}.png", kept / "images")
    for task, keys in STUDIES.items():
        (work / "study.json").write_text(json.dumps(COMMON | keys | {"task": task}))
        silonorm.run(work / "study.json", engine="local", site_configs=work, out=work / task)
        bundle = silonorm.export(work / task, kept / task, format="bundle")
        config = str(bundle / "configs/inference.json")
        run(config_file=config, bundle_root=str(bundle), dataset_dir=str(kept / "images"))
        scores = bundle / "eval/predictions.csv"
        scores.write_text(scores.read_text().replace(f"{kept}/", ""))
    shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", kept)
