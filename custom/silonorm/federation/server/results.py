"""Turn the sites' counts into metrics, and write summary.json."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from silonorm.core.files import read_json, write_json, write_tensors
from silonorm.core.tensors import Tensors, as_group
from silonorm.federation.server.checkpoint import Ledger, Tallies
from silonorm.federation.server.requests import Scores
from silonorm.privacy.accounting import describe
from silonorm.study import Study
from silonorm.version import VERSION

SUMMARY_FORMAT = 1
COUNTS_FORMAT = 1


def classes_of(ledger: Ledger) -> tuple[str, ...]:
    return next((tuple(site.classes) for site in ledger.roster.values()), ())


def pooled_metrics(study: Study, ledger: Ledger, tallies: Iterable[Tensors]) -> dict[str, dict[str, Any]]:
    counts = list(tallies)
    return study.task.metrics(study.task.total(counts), classes_of(ledger)) if counts else {}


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


def base_summary(study: Study, ledger: Ledger, status: str) -> dict[str, Any]:
    return {
        "format": SUMMARY_FORMAT,
        "status": status,
        "silonorm": VERSION,
        "name": study.name,
        "method": study.method.name,
        "settings": study.loaded_method.model_dump(mode="json", exclude={"name"}),
        "seed": study.seed,
        "rounds_completed": ledger.round,
        "error": None,
        "diverged": False,
        "classes": classes_of(ledger),
        "selected_round": None,
        "metrics": {},
        "validation": {},
        "cross_site": None,
        "sites": {
            name: {"weight": ledger.weights.get(name), "class_counts": site.class_counts, "metrics": {}}
            | ({"epsilon": ledger.epsilons.get(name)} if study.noise else {})
            for name, site in ledger.roster.items()
        },
        "bytes": ledger.training_bytes.model_dump(),
        "other_bytes": ledger.other_bytes.model_dump(),
        "exchanges": ledger.exchanges,
        "seconds": round(ledger.seconds, 3),
        "absences": [absence.model_dump() for absence in ledger.absences],
        "readmissions": [{"after_round": number, "site": site} for number, site in ledger.readmissions],
        "data_changes": [{"after_round": number, "site": site} for number, site in ledger.data_changes],
        "privacy": _guarantee(study, ledger),
        "secure": {"min_sites": study.smallest_cohort, "widenings": ledger.widenings}
        if study.secure
        else None,
        "details": {},
    }


def _guarantee(study: Study, ledger: Ledger) -> dict[str, Any] | None:
    spent, against_a_site = (
        max(each.values(), default=0.0) for each in (ledger.epsilons, ledger.fellow_epsilons)
    )
    if not (noise := study.noise):
        return None
    return describe(noise, spent, against_a_site if study.shares_noise else None)


def add_test_results(
    summary: dict[str, Any], study: Study, ledger: Ledger, folder: Path, scores: Scores, *, personal: bool
) -> None:
    """Where all sites have one model, its cross-site counts are the sum of the sites' own."""
    own, cross_site = scores.counts("own"), scores.counts("cross_site")
    summary["metrics"] = pooled_metrics(study, ledger, own.values())
    for site in own.keys() & ledger.roster.keys():
        summary["sites"][site]["metrics"] = pooled_metrics(study, ledger, [own[site]])
    for site in scores.summed_sites:
        summary["sites"][site]["counts_hidden"] = True
    for site, counts in cross_site.items():
        summary["sites"][site]["cross_site"] = pooled_metrics(study, ledger, [counts])
    stored = dict(own)
    if study.simulate and (cross_site or not personal):
        stored["cross_site"] = study.task.total((cross_site or own).values())
        summary["cross_site"] = pooled_metrics(study, ledger, [stored["cross_site"]])
    tensors = {
        name: each for owner, counts in stored.items() for name, each in as_group(counts, owner).items()
    }
    write_tensors(folder / "test_counts.safetensors", tensors, {"format": COUNTS_FORMAT})


def write_summary(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary as a reader of the file gets it."""
    write_json(folder / "summary.json", summary)
    return read_summary(folder)


def read_summary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "summary.json", SUMMARY_FORMAT)
