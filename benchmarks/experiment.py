"""Tune each arm of an experiment on validation data, and then run its choice, a core to a run.

The validation scores are kept in benchmarks/tuned, under version control: delete a file to tune again.
Runs are kept in results/, so every command resumes.
"""

import argparse
import hashlib
import json
import multiprocessing
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from grid import Point, climb

import silonorm
from silonorm.core.files import write_json
from silonorm.core.process import available_cores
from silonorm.study import load_study

Keys = dict[str, object]
Summary = dict[str, Any]

TUNED = Path(__file__).with_name("tuned")
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_EVERY_RUN: Keys = {"evaluation.replicates": 0, "compute.threads": 1, "simulate.checkpoint_seconds": 600}


class Axis(NamedTuple):
    key: str
    first: float
    values: Sequence[float] = RATES


class Family(NamedTuple):
    """Settings that differ only along the axes, such as one optimiser at any rate."""

    keys: Keys
    axes: Sequence[Axis] = ()


class Arm(NamedTuple):
    keys: Keys
    families: Sequence[Family] = (Family({}),)


class Run(NamedTuple):
    folder: Path
    # None if it diverged.
    summary: Summary | None


@dataclass
class Experiment:
    name: str
    study: Path
    arms: Mapping[str, Arm]
    # What sets the repeats apart, such as their seeds.
    repeats: Sequence[Keys]
    # Tuning takes the mean over so many of the first.
    tuned_on: int = 1
    metric: str = "accuracy"
    keys: Keys = field(default_factory=dict)

    def score(self, run: Run, part: str = "metrics") -> float:
        return run.summary[part][self.metric]["value"] if run.summary else 0


class Bench:
    def __init__(self, experiment: Experiment, pool: ProcessPoolExecutor) -> None:
        self.experiment, self.pool, self._lock = experiment, pool, threading.Lock()
        self._file = TUNED / f"{experiment.name}.json"
        self._scores = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._started: dict[str, Future[Run]] = {}
        with ThreadPoolExecutor(len(experiment.arms)) as threads:
            self.chosen = dict(zip(experiment.arms, threads.map(self._tune, experiment.arms), strict=True))

    def runs(self, repeats: Sequence[Keys] = (), arms: Iterable[str] = ()) -> dict[str, list[Run]]:
        repeats, arms = repeats or self.experiment.repeats, list(arms) or self.experiment.arms
        started = [{arm: self._start(arm, self.chosen[arm] | repeat) for arm in arms} for repeat in repeats]
        return {arm: [each[arm].result() for each in started] for arm in arms}

    def choices(self) -> Iterator[str]:
        for arm, keys in self.chosen.items():
            if keys:
                yield f"- {arm}: {_text(keys)} (best of {len(self._scores[arm])})"

    def _tune(self, arm: str) -> Keys:
        families, tried = self.experiment.arms[arm].families, []
        if not any(family.axes for family in families):
            return families[0].keys
        with ThreadPoolExecutor(len(families)) as threads:
            for found in threads.map(partial(self._climb, arm), families):
                tried += found
        return max(tried, key=lambda each: each[1])[0]

    def _climb(self, arm: str, family: Family) -> list[tuple[Keys, float]]:
        def keys(point: Point) -> Keys:
            return family.keys | {axis.key: value for axis, value in zip(family.axes, point, strict=True)}

        def scores(points: list[Point]) -> list[float]:
            with ThreadPoolExecutor(len(points)) as threads:
                return list(threads.map(partial(self._validation, arm), map(keys, points)))

        axes, first = [axis.values for axis in family.axes], tuple(axis.first for axis in family.axes)
        return [(keys(point), score) for point, score in climb(scores, axes, first).items()]

    def _validation(self, arm: str, keys: Keys) -> float:
        experiment = self.experiment
        if _text(keys) not in self._scores.get(arm, {}):
            runs = [self._start(arm, keys | repeat) for repeat in experiment.repeats[: experiment.tuned_on]]
            score = fmean(experiment.score(run.result(), "validation") for run in runs)
            with self._lock:
                self._scores.setdefault(arm, {})[_text(keys)] = round(score, 4)
                ordered = {name: dict(sorted(each.items())) for name, each in sorted(self._scores.items())}
                write_json(self._file, ordered)
        return self._scores[arm][_text(keys)]

    def _start(self, arm: str, keys: Keys) -> Future[Run]:
        experiment = self.experiment
        everything = _EVERY_RUN | experiment.keys | experiment.arms[arm].keys | keys
        overrides = [f"{key}={value}" for key, value in everything.items()]
        # A path is no part of a study's fingerprint.
        name = f"{load_study(experiment.study, overrides).fingerprint()} {keys.get('simulate.data.path')}"
        folder = Path("results", experiment.name, hashlib.sha256(name.encode()).hexdigest()[:16])
        with self._lock:
            if name not in self._started:
                self._started[name] = self.pool.submit(_run, experiment.study, overrides, folder)
            return self._started[name]


def _run(study: Path, overrides: list[str], folder: Path) -> Run:
    file = folder / "summary.json"
    summary = json.loads(file.read_text()) if file.exists() else {}
    if summary.get("status") != "finished" and not summary.get("diverged"):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            silonorm.run(study, overrides=overrides, engine="local", out=folder)
        except silonorm.RunError as error:
            if "diverged" not in str(error):
                raise
        summary = json.loads(file.read_text())
        for state in (folder / "checkpoint", *folder.glob("sites/*/state")):
            shutil.rmtree(state)
        print(f"{summary.get('seconds', 0):.0f} s:", *overrides[len(_EVERY_RUN) :], file=sys.stderr)
    return Run(folder, summary if summary["status"] == "finished" else None)


def outside_auc(model: Path, site_file: Path) -> float:
    """Of a run's or a site's model, on all images of a site that took no part."""
    if not (file := model / site_file.stem / "summary.json").exists():
        silonorm.evaluate(model, site_file, out=file.parent, overrides=["evaluation.replicates=0"])
    return json.loads(file.read_text())["metrics"]["auc"]["value"]


def _text(keys: Keys) -> str:
    return " ".join(f"{key}={value}" for key, value in keys.items())


def seeds(count: int) -> list[Keys]:
    return [{"seed": seed} for seed in range(count)]


def spread(values: Sequence[float], scale: float = 100, digits: int = 1) -> str:
    return f"{scale * fmean(values):.{digits}f} ± {scale * stdev(values):.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield ""
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(row)} |"


def main(
    about: str | None, experiments: Sequence[Experiment], report: Callable[[Bench], Iterable[str]]
) -> None:
    known = {experiment.name: experiment for experiment in experiments}
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--tune-only", action="store_true")
    parser.add_argument("--workers", type=int, default=available_cores())
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no experiment {min(unknown)}")
    wanted = [known[name] for name in options.names or known]
    with (
        ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor(len(wanted)) as threads,
    ):
        for bench in threads.map(partial(Bench, pool=pool), wanted):
            print(f"\n## {bench.experiment.name}\n")
            for line in chain(bench.choices(), () if options.tune_only else report(bench)):
                print(line, flush=True)
