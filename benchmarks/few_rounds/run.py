"""The default optimisers in few round trips, at sites of disjoint classes. All rows see as many images."""

from dataclasses import replace
from pathlib import Path

from benchmarks import runner
from benchmarks.label_skew import run as label_skew
from benchmarks.pooled_gap import run as pooled_gap
from benchmarks.runner import Bench, Keys, Rows, Summary

TUNED = "Pooled training, tuned AdamW"
POOLED: Keys = {"method": "centralized"}
BY_ROUNDS: Keys = {"local.steps": 1, "local.batch_size": 320}


def fashion_mnist(bench: Bench) -> Rows:
    theirs = replace(bench, folder=label_skew.STUDY.parent, part="ten_steps")
    tuned = theirs.tune(label_skew.STUDY, {"Pooled training": label_skew.ARMS["Pooled training"]})
    arms = {
        "Pooled training, SOAP": POOLED | BY_ROUNDS,
        "Lockstep": {"method": "lockstep"} | BY_ROUNDS,
        "BN-SCAFFOLD": {},
        "FedAvg, SOAP": {"method": "fedavg", "server.optimizer": "soap"},
    }
    return _rows(bench.repeat(label_skew.STUDY, {TUNED: tuned["Pooled training"]}) | _untuned(bench, arms))


def resnet18(bench: Bench) -> Rows:
    tuned, _ = pooled_gap.tuned(replace(bench, folder=pooled_gap.RESNET18.parent), pooled_gap.RESNET18, {})
    arms = {"Pooled training, SOAP": POOLED | {"local.steps": 1}, "Lockstep": {"method": "lockstep"}}
    return _rows(bench.repeat(pooled_gap.RESNET18, {TUNED: tuned}) | _untuned(bench, arms))


def chest_xrays(bench: Bench) -> Rows:
    arms = {"Pooled training, Muon": POOLED, "Pooled training, SOAP": POOLED | BY_ROUNDS, "BN-SCAFFOLD": {}}
    return _rows(_untuned(bench, arms), "auc", scale=1, digits=3)


def _untuned(bench: Bench, arms: dict[str, Keys]) -> dict[str, list[Summary]]:
    return bench.repeat(Path(__file__).with_name(f"{bench.part}.yaml"), arms)


def _rows(runs: dict[str, list[Summary]], metric: str = "accuracy", **style: int) -> Rows:
    rows = {}
    for name, own in runs.items():
        is_pooled, setup = name.startswith("Pooled"), own[0]["setup"]
        rows[name] = {
            metric: runner.spread(runner.values(own, metric), **style),
            "steps": own[0]["rounds_completed"] * (setup["local"]["steps"] if is_pooled else 1),
            "megabytes": None if is_pooled else round(runner.megabytes(own[0]), 1),
        }
    return rows


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fashion_mnist, resnet18, chest_xrays)}
    runner.main(__file__, __doc__, parts, {"model.name": "small_cnn", "local.batch_size": 8})
