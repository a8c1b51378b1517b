"""`local.balance` where a mark gives the site away, and the site its share of the positive class."""

from pathlib import Path

import numpy as np
from benchmarks import made_up, runner
from benchmarks.runner import Arm, Axis, Bench, Rows, Search

from silonorm.data.sources import read_idx

STUDY = Path(__file__).with_name("study.yaml")
# Fashion-MNIST's labels.
CLASSES = {"t-shirt": 0, "shirt": 6}
# The share of shirts, which is also that of marked images. Within a site the mark says nothing of the class.
SITES = {"screening": 0.1, "referral": 0.9, "outside": 0.5}
SPLITS = ("train", "train", "validation", "test", "test")
AT_SERVER = [Search({"server.optimizer": "adamw"}, [Axis("server.lr", 0.003)])]
AT_SITES = [Search({"local.optimizer": "adam"}, [Axis("local.lr", 0.003)])]


def corner(bench: Bench) -> Rows:
    inside, outside = plant(bench, images=bench.sized(2000, 50))
    data = {"simulate.data.path": inside}
    pooled = runner.in_rounds(STUDY, "centralized") | {"model.norm": "batch"}
    arms = {"Pooled training": Arm(pooled | data, AT_SERVER)}
    for name, keys, searches in (
        ("Lockstep", {"method": "lockstep"}, AT_SERVER),
        ("FedAvg", runner.in_rounds(STUDY, "fedavg"), AT_SITES),
    ):
        for balance in ("none", "weights", "prior"):
            arms[f"{name}, {balance}"] = Arm(keys | data | {"local.balance": balance}, searches)
    rows = {}
    for name, runs in bench.repeat(STUDY, bench.tune(STUDY, arms, "within_site_auc")).items():
        found = {
            "within_site_auc": runner.values(runs, "within_site_auc"),
            "pooled_auc": runner.values(runs, "auc"),
            "outside_auc": [runner.outside_auc(run["folder"], outside) for run in runs],
        }
        rows[name] = {figure: runner.spread(each, scale=1, digits=3) for figure, each in found.items()}
    return rows


def plant(bench: Bench, images: int) -> tuple[Path, Path]:
    """The site files of the two sites that train and of the third, with so many images each."""
    pixels, labels = read_idx(bench.data / "fashion-mnist")["train"]
    unused = {name: iter(np.flatnonzero(labels == label)) for name, label in CLASSES.items()}
    random, files, rows = np.random.default_rng(0), {}, []
    for site, share in SITES.items():
        for place in range(images):
            label = "shirt" if random.random() < share else "t-shirt"
            number = next(unused[label])
            image = pixels[number].copy()
            if random.random() < share:
                image[:3, :3] = 255
            files[name := f"{number}.png"] = made_up.png(image)
            split = "test" if site == "outside" else SPLITS[place % len(SPLITS)]
            rows.append({"image": name, "patient_id": number, "label": label, "site": site, "split": split})
    made_up.write_zip(archive := bench.out / "images.zip", files)
    keys = {"columns": {"split": "split"}, "skip_unusable": True}
    inside = runner.write_site(bench.out / "inside.yaml", archive, rows[:-images], **keys)
    return inside, runner.write_site(bench.out / "outside.yaml", archive, rows[-images:], **keys)


if __name__ == "__main__":
    runner.main(__file__, __doc__, {"corner": corner})
