"""Score a finished model on one site's labelled data, on this machine."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from silonorm.core.errors import ConfigError, DataError
from silonorm.core.process import Say, throttled
from silonorm.data.site_data import load_site_data
from silonorm.data.site_file import Shares, SiteFile, read_site_file
from silonorm.federation.local import run_locally
from silonorm.federation.server.summary import write_summary
from silonorm.federation.site.evaluate import SCORES_FILE, seen_images, trained_on
from silonorm.reports.comparison import site_difference
from silonorm.reports.pages import write_report
from silonorm.results.model import read_model
from silonorm.results.schema import RunFolder
from silonorm.study import ResolvedStudy, load_study
from silonorm.study.preflight import check_study
from silonorm.workflows.run_checks import check_start


def evaluate(
    model: Path | str,
    site_file: Path | str,
    *,
    out: Path | str | None = None,
    split: Literal["all", "test"] | None = None,
    against: Path | str | None = None,
    overrides: Iterable[str] = (),
    progress: Say | None = None,
) -> dict[str, Any]:
    """As `silonorm evaluate`. Returns summary.json's content, and the results' `folder`."""
    if split not in (None, "all", "test"):
        raise ConfigError(f"split is {split!r}; choose all or test.")
    models, say = [Path(each) for each in (model, against) if each], progress or (lambda line: None)
    name, stored = _site_name(Path(site_file)), read_model(models[0])[1]
    settings = json.dumps(stored.evaluation.model_dump(mode="json") if stored.evaluation else {})
    keys = [f"name={name}", f"sites=[{name}]", f"task={stored.task}", f"evaluation={settings}", *overrides]
    studies = [load_study(None, keys, check=check_study, evaluate=each) for each in models]
    if studies[0].classes != studies[-1].classes:
        raise ConfigError("--against needs a model with the same classes, in the same order.")
    split = split or ("test" if against else "all")
    if split == "test" and studies[0].evaluation.split != studies[-1].evaluation.split:
        raise ConfigError(
            "These models were trained on different splits of the patients, so no test split suits both. "
            "Compare them at a site that trained neither, with --split all."
        )
    folder = Path(out or Path("results") / studies[0].name).resolve()
    for study in studies:
        check_start(study, folder, False, ())
    site = _for_scoring(read_site_file(Path(site_file)), studies, split)
    seen = _images_seen(site, studies[0], models, say)

    summary = run_locally(studies[0], folder, site_configs=site, progress=say)
    summary["evaluated"]["images_seen"] = seen
    if against:
        own = run_locally(studies[1], folder / "against", site_configs=site, progress=say)
        metrics = site_difference([(RunFolder(folder), RunFolder(folder / "against"))], name)
        summary["against"] = {
            "site": name,
            "label": summary["method"],
            "versus": own["method"],
            "metrics": metrics,
        }
    summary = write_summary(folder, summary)
    write_report(folder)
    return summary | {"folder": str(folder)}


def _site_name(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", path.stem).strip("-_")[:40]
    return "site" if name.lower() in ("", "server", "cross_site", "null") else name


def _for_scoring(site: SiteFile, studies: list[ResolvedStudy], split: str) -> SiteFile:
    """A site's policy is about what a server may ask of it. Here its own user asks."""
    models = tuple(study.model.name for study in studies)
    policy = site.policy.model_copy(update={"models": models, "privacy": None, "secure": None})
    site = site.model_copy(update={"policy": policy})
    if split == "test":
        return site
    columns = site.columns.model_copy(update={"split": None})
    return site.model_copy(update={"columns": columns, "shares": Shares(validation=0, test=1)})


def _images_seen(site: SiteFile, study: ResolvedStudy, models: list[Path], say: Say) -> int:
    """Also the check of the data, whose errors a site would cut down to counts."""
    if not study.has_label_sheets:
        return 0
    test = load_site_data(
        site, study.images, study.classes, throttled(say), study.evaluation, study.task
    ).test
    if not len(test):
        raise DataError(
            "No patient of this site is in the test split. Give --split all, or raise shares.test."
        )
    patterns = SCORES_FILE, f"sites/*/{SCORES_FILE}"
    records = (path for folder in models for pattern in patterns for path in folder.glob(pattern))
    return seen_images(test, set().union(*map(trained_on, records)))
