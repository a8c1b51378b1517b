"""Wrote v1_runs.zip, with the code of release 06570d9 and `tests` on the path. It uses the public API alone.

For each study: `half`, a run that failed in round 3, and `whole`, the results of one that did not.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import silonorm

COMMON = {
    "model": {"name": "toys:Smooth", "arguments": {"dropout": 0.1}},
    "rounds": 4,
    "local": {"steps": 2, "batch_size": 8, "momentum": 0.5, "weight_decay": 0.01, "warmup_rounds": 1},
    "simulate": {
        "sites": 3,
        "data": {"limit": 90},
        "partition": {"kind": "dirichlet", "sizes": [1, 2, 3]},
        "checkpoint_seconds": 0,
    },
    "evaluation": {"every": 2, "replicates": 0, "keep": "last"},
    "device": "cpu",
}
EPOCHS = {"local": {"epochs": 1, "batch_size": 8, "balance": "weights", "augment": "shift"}}
SOME = {"federation": {"participation": 0.67}}
PLAIN = "bn_scaffold scaffold fedavg silobn fedbn fedtan fixbn fedper lg_fedavg fedmix centralized local_only"
STUDIES = {name: {"method": name} for name in PLAIN.split()} | {
    "bn_scaffold-pooled": {"method": {"correction": "pooled", "server_rate": 2}},
    "bn_scaffold-additive-I": {"method": {"correction": "additive", "option": "I"}} | EPOCHS,
    "bn_scaffold-epochs": EPOCHS,
    "bn_scaffold-some": SOME,
    "bn_scaffold-clipped": {"privacy": {"noise_multiplier": 0, "clip": 0.05, "statistics_clip": 0.1}},
    "bn_scaffold-frozen": {"model": COMMON["model"] | {"freeze": "layers.0"}},
    "centralized-no-momentum": {"method": "centralized", "local": COMMON["local"] | {"momentum": 0}},
    "fedavg-adam": {"method": "fedavg", "local": {"steps": 2, "optimizer": "adam", "lr": 0.01}},
    "fedbps": {"method": {"name": "fedbps", "share": "auto", "samples": 8}},
    "fedadp": {"method": {"name": "fedadp", "memory_mb": [0.06, 1]}} | SOME,
    "fedgkt": {"method": "fedgkt", "simulate": {"sites": 2, "data": {"limit": 40}, "checkpoint_seconds": 0}},
}


def stop_after_round_2(line):
    if line.startswith("Round 2"):
        raise KeyboardInterrupt


with tempfile.TemporaryDirectory() as scratch:
    for name, keys in STUDIES.items():
        folder = Path(scratch, name)
        folder.mkdir()
        (study := folder / "study.yaml").write_text(json.dumps(COMMON | keys))
        silonorm.run(study, engine="local", out=folder / "whole")
        with suppress(KeyboardInterrupt):
            silonorm.run(study, engine="local", out=folder / "half", progress=stop_after_round_2)
        for pattern in ("*/tensorboard", "whole/checkpoint", "whole/sites/*/state"):
            for path in folder.glob(pattern):
                shutil.rmtree(path)
        for path in [*folder.glob("*/report.html"), *folder.glob("*/sites/*/sent.jsonl")]:
            path.unlink()
    silonorm.job(Path(scratch, "bn_scaffold", "study.yaml"), Path(scratch, "job"))
    shutil.make_archive(sys.argv[1], "zip", scratch)
