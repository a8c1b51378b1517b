"""Lockstep against pooled training with ordinary BN, at sites of disjoint classes."""

from functools import partial
from pathlib import Path

from benchmarks import runner
from benchmarks.runner import Arm, Axis, Bench, Keys, Rows, Search, Summary

SMALL_CNN, RESNET18 = (Path(__file__).with_name(f"{name}.yaml") for name in ("small_cnn", "resnet18"))
# Of all sites together, with the small network.
BATCH = 160
SGD: Keys = {"server.optimizer": "sgd", "server.momentum": 0.9, "server.weight_decay": 0.0005}
SEARCHES = [
    Search({"server.optimizer": "adamw"}, [Axis("server.lr", 0.003)]),
    Search(SGD, [Axis("server.lr", 0.03)]),
]


def small_cnn(bench: Bench, kind: str, path: str, augment: str = "none") -> Rows:
    data = {"simulate.data.kind": kind, "simulate.data.path": bench.data / path, "local.augment": augment}
    pooled, optimizer = tuned(bench, SMALL_CNN, data)
    arms = {"Pooled training": pooled}
    for sites in bench.sized((2, 5, 10), (2,)):
        sizes = {"simulate.sites": sites, "local.batch_size": BATCH // sites}
        arms[f"Lockstep, {sites} sites"] = data | sizes | optimizer
    return accuracies(bench.repeat(SMALL_CNN, arms))


def resnet18(bench: Bench) -> Rows:
    pooled, optimizer = tuned(bench, RESNET18, {})
    arms = {"Pooled training": pooled, "Lockstep": optimizer}
    arms |= {f"Lockstep, rank {rank}": optimizer | {"compression.rank": rank} for rank in (48, 53)}
    runs = bench.repeat(RESNET18, arms)
    rows = accuracies(runs)
    for name, (run, *_) in runs.items():
        sent = round(runner.megabytes(run) / run["rounds_completed"], 2)
        rows[name]["megabytes_a_step"] = None if name == "Pooled training" else sent
    return rows


def tuned(bench: Bench, study: Path, data: Keys) -> tuple[Keys, Keys]:
    """Pooled training's keys, and lockstep's optimiser.

    Lockstep equals pooled training with reference BN, so one search of that serves any number of sites.
    """
    pooled = data | runner.in_rounds(study, "centralized")
    pooled["evaluation.every"] = pooled["rounds"] // 2
    arms = {norm: Arm(pooled | {"model.norm": norm}, SEARCHES) for norm in ("batch", "reference")}
    chosen = bench.tune(study, arms)
    return chosen["batch"], {key: value for key, value in chosen["reference"].items() if "server." in key}


def accuracies(runs: dict[str, list[Summary]]) -> Rows:
    return {
        name: {
            "accuracy": runner.spread(runner.values(own)),
            "difference": runner.points_between(own, runs["Pooled training"]),
        }
        for name, own in runs.items()
    }


PARTS = {
    "mnist": partial(small_cnn, kind="npz", path="mnist/mnist.npz"),
    "fashion_mnist": partial(small_cnn, kind="idx", path="fashion-mnist"),
    "cifar10": partial(small_cnn, kind="folder", path="cifar10", augment="natural"),
    "resnet18": resnet18,
}

if __name__ == "__main__":
    runner.main(__file__, __doc__, PARTS, {"model.name": "small_cnn", "local.batch_size": 8})
