"""Wrote v0_3_files.zip, with release a908248, its `toys.py` and `formats` on the path.

It holds a key, a run with shared noise that was stopped after round 5, with its ledgers, and a model with
its probabilities. Of its two job folders, each with its results, one trains and one scores that model.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from silonorm.privacy.keys import SiteKey, fingerprint

import silonorm
from formats.write_runs_0_3 import COMMON, REAL, SHORT, stop_after_round_5, write_sites

TRAINED = COMMON | REAL | SHORT | {"rounds": 2, "privacy": {"secure": True}}
NOISY = COMMON | REAL | {"method": "lockstep", "rounds": 7, "local": {"batch_size": 4}}
NOISY |= {"privacy": {"secure": True, "unit": "image", "noise_multiplier": 2}}

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    write_sites(folder / "sites")
    options = {"engine": "local", "site_configs": folder / "sites"}
    (folder / "fingerprint.txt").write_text(f"sha256:{fingerprint(SiteKey(folder / 'sites/a.key').public)}")

    (folder / "noisy").mkdir()
    (study := folder / "noisy" / "study.yaml").write_text(json.dumps(NOISY))
    silonorm.run(study, out=folder / "noisy" / "whole", **options)
    with suppress(KeyboardInterrupt):
        silonorm.run(study, out=folder / "noisy" / "half", progress=stop_after_round_5, **options)

    (study := folder / "study.yaml").write_text(json.dumps(TRAINED))
    silonorm.job(study, folder / "job")
    silonorm.run(study, out=folder / "trained", **options)
    silonorm.job(study, folder / "evaluation-job", evaluate=folder / "trained")
    silonorm.run(folder / "evaluation-job/app/config/study.yaml", out=folder / "evaluated", **options)
    images = torch.rand(4, 1, 8, 8)
    probabilities = silonorm.load_model(folder / "trained").probabilities(images)
    save_file({"images": images, "probabilities": probabilities}, folder / "probabilities.safetensors")

    for run in ("noisy/whole", "trained", "evaluated"):
        for name in ("sites", "checkpoint"):
            shutil.rmtree(folder / run / name, ignore_errors=True)
    for path in list(folder.rglob("tensorboard")):
        shutil.rmtree(path)
    for path in [*folder.rglob("report.html"), *folder.rglob("sent.jsonl"), *folder.rglob(".*.lock")]:
        path.unlink()
    shutil.make_archive(sys.argv[1], "zip", scratch)
