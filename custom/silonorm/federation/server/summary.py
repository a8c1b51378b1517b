"""Turn the sites' counts into metrics, and write summary.json."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from silonorm.core.files import read_json, write_json, write_tensors
from silonorm.core.tensors import Tensors, as_group
from silonorm.data.case import reading_order
from silonorm.federation.server.checkpoint import Ledger, Tallies
from silonorm.federation.server.sites import Scores
from silonorm.privacy.accounting import describe
from silonorm.results.schema import SUMMED
from silonorm.study import Study
from silonorm.tasks.metrics import FEW_PATIENTS
from silonorm.tasks.operating_point import OperatingPoint, TrainingSet
from silonorm.tasks.task import Task
from silonorm.training.settings import ServerSettings
from silonorm.version import VERSION

SUMMARY_FORMAT = 1
COUNTS_FORMAT = 1


def classes_of(ledger: Ledger) -> tuple[str, ...]:
    return next((tuple(site.classes) for site in ledger.roster.values()), ())


def pooled_metrics(study: Study, ledger: Ledger, tallies: Iterable[Tensors]) -> dict[str, dict[str, Any]]:
    counts = list(tallies)
    return study.loaded_task.metrics(study.loaded_task.total(counts), classes_of(ledger)) if counts else {}


def metric_values(study: Study, ledger: Ledger, tallies: Iterable[Tensors]) -> dict[str, float | None]:
    return {name: metric["value"] for name, metric in pooled_metrics(study, ledger, tallies).items()}


def at_least_as_good(study: Study, ledger: Ledger, later: Tallies, earlier: Tallies) -> bool:
    """Compared on the sites that validated both rounds. A tie or an undefined metric favours the later."""
    common = [site for site in later if site in earlier]
    new, old = (
        study.evaluation.selection_value(metric_values(study, ledger, (tallies[site] for site in common)))
        for tallies in (later, earlier)
    )
    return new is None or old is None or new >= old


def can_choose(study: Study, ledger: Ledger, validation: Tallies) -> bool:
    """Among few validation patients, one lucky image can make an early round the best."""
    task, keep = study.loaded_task, study.evaluation.keep
    if keep == "auto" and validation:
        return task.support(task.total(validation.values()), classes_of(ledger)) >= FEW_PATIENTS
    return keep == "best"


def training_sets(study: Study, ledger: Ledger) -> list[TrainingSet]:
    sets = []
    for trainer, weight in ledger.weights.items():
        sites = [ledger.roster[name] for name in study.trainers[trainer]]
        counts = np.sum([site.class_counts["train"] for site in sites], axis=0).tolist()
        sets.append(TrainingSet(weight, counts, sum(site.size("train") for site in sites)))
    return sets


def base_summary(study: Study, ledger: Ledger, status: str) -> dict[str, Any]:
    return {
        "format": SUMMARY_FORMAT,
        "status": status,
        "silonorm": VERSION,
        "name": study.name,
        "task": study.task,
        "method": study.method.name,
        "settings": study.loaded_method.model_dump(mode="json", exclude={"name"}),
        "seed": study.seed,
        "setup": _setup(study, ledger),
        "rounds_completed": ledger.round,
        "error": None,
        "diverged": False,
        "classes": classes_of(ledger),
        "level": study.evaluation.level,
        "selected_round": None,
        "kept": None,
        "threshold": None,
        "thresholds": {},
        "recalibration": None,
        "at_shared_threshold": None,
        "metrics": {},
        "validation": {},
        "calibration": None,
        "subgroups": {},
        "external": None,
        "cross_site": None,
        "sites": {
            name: {"weight": ledger.weights.get(name), "class_counts": site.class_counts, "metrics": {}}
            | site.model_dump(
                include={"sizes", "patients", "lacks_subgroups", "min_cell"}, exclude_defaults=True
            )
            | ({"external": True} if name in ledger.external else {})
            | ({"epsilon": ledger.epsilons.get(name)} if study.noise else {})
            for name, site in ledger.roster.items()
        },
        "bytes": ledger.training_bytes.model_dump(),
        "other_bytes": ledger.other_bytes.model_dump(),
        "exchanges": ledger.exchanges,
        "seconds": round(ledger.seconds, 3),
        "absences": [absence.model_dump(exclude_defaults=True) for absence in ledger.absences],
        "readmissions": [{"after_round": number, "site": site} for number, site in ledger.readmissions],
        "data_changes": [{"after_round": number, "site": site} for number, site in ledger.data_changes],
        "privacy": _guarantee(study, ledger),
        "secure": {"min_sites": study.smallest_cohort, "widenings": ledger.widenings}
        if study.secure
        else None,
        "details": {},
    }


def _setup(study: Study, ledger: Ledger) -> dict[str, Any] | None:
    """The study as it ran, with nothing left to choose, for the report and the model's card."""
    if not (site := next(iter(ledger.roster.values()), None)):
        return None
    has_server = study.server != ServerSettings()
    return {
        "model": study.model.name,
        "norm": study.model.norm,
        "alpha": study.model.alpha,
        "freeze": study.model.freeze,
        "pretrained": ledger.pretrained and asdict(ledger.pretrained),
        "images": site.images.kind,
        "spacing": site.images.spacing,
        "image_shape": site.image_shape,
        "simulated": study.simulate is not None,
        "label_sheets": study.has_label_sheets,
        "participation": study.federation.participation,
        "local": study.local.model_dump(
            mode="json", exclude={"optimizer", "lr", "momentum", "beta1", "weight_decay", "clip"}
        ),
        "optimizer": study.local.recipe._asdict(),
        "server_optimizer": study.server.recipe._asdict() if has_server else None,
        "compression": study.compression and study.compression.rank,
        "evaluation": study.evaluation.model_dump(mode="json"),
    }


def _guarantee(study: Study, ledger: Ledger) -> dict[str, Any] | None:
    spent, against_a_site = (
        max(each.values(), default=0.0) for each in (ledger.epsilons, ledger.fellow_epsilons)
    )
    if not (noise := study.noise) or not study.rounds:
        return None
    return describe(noise, spent, against_a_site if study.shares_noise else None)


def add_test_results(
    summary: dict[str, Any],
    study: Study,
    ledger: Ledger,
    folder: Path,
    scores: Scores,
    point: OperatingPoint,
    *,
    personal: bool,
) -> None:
    """Where all sites have one model, its cross-site counts are the sum of the sites' own."""
    own, cross_site, task, classes = (
        scores.counts("own"),
        scores.counts("cross_site"),
        study.loaded_task.at(point),
        classes_of(ledger),
    )

    def metrics(tallies: Iterable[Tensors]) -> dict[str, dict[str, Any]]:
        return task.test_metrics(task.total(tallies), classes)

    def figures(sites: list[str]) -> dict[str, Any]:
        if not (tallies := [own[site] for site in sites if site in own]):
            return {}
        by_subgroup = sorted(scores.subgroups(sites).items(), key=lambda item: reading_order(item[0][1]))
        subgroups = {
            name: {value: metrics(counts) for (of, value), counts in by_subgroup if of == name}
            for name in study.evaluation.subgroups
        }
        total = task.total(tallies)
        return {
            "metrics": metrics([total]),
            "calibration": task.calibration(total, classes),
            "subgroups": subgroups,
        }

    summary |= figures([*ledger.members, SUMMED]) | {"external": figures(ledger.external) or None}
    summary |= task.stored_thresholds() | {"recalibration": point.model_dump()["calibration"]}
    pooled = [own[site] for site in ledger.members if site in own]
    if pooled and point.thresholds and not personal:
        shared = task.at_thresholds(task.total(pooled), classes)
        if any(entry != summary["metrics"][name] for name, entry in shared.items()):
            summary["at_shared_threshold"] = shared
    for site, (scored, _) in scores.by_site.items():
        if site in own:
            summary["sites"][site] |= _site_results(task, own[site], classes, scored.point)
        elif site in (*scores.summed_sites, *ledger.external):
            summary["sites"][site]["counts_hidden"] = True
    for site, counts in cross_site.items():
        summary["sites"][site]["cross_site"] = metrics([counts])

    stored = dict(own)
    if study.simulate and (cross_site or not personal):
        stored["cross_site"] = task.total((cross_site or own).values())
        summary["cross_site"] = metrics([stored["cross_site"]]) if cross_site else summary["metrics"]
    tensors = {
        name: each for owner, counts in stored.items() for name, each in as_group(counts, owner).items()
    }
    write_tensors(folder / "test_counts.safetensors", tensors, {"format": COUNTS_FORMAT})


def _site_results(
    task: Task, counts: Tensors, classes: tuple[str, ...], own: OperatingPoint | None
) -> dict[str, Any]:
    found: dict[str, Any] = {"metrics": task.at(own or task.point).test_metrics(counts, classes)}
    if ratio := (task.calibration(counts, classes) or {}).get("observed_over_expected"):
        found["observed_over_expected"] = ratio
    if own:
        found |= task.at(own).stored_thresholds()
        if own.calibration == task.point.calibration:
            found["at_shared_threshold"] = task.at_thresholds(counts, classes)
        else:
            found["recalibration"] = own.model_dump()["calibration"]
    return found


def write_summary(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary as a reader of the file gets it."""
    write_json(folder / "summary.json", summary)
    return read_summary(folder)


def read_summary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "summary.json", SUMMARY_FORMAT)
