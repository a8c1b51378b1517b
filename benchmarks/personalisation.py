"""FedBPS beside FedPer, FedAvg and training alone, on the two data sets where a short run misses its paper.

    python benchmarks/personalisation.py [personal_fashion_mnist personal_cifar10]

docs/results/personalisation.md has the method.
"""

from collections.abc import Iterator
from pathlib import Path

from experiment import Arm, Axis, Bench, Experiment, Family, Keys, main, seeds, spread, table

METHODS = ("fedbps", "fedper", "fedavg", "local_only")
# A site alone takes the steps that it would take in FedAvg.
OWN: dict[str, Keys] = {"local_only": {"method.one_optimizer": False}}
FIRST_RATE = {"fashion_mnist": 0.1, "cifar10": 0.03}
# 43 passes over a site's images, and 33.
TRAINING: dict[str, Keys] = {
    "fashion_mnist": {
        "rounds": 120,
        "local.steps": 30,
        "local.batch_size": 64,
        "local.augment": "shift",
        "local.weight_decay": 0.0005,
    },
    "cifar10": {"rounds": 40, "local.steps": 20, "local.batch_size": 48, "local.augment": "natural"},
}
EXPERIMENTS = [
    Experiment(
        f"personal_{name}",
        Path(f"studies/fedbps/{name}.yaml"),
        {
            method: Arm(
                {"method": method} | OWN.get(method, {}), [Family({}, [Axis("local.lr", FIRST_RATE[name])])]
            )
            for method in METHODS
        },
        seeds(3),
        keys={"evaluation.every": 20} | keys,
    )
    for name, keys in TRAINING.items()
]


def report(bench: Bench) -> Iterator[str]:
    runs, score = bench.runs(), bench.experiment.score
    rows = []
    for arm, own in runs.items():
        behind = [score(run) - score(other) for run, other in zip(own, runs["fedbps"], strict=True)]
        parts = (spread([score(run, part) for run in own]) for part in ("metrics", "cross_site"))
        rows.append([arm, *parts, spread(behind)])
    yield from table(["Method", "Own site", "Cross-site", "Own site, less fedbps"], rows)
    yield f"\nPersonal shares with the first seed: {runs['fedbps'][0].summary['details']['personal_share']}"


if __name__ == "__main__":
    main(__doc__, EXPERIMENTS, report)
