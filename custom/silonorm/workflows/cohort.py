"""A paper's first table, before any training."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from silonorm.artifacts.folders import check_folder
from silonorm.core.errors import ConfigError
from silonorm.core.progress import Say
from silonorm.data.cases import MAX_SUBGROUPS
from silonorm.data.characteristics import AGE, DENSITY, VENDOR, kind_of
from silonorm.federation.local_engine import LocalTransport
from silonorm.federation.server.survey import survey
from silonorm.study import Study, load_study
from silonorm.study.site_files import require_site_files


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
    if kit and site_configs:
        raise ConfigError("Give --kit for real sites, or --site-configs for site files here, not both.")
    asked, say = _asking(load_study(study, overrides)), progress or (lambda line: None)
    folder = Path(out or Path("results") / asked.name).resolve()
    check_folder(folder, "cohort")
    if kit:
        from silonorm.flare.deploy.remote import require_kit, survey_sites

        require_kit(Path(kit), asked)
        return survey_sites(Path(kit), asked, folder, say) | {"folder": str(folder)}
    configs = Path(site_configs) if site_configs else None
    require_site_files(asked, configs, "Or reach the real sites with --kit.")
    with closing(LocalTransport(asked, folder, configs)) as transport:
        return survey(asked, folder, transport, say) | {"folder": str(folder)}


def _asking(study: Study) -> Study:
    """The usual characteristics and the study's own. No weights are needed, so none travel."""
    usual = (AGE, DENSITY, VENDOR) if study.has_label_sheets else ()
    names = [*usual, *(name for name in study.evaluation.subgroups if kind_of(name) not in usual)]
    return study.model_copy(
        update={
            "name": f"{study.name[:56]}-cohort",
            "model": study.model.model_copy(update={"pretrained": None}),
            "evaluation": study.evaluation.model_copy(update={"subgroups": tuple(names[:MAX_SUBGROUPS])}),
        }
    )
