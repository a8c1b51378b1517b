"""The work that every contender does. The pixels are random, since speed does not depend on them."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

SIDE, CLASSES, BATCH, RATE = 32, 10, 32, 0.01
ROUNDS, STEPS = 10, 5
IMAGES_PER_SITE = 5 * BATCH


def write_images(folder: Path, sites: int, side: int = SIDE) -> Path:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    for split, count in (("train", IMAGES_PER_SITE * sites), ("test", CLASSES * sites)):
        arrays[f"{split}_images"] = random.integers(256, size=(count, side, side, 3), dtype=np.uint8)
        arrays[f"{split}_labels"] = np.arange(count) % CLASSES
    path = folder / f"images-{sites}-{side}.npz"
    np.savez(path, **arrays)
    return path


def write_study(folder: Path, sites: int, side: int = SIDE, **keys: Any) -> Path:
    data = {"kind": "npz", "path": str(write_images(folder, sites, side)), "validation": 0}
    study: dict[str, Any] = {
        "model": "resnet18",
        "rounds": ROUNDS,
        "local": {
            "steps": STEPS,
            "batch_size": BATCH,
            "lr": RATE,
            "warmup_rounds": 0,
            "schedule": "constant",
        },
        "simulate": {"data": data, "sites": sites, "partition": {"kind": "iid"}},
        "compute": {"threads": 1},
    }
    path = folder / f"study-{len(list(folder.glob('study-*')))}.yaml"
    study |= keys
    # The other contenders clip nothing.
    path.write_text(yaml.safe_dump(study | {"local": study["local"] | {"clip": None}}))
    return path
