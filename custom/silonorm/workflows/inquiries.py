"""Questions to the sites before any training: a paper's first table, and a rehearsal."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from silonorm.core.process import Say
from silonorm.data.case import AGE, DENSITY, MAX_SUBGROUPS, VENDOR, kind_of
from silonorm.federation.local import LocalTransport
from silonorm.federation.server.inquiries import INQUIRIES
from silonorm.results.folders import check_folder
from silonorm.study import ResolvedStudy, load_study
from silonorm.study.preflight import check_study, require_site_files

if TYPE_CHECKING:
    from silonorm.flare.job import Inquiry


def cohort(
    study: Path | str,
    *,
    overrides: Iterable[str] = (),
    site_configs: Path | str | None = None,
    kit: Path | str | None = None,
    out: Path | str | None = None,
    progress: Say | None = None,
) -> dict[str, Any]:
    """As `silonorm cohort`. Returns cohort.json's content, and its `folder`."""
    return _inquire("cohort", _describing(load_study(study, overrides)), site_configs, kit, out, progress)


def rehearse(
    study: Path | str,
    *,
    overrides: Iterable[str] = (),
    site_configs: Path | str | None = None,
    kit: Path | str | None = None,
    out: Path | str | None = None,
    progress: Say | None = None,
) -> dict[str, Any]:
    """As `silonorm rehearse`. Returns rehearsal.json's content, and its `folder`."""
    return _inquire(
        "rehearsal", load_study(study, overrides, check=check_study), site_configs, kit, out, progress
    )


def _inquire(
    inquiry: "Inquiry",
    study: ResolvedStudy,
    site_configs: Path | str | None,
    kit: Path | str | None,
    out: Path | str | None,
    progress: Say | None,
) -> dict[str, Any]:
    # Under a name of its own, it leaves the study's folders at the sites alone.
    study = study.model_copy(update={"name": f"{study.name[: 62 - len(inquiry)]}-{inquiry}"})
    folder, say = Path(out or Path("results") / study.name).resolve(), progress or (lambda line: None)
    check_folder(folder, inquiry)
    if kit:
        from silonorm.flare.supervisor import checked_kit, inquire

        return inquire(checked_kit(kit, study, site_configs), study, inquiry, folder, say) | {
            "folder": str(folder)
        }
    configs = Path(site_configs) if site_configs else None
    require_site_files(study, configs, "Or reach the real sites with --kit.")
    with closing(LocalTransport(study, folder, configs)) as transport, torch.random.fork_rng(devices=[]):
        return INQUIRIES[inquiry](study, folder, transport, say) | {"folder": str(folder)}


def _describing(study: ResolvedStudy) -> ResolvedStudy:
    """The usual characteristics and the study's own. No weights are needed, so none travel."""
    usual = (AGE, DENSITY, VENDOR) if study.has_label_sheets else ()
    names = [*usual, *(name for name in study.evaluation.subgroups if kind_of(name) not in usual)]
    return study.model_copy(
        update={
            "model": study.model.model_copy(update={"pretrained": None}),
            "evaluation": study.evaluation.model_copy(update={"subgroups": tuple(names[:MAX_SUBGROUPS])}),
        }
    )
