"""The commands that take several steps, each as one Python call."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from silonorm.comparing.plan import plan_comparison
from silonorm.comparing.runner import run_comparison
from silonorm.data.checks.inspection import inspect_site
from silonorm.data.site_file import read_site_file
from silonorm.flare.deploy.job import write_job
from silonorm.reports.report import write_report
from silonorm.study import load_study
from silonorm.study.preflight import check_study
from silonorm.workflows import predict as prediction


def compare(
    study: Path | str,
    methods: Sequence[str] = (),
    *,
    seeds: int = 3,
    overrides: Sequence[str] = (),
    sweeps: Sequence[str] = (),
    tunes: Sequence[str] = (),
    tune_seeds: int | None = None,
    baseline: str | None = None,
    workers: int | None = None,
    out: Path | str | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """As `silonorm compare`. Returns comparison.json's content, and its `folder`."""
    plan = plan_comparison(
        Path(study),
        methods,
        seeds=seeds,
        overrides=overrides,
        sweeps=sweeps,
        tunes=tunes,
        tune_seeds=tune_seeds,
        baseline=baseline,
    )
    folder = Path(out or Path("results") / f"compare-{plan.name}").resolve()
    return {**run_comparison(plan, folder, resume=resume, workers=workers), "folder": str(folder)}


def job(
    study: Path | str,
    out: Path | str,
    *,
    overrides: Iterable[str] = (),
    resume: bool = False,
    readmit: Sequence[str] = (),
) -> None:
    """As `silonorm job`."""
    write_job(load_study(study, overrides, check=check_study), Path(out), resume=resume, readmit=readmit)


def check(site_file: Path | str, *, study: Path | str | None = None) -> dict[str, Any]:
    """What `silonorm check --json --all` prints."""
    loaded = load_study(study)
    return inspect_site(read_site_file(Path(site_file)), loaded.images, loaded.classes, None).as_json(None)


def predict(
    model: Path | str, images: Iterable[Path | str], *, adapt: Path | str | None = None, device: str = "auto"
) -> Iterator[prediction.Prediction]:
    """As `silonorm predict`: one result for each file, in order."""
    loaded = prediction.load_for_prediction(Path(model), adapt=Path(adapt) if adapt else None, device=device)
    return prediction.predict(loaded, [Path(images)] if isinstance(images, str) else map(Path, images))


def report(folder: Path | str) -> Path:
    """As `silonorm report`. Returns the page's path."""
    return write_report(Path(folder))
