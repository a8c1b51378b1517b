"""DP-SGD from pretrained weights with noise that the sites share, and an attack on a secure sum.

Only ResNet-18's classifier is trained, so the frozen layers' outputs are worked out once and stored.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from benchmarks import runner
from benchmarks.runner import Arm, Axis, Bench, Keys, Rows, Search
from opacus.accountants.utils import get_noise_multiplier
from safetensors.torch import load_file, save_file
from torch import nn

import silonorm
from silonorm.data.case import CaseSettings, DataSpec
from silonorm.data.check.inspection import load_site_data
from silonorm.data.dataset import SiteData
from silonorm.data.images.settings import ImageSettings
from silonorm.data.site_file import read_site_file
from silonorm.data.sources import DataSettings, load_data_set
from silonorm.study import load_study
from silonorm.study.networks import initial_network

STUDY, SECURE_SUM = (Path(__file__).with_name(f"{name}.yaml") for name in ("dp_sgd", "secure_sum"))
EPSILONS, DELTA, SAMPLE_RATE = (8, 3), 1e-5, 0.25
CIFAR_SITES = 5
HOSPITALS = ["cairo", "ciudad_real", "poland"]
ULTRASOUND_CLASSES = ["normal", "benign", "malignant"]
FEATURES, HEAD = "benchmarks.privacy.run:features", "benchmarks.privacy.run:Head"


class Head(nn.Linear):
    def __init__(self, num_classes: int) -> None:
        super().__init__(512, num_classes)


def features(root: Path, split: str) -> list[tuple[torch.Tensor, int, str]]:
    stored = load_file(root)
    rows = zip(*(stored[f"{split}/{part}"] for part in ("features", "labels", "patients")), strict=True)
    return [(row, int(label), f"{split} {int(patient)}") for row, label, patient in rows]


def cifar10(bench: Bench) -> Rows:
    if not (path := bench.out / "cifar10.safetensors").exists():
        source = DataSettings(kind="folder", path=bench.data / "cifar10")
        spec = DataSpec(ImageSettings(size=bench.sized(128, 8)), task="classification")
        store_features(bench, load_data_set(source, spec), path)
    data = {"simulate.data.kind": FEATURES, "simulate.data.path": path, "simulate.sites": CIFAR_SITES}
    data["local.batch_size"] = int(SAMPLE_RATE * training_images(path) / CIFAR_SITES)
    levels = {f"ε = {epsilon}": noise(bench, epsilon, "image") for epsilon in EPSILONS} | {"no noise": {}}
    arms = {
        f"{name}, {level}": data | {"method": method} | keys
        for name, method in (("Lockstep", "lockstep"), ("Pooled training", "centralized"))
        for level, keys in levels.items()
    }
    for epsilon in EPSILONS:
        # If all the other sites may collude, each must add the whole noise.
        unshared = {"method": "lockstep"} | noise(bench, epsilon, "image", colluders=CIFAR_SITES - 1)
        arms[f"Lockstep, ε = {epsilon}, unshared noise"] = data | unshared
    return measure(bench, arms)


def ultrasound(bench: Bench) -> Rows:
    paths = {site: bench.out / f"{site}.safetensors" for site in HOSPITALS}
    for site, path in paths.items():
        if not path.exists():
            store_features(bench, hospital_data(bench, site), path)
        policy = {"datasets": [FEATURES], "models": [HEAD]}
        runner.write(bench.out / f"{site}.yaml", {"images": str(path), "policy": policy})
    data = {"method": "lockstep", "sites": HOSPITALS, "dataset": FEATURES, "classes": ULTRASOUND_CLASSES}
    data["local.batch_size"] = int(SAMPLE_RATE * sum(map(training_images, paths.values())) / len(HOSPITALS))
    arms = {
        f"ε = {epsilon} for each {unit}": data | noise(bench, epsilon, unit)
        for unit in ("image", "patient")
        for epsilon in EPSILONS
    }
    return measure(bench, arms | {"No noise": data})


def measure(bench: Bench, arms: dict[str, Keys]) -> Rows:
    """The noise has no seed, so the runs that chose the rate are not among those reported."""
    rates = Axis("server.lr", 0.03, bench.sized(runner.RATES, (0.01, 0.03)))
    tunable = {name: Arm(keys, [Search({}, [rates])]) for name, keys in arms.items()}
    chosen = bench.tune(STUDY, tunable, quick_arms=1)
    return {
        name: {
            "accuracy": runner.spread(runner.values(runs)),
            "within_site_auc": runner.spread(runner.values(runs, "within_site_auc")),
            "epsilon_against_a_site": runs[0]["privacy"]
            and round(runs[0]["privacy"]["epsilon_against_a_site"], 2),
            "learning_rate": float(chosen[name]["server.lr"]),
        }
        for name, runs in bench.repeat(STUDY, chosen).items()
    }


def noise(bench: Bench, epsilon: int, unit: str, colluders: int = 0) -> Keys:
    return {
        "privacy.noise_multiplier": multiplier(epsilon, bench.sized("prv", "rdp")),
        "privacy.unit": unit,
        "privacy.colluders": colluders,
    }


@cache
def multiplier(epsilon: int, accountant: str) -> float:
    steps = load_study(STUDY).rounds
    return get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=SAMPLE_RATE,
        steps=steps,
        accountant=accountant,
    )


def hospital_data(bench: Bench, site: str) -> SiteData:
    source = bench.data / "breast_ultrasound"
    rows = [
        {column: row[column] for column in ("image", "patient_id", "label")}
        for row in runner.read_sheet(source / "labels.csv")
        if row["site"] == site and row["label_conflict"] != "1"
    ]
    keys = {"skip_unusable": True, "shares": {"validation": 0.15}}
    site_file = runner.write_site(bench.out / f"{site}-images.yaml", source / "images.zip", rows, **keys)
    images, cases = ImageSettings(size=bench.sized(224, 16)), CaseSettings(split="by_id")
    spec = DataSpec(images, tuple(ULTRASOUND_CLASSES), cases, "classification")
    return load_site_data(read_site_file(site_file), spec)


def store_features(bench: Bench, data: SiteData, path: Path) -> None:
    weights = bench.sized("timm/resnet18.a1_in1k", "null")
    study = load_study(
        None, ["method=lockstep", f"model={{name: resnet18, norm: frozen, pretrained: {weights}}}"]
    )
    network, setup, *_ = initial_network(study, len(data.classes), data.input_spec)
    network.fc = nn.Identity()
    network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    stored = {}
    for name in ("train", "validation", "test"):
        split = getattr(data, name)
        batches = np.array_split(np.arange(len(split)), len(split) // 16 + 1)
        outputs = [network(setup.architecture.inputs(network, split.batch(rows)[0])) for rows in batches]
        stored[f"{name}/features"] = torch.cat(outputs)
        stored[f"{name}/labels"] = torch.tensor(split.labels)
        stored[f"{name}/patients"] = torch.tensor(split.patients)
    save_file(stored, path)


def training_images(path: Path) -> int:
    return len(load_file(path)["train/labels"])


def secure_sum(bench: Bench) -> Rows:
    audit = silonorm.audit(
        SECURE_SUM,
        out=bench.out / "audit",
        overrides=[f"simulate.data.path={bench.data / 'cifar10'}", "compute.threads=1"],
        compare=[["privacy.secure=false"]],
        iterations=bench.sized(250, 2),
        trials=bench.sized(3, 1),
        minutes=600,
    )
    rows = {}
    for name, setting in zip(("The sum of three sites", "One site"), audit["settings"], strict=True):
        digits = {"psnr": 1, "control_psnr": 1, "ssim": 2, "control_ssim": 2}
        rows[name] = {key: round(setting["figures"][key], places) for key, places in digits.items()}
        rows[name]["verdict"] = setting["verdict"]
    return rows


if __name__ == "__main__":
    runner.main(__file__, __doc__, {"cifar10": cifar10, "ultrasound": ultrasound, "secure_sum": secure_sum})
