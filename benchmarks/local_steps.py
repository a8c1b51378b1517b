"""Ten local steps on Fashion-MNIST at five sites of disjoint classes, beside pooled training and lockstep.

    python benchmarks/local_steps.py

It also draws the README's picture. docs/results/label-skew.md has the method.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from bytes_chart import Dot, draw
from experiment import Arm, Axis, Bench, Experiment, Family, Keys, main, seeds, spread, table

STUDY = Path("studies/questions/labels.yaml")
PICTURE = Path("docs/images/accuracy-and-bytes.svg")
SERVER_RATES = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
FIRST_MOMENT = Axis("server.momentum", 0.7, (0, 0.3, 0.5, 0.7, 0.9, 0.95))

POOLED = (
    Family({"server.optimizer": "adamw"}, [Axis("server.lr", 0.01)]),
    Family({"server.optimizer": "sgd", "server.momentum": 0.9}, [Axis("server.lr", 0.1)]),
)


def two_rates(keys: Keys, local: float, server: float) -> Arm:
    """The sites' rate and the server's, from where the search starts."""
    has_variates = "scaffold" in str(keys["method"]) and "server.momentum" not in keys
    # The same step. Under the method's own key, c need not be sent down.
    key = "method.server_rate" if has_variates else "server.lr"
    return Arm(keys, [Family({}, [Axis("local.lr", local), Axis(key, server, SERVER_RATES)])])


def server_adamw(keys: Keys) -> Arm:
    """Both rates, and then β₁ where the sites hardly move."""
    rates = Family({}, [Axis("local.lr", 0.003), Axis("server.lr", 0.01)])
    still = Family({"local.lr": 0.0001}, [Axis("server.lr", 0.003), FIRST_MOMENT])
    return Arm(keys | {"server.optimizer": "adamw", "server.momentum": 0.7}, [rates, still])


def lockstep(steps: int, keys: Keys, *axes: Axis) -> Arm:
    """On as many images as the others."""
    sizes = {"rounds": steps, "local.steps": 1, "local.batch_size": 400 * 32 // steps}
    adamw = POOLED[0]._replace(axes=[*POOLED[0].axes, *axes])
    return Arm({"method": "lockstep", **sizes, "local.warmup_rounds": steps * 3 // 40, **keys}, [adamw])


def other_steps(method: str, steps: int, local: float) -> Arm:
    """On as many images as at ten steps. With one, a server's rate would only repeat the sites'."""
    keys: Keys = {"method": method, "rounds": 400 // steps, "local.steps": steps}
    keys["local.warmup_rounds"] = max(30 // steps, 1)
    return two_rates(keys, local, 1) if steps > 1 else Arm(keys, [Family({}, [Axis("local.lr", local)])])


OURS: Keys = {"method": "bn_scaffold"}
ARMS = {
    "centralized": Arm({"method": "centralized", "model.norm": "batch"}, POOLED),
    "lockstep": lockstep(400, {}),
    "lockstep, rank 8": lockstep(400, {"compression.rank": 8}),
    "lockstep, 40 steps": lockstep(40, {}, FIRST_MOMENT),
    "BN-SCAFFOLD": two_rates(OURS, 0.01, 4),
    "FedTAN": two_rates({"method": "fedtan"}, 0.03, 2),
    "Hybrid BN": two_rates({"method": "hybrid_bn"}, 0.03, 1),
    "FBN": two_rates({"method": "fbn"}, 0.01, 1),
    "FixBN": two_rates({"method": "fixbn"}, 0.03, 1),
    "FedAvg": two_rates({"method": "fedavg"}, 0.03, 1),
    "SCAFFOLD": two_rates({"method": "scaffold"}, 0.01, 2),
    "BN-SCAFFOLD, 1 step": other_steps("bn_scaffold", 1, 0.3),
    "FedAvg, 1 step": other_steps("fedavg", 1, 0.1),
    "BN-SCAFFOLD, 50 steps": other_steps("bn_scaffold", 50, 0.03),
    "FedAvg, 50 steps": other_steps("fedavg", 50, 0.03),
}
VARIANTS = {
    "server momentum 0.7": two_rates(OURS | {"server.momentum": 0.7}, 0.003, 4),
    "server AdamW": server_adamw(OURS),
    "FedAvg, server AdamW": server_adamw({"method": "fedavg"}),
    "pooled correction": two_rates(OURS | {"method.correction": "pooled"}, 0.01, 4),
    "additive correction": two_rates(
        OURS | {"method.correction": "additive", "method.variance_floor": 0.03}, 0.01, 4
    ),
    "reference BN": two_rates({"method": "scaffold", "model.norm": "reference"}, 0.01, 4),
    "GroupNorm": two_rates({"method": "scaffold", "model.norm": "group"}, 0.01, 4),
}
EXPERIMENT = Experiment("ten_steps", STUDY, ARMS | VARIANTS, seeds(3))


def report(bench: Bench) -> Iterator[str]:
    runs, rows, dots = bench.runs(), [], {}
    scores = {arm: list(map(bench.experiment.score, own)) for arm, own in runs.items()}
    pooled = 100 * fmean(scores["centralized"])
    for arm, own in runs.items():
        finished = [run.summary for run in own if run.summary]
        sent = fmean(sum((each["bytes"] or {}).values()) / len(each["sites"]) for each in finished)
        dots[arm] = dot = Dot(sent / 1e6, 100 * fmean(scores[arm]))
        cells = [spread(scores[arm]), f"{dot.accuracy - pooled:+.1f}", f"{dot.megabytes:.1f}"]
        rows.append([arm, *cells, str(finished[0]["exchanges"]), str(len(own) - len(finished))])
    draw({arm: dots[arm] for arm in ARMS if arm != "centralized"}, pooled, PICTURE)
    return table(
        ["Method", "Test accuracy", "Less centralized", "MB a site", "Round trips", "Diverged"], rows
    )


if __name__ == "__main__":
    main(__doc__, [EXPERIMENT], report)
