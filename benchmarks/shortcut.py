"""`local.balance` where a mark gives the site away, and the site its share of the positive class.

    python benchmarks/shortcut.py

It makes its sites from Fashion-MNIST's shirts and T-shirts. docs/results/real-sites.md has the method.
"""

import io
import runpy
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from experiment import Arm, Axis, Bench, Experiment, Family, Keys, main, outside_auc, seeds, spread, table
from PIL import Image

from silonorm.data.simulate.sources import read_idx

OUT = Path("data/splits/shortcut")
CLASSES = {"t-shirt": 0, "shirt": 6}
IMAGES = 2000
# The share of shirts, and of marked images. At each site the mark is drawn without regard to the class.
SITES = {"screening": (0.1, 0.1), "referral": (0.9, 0.9), "outside": (0.5, 0.5)}
SPLITS = ["train", "train", "validation", "test", "test"]

LASTING = [Family({"server.optimizer": "adamw"}, [Axis("server.lr", 0.003)])]
EACH_ROUND = [Family({"local.optimizer": "adam"}, [Axis("local.lr", 0.003)])]
IN_ROUNDS: Keys = {"rounds": 20, "local.steps": 10, "local.warmup_rounds": 1}
ARMS = {"centralized": Arm(IN_ROUNDS | {"method": "centralized", "model.norm": "batch"}, LASTING)} | {
    f"{method}, {balance}": Arm(keys | {"method": method, "local.balance": balance}, families)
    for method, keys, families in (("lockstep", {}, LASTING), ("fedavg", IN_ROUNDS, EACH_ROUND))
    for balance in ("none", "weights", "prior")
}
EXPERIMENT = Experiment(
    "shortcut", Path("studies/real/shortcut.yaml"), ARMS, seeds(3), metric="within_site_auc"
)


def plant() -> None:
    write_site = runpy.run_path("studies/real/patient_splits.py")["write_site"]
    pixels, labels = read_idx(Path("data/fashion-mnist")).splits["train"]
    unused = {name: iter(np.flatnonzero(labels == label)) for name, label in CLASSES.items()}
    random, rows = np.random.default_rng(0), []
    OUT.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(OUT / "images.zip", "w") as archive:
        for site, (shirts, marked) in SITES.items():
            for place in range(IMAGES):
                label = "shirt" if random.random() < shirts else "t-shirt"
                image = pixels[number := next(unused[label])].copy()
                if random.random() < marked:
                    image[:3, :3] = 255
                Image.fromarray(image).save(file := io.BytesIO(), "PNG")
                archive.writestr(f"{number}.png", file.getvalue())
                split = "test" if site == "outside" else SPLITS[place % len(SPLITS)]
                rows.append(
                    {
                        "image": f"{number}.png",
                        "patient_id": number,
                        "label": label,
                        "site": site,
                        "split": split,
                    }
                )
    write_site(OUT / "inside", rows[:-IMAGES], OUT / "images.zip")
    write_site(OUT / "outside", rows[-IMAGES:], OUT / "images.zip")


def report(bench: Bench) -> Iterator[str]:
    rows = []
    for arm, runs in bench.runs().items():
        inside = [
            [run.summary["metrics"][name]["value"] for run in runs] for name in ("within_site_auc", "auc")
        ]
        outside = list(
            bench.pool.map(outside_auc, [run.folder for run in runs], [OUT / "outside.yaml"] * len(runs))
        )
        rows.append([arm, *(spread(values, 1, 3) for values in (*inside, outside))])
    return table(["Method", "Within sites", "Pooled", "At the third site"], rows)


if __name__ == "__main__":
    if not (OUT / "outside.yaml").exists():
        plant()
    main(__doc__, [EXPERIMENT], report)
