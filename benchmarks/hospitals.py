"""Seven methods on ultrasound from three real sources, and on CBIS-DDSM, over five patient splits.

    python studies/cbis_sites.py data/cbis_ddsm data/cbis_sites
    python studies/real/patient_splits.py
    python benchmarks/hospitals.py [ultrasound cbis]

docs/results/real-sites.md has the method.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from experiment import Arm, Axis, Bench, Experiment, Family, Keys, Run, main, outside_auc, spread, table
from paired_auc import auc, site_pairs, with_interval
from plain_loop import plain_auc

from silonorm.study import load_study

SITES = {"ultrasound": ("cairo", "ciudad_real", "poland"), "cbis": ("dense", "fatty", "scattered")}
SITE_FOLDERS = {number: f"sites/site-{number}" for number in (1, 2, 3)}
LOCAL_STEPS = 10
PRIOR: Keys = {"local.balance": "prior"}
BN: Keys = {"model.norm": "batch"}
WITH_PRIOR = "lockstep, prior"
POOLED_ALIKE = "centralized, reference BN"


def sgd(keys: Keys, rate: str) -> list[Family]:
    return [Family(keys, [Axis(rate, 0.03)]), Family(keys | {"local.clip": 1}, [Axis(rate, 0.1)])]


AT_SERVER = sgd({"server.optimizer": "sgd", "server.momentum": 0.9}, "server.lr")
AT_SITES = sgd({"local.momentum": 0.9}, "local.lr")


def experiment(name: str) -> Experiment:
    path = Path(f"studies/real/{name}.yaml")
    study = load_study(path)

    def in_rounds(method: str, **settings: object) -> Keys:
        keys: Keys = {"method": method, "rounds": study.rounds // LOCAL_STEPS, "local.steps": LOCAL_STEPS}
        keys["local.warmup_rounds"] = study.local.warmup_rounds // LOCAL_STEPS
        return keys | {f"method.{key}": value for key, value in settings.items()}

    arms = {
        "centralized": Arm(in_rounds("centralized") | BN, AT_SERVER),
        "lockstep": Arm({}, AT_SERVER),
        "bn_scaffold": Arm(in_rounds("bn_scaffold"), AT_SITES),
        "silobn": Arm(in_rounds("silobn"), AT_SITES),
        "fedbps": Arm(in_rounds("fedbps", samples=16), AT_SITES),
        "fedavg": Arm(in_rounds("fedavg"), AT_SITES),
        "local_only": Arm(in_rounds("local_only", one_optimizer=True) | BN, AT_SERVER),
    }
    splits: list[Keys] = [
        {"seed": n, "simulate.data.path": site_file(name, f"split-{n}")} for n in range(1, 6)
    ]
    return Experiment(name, path, arms, splits, metric="within_site_auc", keys={"simulate.cross_site": False})


def site_file(name: str, stem: str) -> Path:
    return Path("data/splits", name, f"{stem}.yaml")


def all_runs(bench: Bench, repeats: Sequence[Keys], arms: Iterable[str] = ()) -> dict[str, list[Run]]:
    """The tuned arms, and one variant that takes the optimiser chosen for lockstep."""
    pooled = bench.experiment.arms["centralized"].keys | {"model.norm": "reference"}
    variant, changes = {"ultrasound": (WITH_PRIOR, PRIOR), "cbis": (POOLED_ALIKE, pooled)}[
        bench.experiment.name
    ]
    runs = bench.runs(repeats, arms)
    return runs | {variant: bench.runs([keys | changes for keys in repeats], ["lockstep"])["lockstep"]}


def report(bench: Bench) -> Iterator[str]:
    experiment, sites = bench.experiment, SITES[bench.experiment.name]
    runs = all_runs(bench, experiment.repeats)
    pairs = {
        arm: [
            site_pairs([run.folder / site / "scores.csv" for run in own], n)
            for n, site in SITE_FOLDERS.items()
        ]
        for arm, own in runs.items()
    }
    by_site = {arm: [auc([site]) for site in own] for arm, own in pairs.items()}

    def figures(arm: str) -> Iterator[str]:
        yield from (arm, spread(list(map(experiment.score, runs[arm])), 1, 3), f"{auc(pairs[arm])[0]:.3f}")
        yield with_interval(auc(pairs[arm]) - auc(pairs["centralized"]))
        yield from (f"{each[0]:.3f}" for each in by_site[arm])
        yield f"{fmean(run.summary['metrics']['auc']['value'] for run in runs[arm]):.3f}"

    header = ["Method", "Mean of splits", "Within-site AUC", "Less centralized", *sites, "Pooled AUC"]
    yield from table(header, (list(figures(arm)) for arm in runs))
    gains = (
        [arm, *(with_interval(ours - alone) for ours, alone in zip(own, by_site["local_only"], strict=True))]
        for arm, own in by_site.items()
        if arm != "local_only"
    )
    yield from table(["Less local_only", *sites], gains)
    for variant in pairs.keys() - experiment.arms.keys():
        yield f"\n{variant}, less lockstep: {with_interval(auc(pairs[variant]) - auc(pairs['lockstep']))}"
    yield from at_other_sites(bench, alone=runs["local_only"][0])
    plain = list(bench.pool.map(plain_auc, [run.folder for run in runs["centralized"]]))
    yield f"\nA plain PyTorch loop with centralized's settings, mean of splits: {spread(plain, 1, 3)}"


def at_other_sites(bench: Bench, alone: Run) -> Iterator[str]:
    """A site that trained alone has seen no other, so the first split's models serve."""
    name, sites = bench.experiment.name, SITES[bench.experiment.name]
    without: list[Keys] = [
        {"simulate.sites": 2, "simulate.data.path": site_file(name, f"without-{site}")} for site in sites
    ]
    runs = all_runs(bench, without, [arm for arm in bench.experiment.arms if arm != "local_only"])
    models = {arm: [[run.folder] for run in own] for arm, own in runs.items()}
    apart = [alone.folder / site for site in SITE_FOLDERS.values()]
    models["local_only"] = [[model for model in apart if model != out] for out in apart]
    scored = {
        arm: [
            [bench.pool.submit(outside_auc, model, site_file(name, f"only-{site}")) for model in theirs]
            for theirs, site in zip(own, sites, strict=True)
        ]
        for arm, own in models.items()
    }
    found = {arm: [fmean(each.result() for each in site) for site in own] for arm, own in scored.items()}
    rows = ([arm, *(f"{each:.3f}" for each in (*own, fmean(own)))] for arm, own in found.items())
    return table(["AUC at a site that took no part", *sites, "Mean"], rows)


if __name__ == "__main__":
    main(__doc__, list(map(experiment, SITES)), report)
