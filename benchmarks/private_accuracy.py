"""DP-SGD from pretrained weights: noise that the sites share, beside pooled DP-SGD. Prints Markdown tables.

    python benchmarks/private_accuracy.py [cifar10 ultrasound]

Only ResNet-18's classifier is trained, so the frozen layers' outputs are worked out once and stored. Runs are
kept in results/private_accuracy, so the command resumes. docs/results/privacy.md has the method.
"""

import csv
import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
import torch
from grid import search
from opacus.accountants.utils import get_noise_multiplier
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import silonorm
from silonorm.data.case import CaseSettings
from silonorm.data.dataset import SiteData
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulate.settings import DataSettings
from silonorm.data.simulate.sources import load_data_set
from silonorm.data.site_data import load_site_data
from silonorm.data.site_file import read_site_file
from silonorm.nn.models.zoo import network_input
from silonorm.study import Study, resolve
from silonorm.study.networks import initial_network

OUT = Path("results/private_accuracy").absolute()
SEEDS, EPSILONS, DELTA = range(3), (3, 8), 1e-5
STEPS, SAMPLE_RATE = 60, 0.25
RATES, FIRST_RATE = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0), 0.03
HOSPITALS = ("cairo", "ciudad_real", "poland")
ULTRASOUND_CLASSES = ("normal", "benign", "malignant")
FEATURES, HEAD = "private_accuracy:features", "private_accuracy:Head"


class Arm(NamedTuple):
    data: str
    method: str
    epsilon: int | None = None
    unit: str = "image"
    # All the others: each site adds the whole noise.
    colluders: int = 0


ARMS = {
    "cifar10": [
        Arm("cifar10", method, eps) for eps in (None, *EPSILONS) for method in ("centralized", "lockstep")
    ]
    + [Arm("cifar10", "lockstep", eps, colluders=4) for eps in EPSILONS],
    "ultrasound": [Arm("ultrasound", "lockstep")]
    + [Arm("ultrasound", "lockstep", eps, unit) for unit in ("image", "patient") for eps in EPSILONS],
}


class Head(nn.Linear):
    def __init__(self, num_classes: int) -> None:
        super().__init__(512, num_classes)


def features(root: Path, split: str) -> list[tuple[torch.Tensor, int, str]]:
    stored = load_file(root)
    rows = TensorDataset(*(stored[f"{split}/{part}"] for part in ("features", "labels", "patients")))
    return [(row, int(label), f"{split} {int(patient)}") for row, label, patient in rows]


def store_features(data: SiteData, path: Path) -> None:
    model = {"name": "resnet18", "pretrained": "timm/resnet18.a1_in1k", "norm": "frozen"}
    study = resolve(Study.model_validate({"method": "lockstep", "model": model}))
    network = initial_network(study, len(data.classes), data.input_spec).network
    network.fc = nn.Identity()
    network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    stored = {}
    for name in ("train", "validation", "test"):
        split = getattr(data, name)
        batches = (
            split.batch(rows)[0] for rows in np.array_split(np.arange(len(split)), len(split) // 16 + 1)
        )
        stored[f"{name}/features"] = torch.cat(
            [network(network_input(each, study.model)) for each in batches]
        )
        stored[f"{name}/labels"], stored[f"{name}/patients"] = map(
            torch.tensor, (split.labels, split.patients)
        )
    save_file(stored, path)


def hospital_data(name: str) -> SiteData:
    source = Path("data/breast_ultrasound").absolute()
    with (
        (source / "labels.csv").open(newline="") as whole,
        (OUT / f"{name}.csv").open("w", newline="") as own,
    ):
        sheet = csv.DictWriter(own, ["image", "patient_id", "label"], extrasaction="ignore")
        sheet.writeheader()
        rows = (row for row in csv.DictReader(whole) if row["site"] == name)
        sheet.writerows(row for row in rows if row["label_conflict"] != "1")
    described = {"images": str(source / "images.zip"), "labels": f"{name}.csv", "skip_unusable": True}
    (path := OUT / f"{name}-images.yaml").write_text(json.dumps(described | {"shares": {"validation": 0.15}}))
    cases = CaseSettings(split="by_id")
    return load_site_data(read_site_file(path), ImageSettings(size=224), ULTRASOUND_CLASSES, cases=cases)


@cache
def data_keys(name: str) -> tuple[dict[str, object], int]:
    """The study's keys for the data, and a site's batch size."""
    OUT.mkdir(parents=True, exist_ok=True)
    sources = {site: OUT / f"{site}.safetensors" for site in ((name,) if name == "cifar10" else HOSPITALS)}
    for site, path in sources.items():
        if not path.exists() and name == "cifar10":
            settings = DataSettings(kind="folder", path=Path("data/cifar10"))
            store_features(load_data_set(settings, ImageSettings(size=128), None), path)
        elif not path.exists():
            store_features(hospital_data(site), path)
        described = {"images": str(path), "policy": {"datasets": [FEATURES], "models": [HEAD]}}
        (OUT / f"{site}.yaml").write_text(json.dumps(described))
    images = sum(len(load_file(path)["train/labels"]) for path in sources.values())
    if name == "cifar10":
        keys = {"simulate.data.kind": FEATURES, "simulate.data.path": sources[name], "simulate.sites": 5}
        return keys, int(SAMPLE_RATE * images / 5)
    keys = {"sites": list(HOSPITALS), "dataset": FEATURES, "classes": list(ULTRASOUND_CLASSES)}
    return keys, int(SAMPLE_RATE * images / len(HOSPITALS))


@cache
def noise_multiplier(epsilon: int) -> float:
    return get_noise_multiplier(
        target_epsilon=epsilon, target_delta=DELTA, sample_rate=SAMPLE_RATE, steps=STEPS, accountant="prv"
    )


def run(arm: Arm, rate: float, seed: int, purpose: str) -> dict[str, Any]:
    """The noise has no seed, so a run that chose a rate is not reported again."""
    folder = OUT / "runs" / "-".join(map(str, (*arm, rate, purpose, seed)))
    if (path := folder / "summary.json").exists() and (kept := json.loads(path.read_text()))[
        "status"
    ] == "finished":
        return kept
    keys, batch_size = data_keys(arm.data)
    keys = keys | {"method": arm.method, "model.name": HEAD, "seed": seed, "rounds": STEPS, "server.lr": rate}
    keys |= {"local.steps": 1, "local.batch_size": batch_size, "local.warmup_rounds": 3, "compute.threads": 1}
    keys |= {"evaluation.every": STEPS, "evaluation.replicates": 0, "privacy.secure": True}
    keys |= {"local.clip": "null"}
    if arm.epsilon:
        keys |= {"privacy.noise_multiplier": noise_multiplier(arm.epsilon), "privacy.unit": arm.unit}
        keys |= {"privacy.colluders": arm.colluders}
    overrides = [f"{key}={value}" for key, value in keys.items()]
    sites = {} if arm.data == "cifar10" else {"site_configs": OUT}
    summary = silonorm.run(overrides=overrides, engine="local", out=folder, **sites)
    print(
        f"{folder.name}: validation {figure(summary, 'validation'):.1f}, {summary['seconds']:.0f} s",
        file=sys.stderr,
    )
    return summary


def figure(summary: dict[str, Any], part: str, metric: str = "accuracy") -> float:
    return 100 * summary[part][metric]["value"]


def tune(arm: Arm) -> dict[float, float]:
    return search(lambda rate: figure(run(arm, rate, 0, "tuning"), "validation"), RATES, FIRST_RATE)


def table(name: str) -> Iterator[str]:
    yield "| Run | ε (against a site) | Test accuracy | Within-site AUC | Validation by rate |"
    yield "|---|---|---|---|---|"
    for arm in ARMS[name]:
        tried = tune(arm)
        runs = [run(arm, max(tried, key=tried.__getitem__), seed, "test") for seed in SEEDS]
        privacy = runs[0]["privacy"]
        cells = [
            f"`{arm.method}`" + ", unshared noise" * bool(arm.colluders),
            f"{privacy['epsilon']:.2f} ({privacy['epsilon_against_a_site']:.2f}) per {arm.unit}"
            if privacy
            else "none",
        ]
        for metric in ("accuracy", "within_site_auc"):
            values = [figure(summary, "metrics", metric) for summary in runs]
            cells.append(f"{fmean(values):.1f} ± {stdev(values):.1f}")
        cells.append(", ".join(f"{rate:g}: {each:.1f}" for rate, each in tried.items()))
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for wanted in sys.argv[1:] or ARMS:
        print(f"\n## {wanted}\n")
        for line in table(wanted):
            print(line, flush=True)
