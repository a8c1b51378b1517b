"""Wrote v0_3_runs.zip, with the code of release a908248 and `tests` on the path.

For each study: its user's file, `half`, a run that was stopped after round 5, and `whole`, the results of one
that was not. The files say little, so the runs depend on that release's defaults. `sites/` is made up.
"""

import json
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import silonorm

COMMON = {"model": "toys:Unbiased", "rounds": 12, "evaluation": {"replicates": 0}, "device": "cpu"}
SIMULATED = {"simulate": {"sites": 3, "data": {"limit": 120}, "checkpoint_seconds": 0}}
SHORT = {"local": {"steps": 2}}
REAL = {"sites": ["a", "b", "c"], "classes": ["benign", "malignant"], "images": {"kind": "plain", "size": 8}}
STUDIES = {
    "lockstep": SIMULATED | {"method": "lockstep"},
    "lockstep-rate": SIMULATED | {"method": "lockstep", "local": {"lr": 0.1}},
    "lockstep-both": SIMULATED
    | {
        "method": "lockstep",
        "local": {"lr": 0.1, "weight_decay": 0.01},
        "server": {"optimizer": "adamw", "momentum": 0.7},
    },
    "bn_scaffold": SIMULATED | SHORT,
    "fedavg-server": SIMULATED | SHORT | {"method": "fedavg", "server": {"optimizer": "adamw"}},
    "centralized": SIMULATED | SHORT | {"method": "centralized"},
    "local_only": SIMULATED | {"method": "local_only", "local": {"steps": 2, "momentum": 0.9}},
    "clipped": SIMULATED | SHORT | {"privacy": {"noise_multiplier": 0}},
    "sites-plain": REAL | SHORT,
    "sites-secure": REAL | SHORT | {"privacy": {"secure": True}},
    "sites-lockstep": REAL | {"method": "lockstep", "privacy": {"secure": True}, "compression": {"rank": 2}},
}


def write_sites(folder):
    random = np.random.default_rng(0)
    for site in REAL["sites"]:
        (folder / site).mkdir(parents=True)
        rows = ["image,patient_id,label"]
        for number in range(36):
            is_ill = number % 3 == 0
            pixels = random.normal(110, 30, (8, 8))
            pixels[2:6, 2:6] += 25 * is_ill
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / site / f"{number}.png")
            rows.append(f"{number}.png,{site}-{number},{REAL['classes'][is_ill]}")
        (folder / f"{site}.csv").write_text("\n".join(rows))
        (folder / f"{site}.yaml").write_text(
            f"images: {site}\nlabels: {site}.csv\npolicy: {{models: ['toys:Unbiased']}}\n"
        )


def stop_after_round_5(line):
    if re.match(r"Round +5\b", line):
        raise KeyboardInterrupt


def write(scratch):
    write_sites(sites := Path(scratch, "sites"))
    for name, keys in STUDIES.items():
        folder = Path(scratch, name)
        folder.mkdir()
        (study := folder / "study.yaml").write_text(json.dumps(COMMON | keys))
        options = {"engine": "local", "site_configs": sites if "sites" in keys else None}
        silonorm.run(study, out=folder / "whole", **options)
        with suppress(KeyboardInterrupt):
            silonorm.run(study, out=folder / "half", progress=stop_after_round_5, **options)
        for pattern in ("*/tensorboard", "whole/checkpoint", "whole/sites/*/state"):
            for path in folder.glob(pattern):
                shutil.rmtree(path)
    options = {"methods": ["centralized", "lockstep"], "workers": 1}
    silonorm.compare(
        Path(scratch, "lockstep", "study.yaml"), seeds=1, out=Path(scratch, "comparison"), **options
    )
    for path in Path(scratch, "comparison").rglob("tensorboard"):
        shutil.rmtree(path)
    for pattern in (
        "**/report.html",
        "**/sent.jsonl",
        "**/.*.lock",
        "*/whole/test_counts.*",
        "*/whole/sites/*.*",
    ):
        for path in list(Path(scratch).glob(pattern)):
            path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(scratch)
        shutil.make_archive(sys.argv[1], "zip", scratch)
