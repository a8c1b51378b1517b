"""The commands that take several steps, each as one Python call."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from silonorm.data.case import Level
from silonorm.data.check.inspection import inspect_site
from silonorm.data.site_file import read_site_file
from silonorm.flare.job import write_job
from silonorm.flare.layout import CONFIG, STUDY_FILE
from silonorm.inference.predict import Prediction, load_for_prediction
from silonorm.inference.predict import predict as predict_with
from silonorm.reports.pages import write_report
from silonorm.study import ResolvedStudy, load_study, resumed_from
from silonorm.study.preflight import check_study
from silonorm.workflows.run_checks import results_folder


def job(
    study: Path | str,
    out: Path | str,
    *,
    overrides: Iterable[str] = (),
    resume: bool = False,
    readmit: Sequence[str] = (),
    evaluate: Path | str | None = None,
) -> None:
    """As `silonorm job`."""

    def as_stored(asked: ResolvedStudy) -> ResolvedStudy:
        """The run's study is in the job that this one replaces, or among its fetched results."""
        places = (Path(out) / CONFIG / STUDY_FILE, results_folder(asked, None) / STUDY_FILE)
        found = (resumed_from(place, asked, strict=False) for place in places if resume)
        return next((each for each in found if each is not asked), asked)

    loaded = load_study(study, overrides, check=check_study, evaluate=evaluate, settle=as_stored)
    write_job(loaded, Path(out), resume=resume, readmit=readmit)


def check(site_file: Path | str, *, study: Path | str | None = None) -> dict[str, Any]:
    """What `silonorm check --json --all` prints."""
    loaded = load_study(study)
    path, task = Path(site_file), loaded.task if study else None
    cases = loaded.evaluation.at_site(path.stem in loaded.test_sites)
    found = inspect_site(
        read_site_file(path), loaded.images, loaded.classes, cases=cases, task=task, record=False
    )
    return found.as_json(None)


def predict(
    model: Path | str,
    images: Iterable[Path | str],
    *,
    adapt: Path | str | None = None,
    device: str = "auto",
    level: Level = "image",
    explain: Path | str | None = None,
    out: Path | str | None = None,
) -> Iterator[Prediction]:
    """As `silonorm predict`: one result for each file, in order, or for each breast or exam."""
    loaded = load_for_prediction(Path(model), adapt=Path(adapt) if adapt else None, device=device)
    paths = [Path(images)] if isinstance(images, str | Path) else map(Path, images)
    return predict_with(loaded, paths, level, *(Path(each) if each else None for each in (explain, out)))


def report(folder: Path | str) -> Path:
    """As `silonorm report`. Returns the page's path."""
    return write_report(Path(folder))
