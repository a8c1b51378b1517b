"""FedBPS beside FedPer, FedAvg and training alone, at ten sites with skewed classes."""

from functools import partial

from benchmarks import runner
from benchmarks.runner import Arm, Axis, Bench, Rows, Search

METHODS = {
    "FedBPS": {"method": "fedbps"},
    "FedPer": {"method": "fedper"},
    # A site alone takes the steps that it would take in FedAvg.
    "Each site alone": {"method": "local_only", "method.one_optimizer": False},
    "FedAvg": {"method": "fedavg"},
}


def measure(bench: Bench, first_rate: float) -> Rows:
    study, search = bench.folder / f"{bench.part}.yaml", Search({}, [Axis("local.lr", first_rate)])
    arms = {name: Arm(keys, [search]) for name, keys in METHODS.items()}
    runs = bench.repeat(study, bench.tune(study, arms))
    rows = {}
    for name, own in runs.items():
        pairs = zip(runner.values(own), runner.values(runs["FedBPS"]), strict=True)
        rows[name] = {
            "own_site": runner.spread(runner.values(own)),
            "cross_site": runner.spread(runner.values(own, view="cross_site")),
            "behind_fedbps": runner.spread([theirs - ours for ours, theirs in pairs]),
        }
    return rows


PARTS = {"fashion_mnist": partial(measure, first_rate=0.1), "cifar10": partial(measure, first_rate=0.03)}

if __name__ == "__main__":
    runner.main(__file__, __doc__, PARTS, {"simulate.sites": 2, "simulate.data.limit": 60})
