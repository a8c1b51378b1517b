"""FedMix, FedAdp and FedGKT in their authors' setting of 100 clients, with a small network and no tuning."""

from functools import partial
from pathlib import Path

from benchmarks import runner
from benchmarks.runner import Arm, Bench, Keys, Rows

STUDY = Path(__file__).with_name("study.yaml")
TWO_CLASSES: Keys = {"simulate.partition.kind": "labels", "simulate.partition.classes_per_site": 2}
METHODS = {
    "FedAvg, BN": {"method": "fedavg"},
    "FedAvg, GroupNorm": {"method": "fedavg", "model.norm": "group"},
    "FedMix": {"method": "fedmix"},
    # These budgets give the sites batches of 2, 4, 8, 16, 32 and 64 in turn.
    "FedAdp": {"method": "fedadp", "method.memory_mb": [1, 1.5, 2.2, 3.5, 7, 12]},
}


def measure(bench: Bench, methods: dict[str, Keys], partition: Keys) -> Rows:
    arms = bench.tune(STUDY, {name: Arm(keys | partition) for name, keys in methods.items()})
    runs = bench.repeat(STUDY, arms)
    return {name: {"accuracy": runner.spread(runner.values(own))} for name, own in runs.items()}


PARTS = {
    # A FedGKT site has its own model, whose score among two classes would not compare with the others'.
    "iid": partial(measure, methods=METHODS | {"FedGKT": {"method": "fedgkt"}}, partition={}),
    "two_classes": partial(measure, methods=METHODS, partition=TWO_CLASSES),
    "unequal": partial(
        measure, methods=METHODS, partition=TWO_CLASSES | {"simulate.partition.sizes": "unequal"}
    ),
}

if __name__ == "__main__":
    runner.main(__file__, __doc__, PARTS, {"simulate.sites": 5, "federation.participation": 0.4})
