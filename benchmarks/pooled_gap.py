"""Lockstep against pooled training with ordinary BN, at sites of disjoint classes. Prints Markdown tables.

    python benchmarks/pooled_gap.py [mnist fashion_mnist cifar10 resnet18]

Each run has one thread and is kept in results/pooled_gap, so the command resumes, and several can run side by
side on different settings. docs/results/lockstep.md has the method.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from grid import search

import silonorm
from silonorm.core.process import keep_freed_memory

Keys = dict[str, object]

OUT = Path("results/pooled_gap")
SEEDS = range(3)
RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
# Each with the middle of the three rates that are tried first.
OPTIMIZERS: dict[str, tuple[Keys, float]] = {
    "adamw": ({"server.optimizer": "adamw"}, 0.003),
    "sgd": ({"server.optimizer": "sgd", "server.momentum": 0.9, "server.weight_decay": 0.0005}, 0.03),
}
# What lockstep does untuned, so that a tuned run with these keys need not be repeated.
LOCKSTEP_DEFAULT = "adamw", 0.003


@dataclass(frozen=True)
class Setting:
    kind: str
    path: str
    augment: str = "none"
    model: str = "small_cnn"
    steps: int = 400
    # Of all sites together.
    batch: int = 160
    sites: tuple[int, ...] = (2, 5, 10)
    ranks: tuple[int, ...] = ()


SETTINGS = {
    "mnist": Setting("npz", "data/mnist/mnist.npz"),
    "fashion_mnist": Setting("idx", "data/fashion-mnist"),
    "cifar10": Setting("folder", "data/cifar10", "natural"),
    "resnet18": Setting("folder", "data/cifar10", "natural", "resnet18", 160, 80, (5,), (48, 53)),
}


def run(
    name: str, arm: str, choice: tuple[str, float] | None, seed: int, sites: int = 5, rank: int = 0
) -> dict[str, Any]:
    """`arm` is a method, or `reference` for pooled training with reference BN. No `choice` is untuned."""
    setting, local_steps = SETTINGS[name], 1 if arm == "lockstep" else 10
    if arm == "lockstep" and choice == LOCKSTEP_DEFAULT:
        choice = None
    label = "-".join(map(str, (arm, *(choice or ["untuned"]), f"sites{sites}", f"rank{rank}", f"seed{seed}")))
    folder = OUT / name / label
    if (folder / "summary.json").exists():
        summary = json.loads((folder / "summary.json").read_text())
        if summary["status"] == "finished" or summary.get("diverged"):
            return summary
    rounds = setting.steps // local_steps
    keys: Keys = {
        "method": "centralized" if arm == "reference" else arm,
        "model.name": setting.model,
        "model.norm": "reference" if arm in ("lockstep", "reference") else "batch",
        "rounds": rounds,
        "seed": seed,
        "local.steps": local_steps,
        "local.batch_size": setting.batch // sites,
        "local.warmup_rounds": rounds // 20,
        "local.augment": setting.augment,
        "local.clip": "null",
        "simulate.data.kind": setting.kind,
        "simulate.data.path": Path(setting.path).absolute(),
        "simulate.sites": sites,
        "simulate.partition.kind": "labels",
        "simulate.checkpoint_seconds": 300,
        "evaluation.every": rounds // 2,
        "evaluation.select_by": "accuracy",
        "evaluation.keep": "best",
        "evaluation.replicates": 0,
        "compute.threads": 1,
    }
    keys |= OPTIMIZERS[choice[0]][0] | {"server.lr": choice[1]} if choice else {}
    keys |= {"compression.rank": rank} if rank else {}
    overrides = [f"{key}={value}" for key, value in keys.items()]
    try:
        silonorm.run(overrides=overrides, engine="local", out=folder, resume=any(folder.glob("checkpoint/*")))
    except silonorm.RunError as error:
        if "diverged" not in str(error):
            raise
    summary = json.loads((folder / "summary.json").read_text())
    print(f"{name} {label}: validation {accuracy(summary):.1f}, {summary['seconds']:.0f} s", file=sys.stderr)
    return summary


def accuracy(summary: dict[str, Any], part: str = "validation") -> float:
    return 100 * summary[part]["accuracy"]["value"] if summary["status"] == "finished" else 0


def tune(name: str, arm: str) -> dict[tuple[str, float], float]:
    """The first seed's validation accuracies."""
    scores = {}
    for optimizer, (_, first) in OPTIMIZERS.items():
        tried = search(lambda rate, kind=optimizer: accuracy(run(name, arm, (kind, rate), 0)), RATES, first)
        scores |= {(optimizer, rate): score for rate, score in tried.items()}
    return scores


def table(name: str) -> Iterator[str]:
    setting, chosen = SETTINGS[name], {}
    for arm in ("centralized", "reference"):
        scores = tune(name, arm)
        chosen[arm] = max(scores, key=scores.__getitem__)
        yield f"{arm}: " + ", ".join(f"{kind} {rate:g}: {each:.1f}" for (kind, rate), each in scores.items())
    yield "\n| Run | Optimiser | Test accuracy | Less pooled | MB a site and step |\n|---|---|---|---|---|"
    pooled = [run(name, "centralized", chosen["centralized"], seed) for seed in SEEDS]
    yield row("`centralized`", chosen["centralized"], pooled, pooled, setting)
    for choice in (chosen["reference"], None):
        forms = [(sites, 0) for sites in setting.sites] + [(5, rank) for rank in setting.ranks if choice]
        for sites, rank in forms:
            ours = [run(name, "lockstep", choice, seed, sites, rank) for seed in SEEDS]
            title = f"`lockstep`, {sites} sites" + (f", rank {rank}" if rank else "")
            yield row(title, choice, ours, pooled, setting)


def row(title: str, choice: tuple[str, float] | None, ours: list, pooled: list, setting: Setting) -> str:
    values, theirs = ([accuracy(summary, "metrics") for summary in runs] for runs in (ours, pooled))
    sent = fmean(sum(each["bytes"][way] for way in ("up", "down")) / len(each["sites"]) for each in ours)
    cells = [
        title,
        f"{choice[0]} {choice[1]:g}" if choice else "untuned",
        f"{fmean(values):.1f} ± {stdev(values):.1f}",
        f"{fmean(values) - fmean(theirs):+.2f}",
        f"{sent / setting.steps / 1e6:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    keep_freed_memory()
    for wanted in sys.argv[1:] or SETTINGS:
        print(f"\n## {wanted}\n")
        for line in table(wanted):
            print(line, flush=True)
