"""Turn the sites' counts into metrics, and write summary.json."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from silonorm.core.files import read_json, write_json, write_tensors
from silonorm.core.tensors import Tensors, as_group
from silonorm.data.case import reading_order
from silonorm.federation.server.checkpoint import RunRecord
from silonorm.federation.server.queries import Scores
from silonorm.privacy.accounting import describe
from silonorm.results.schema import SUMMED
from silonorm.study import ResolvedStudy
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.tasks.task import Task
from silonorm.training.settings import ServerSettings
from silonorm.version import VERSION

SUMMARY_FORMAT = 1
COUNTS_FORMAT = 1


def pooled_metrics(
    study: ResolvedStudy, record: RunRecord, tallies: Iterable[Tensors]
) -> dict[str, dict[str, Any]]:
    counts = list(tallies)
    return study.loaded_task.metrics(study.loaded_task.total(counts), record.classes) if counts else {}


def base_summary(study: ResolvedStudy, record: RunRecord, status: str) -> dict[str, Any]:
    return {
        "format": SUMMARY_FORMAT,
        "status": status,
        "silonorm": VERSION,
        "name": study.name,
        "task": study.task,
        "method": study.method.name,
        "settings": study.loaded_method.model_dump(mode="json", exclude={"name"}),
        "seed": study.seed,
        "setup": _setup(study, record),
        "rounds_completed": record.round,
        "error": None,
        "diverged": False,
        "classes": record.classes,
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
            name: {"weight": record.weights.get(name), "class_counts": site.class_counts, "metrics": {}}
            | site.model_dump(
                include={"sizes", "patients", "lacks_subgroups", "min_cell"}, exclude_defaults=True
            )
            | ({"external": True} if name in record.external else {})
            | ({"epsilon": record.epsilons.get(name)} if study.noise else {})
            for name, site in record.sites.items()
        },
        "bytes": record.training_bytes.model_dump(),
        "other_bytes": record.other_bytes.model_dump(),
        "exchanges": record.exchanges,
        "seconds": round(record.seconds, 3),
        "absences": [absence.model_dump(exclude_defaults=True) for absence in record.absences],
        "readmissions": [{"after_round": number, "site": site} for number, site in record.readmissions],
        "data_changes": [{"after_round": number, "site": site} for number, site in record.data_changes],
        "privacy": _guarantee(study, record),
        "secure": None,
        "details": {},
    }


def _setup(study: ResolvedStudy, record: RunRecord) -> dict[str, Any] | None:
    """The study as it ran, with nothing left to choose, for the report and the model's card."""
    if not (site := next(iter(record.sites.values()), None)):
        return None
    has_server = study.server != ServerSettings()
    return {
        "model": study.model.name,
        "norm": study.model.norm,
        "alpha": study.model.alpha,
        "freeze": study.model.freeze,
        "pretrained": record.pretrained and asdict(record.pretrained),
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


def _guarantee(study: ResolvedStudy, record: RunRecord) -> dict[str, Any] | None:
    spent, against_a_site = (
        max(each.values(), default=0.0) for each in (record.epsilons, record.fellow_epsilons)
    )
    if not (noise := study.noise) or not study.makes_a_model:
        return None
    return describe(noise, spent, against_a_site if study.shares_noise else None)


def add_test_results(
    summary: dict[str, Any],
    study: ResolvedStudy,
    record: RunRecord,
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
        record.classes,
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

    summary |= figures([*record.members, SUMMED]) | {"external": figures(record.external) or None}
    summary |= task.stored_thresholds() | {"recalibration": point.model_dump()["calibration"]}
    pooled = [own[site] for site in record.members if site in own]
    if pooled and point.thresholds and not personal:
        shared = task.at_thresholds(task.total(pooled), classes)
        if any(entry != summary["metrics"][name] for name, entry in shared.items()):
            summary["at_shared_threshold"] = shared
    for site, (scored, _) in scores.by_site.items():
        if site in own:
            summary["sites"][site] |= _site_results(task, own[site], classes, scored.point)
        elif site in (*scores.summed_sites, *record.external):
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
