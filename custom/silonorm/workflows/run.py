"""Check a study and run it on either engine, or at real sites."""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from silonorm.core.errors import ConfigError
from silonorm.flare.launcher import Launcher
from silonorm.flare.layout import MAX_RESUMES, STUDY_FILE

if TYPE_CHECKING:
    from silonorm.study import ResolvedStudy


def run(
    study: Path | str | None = None,
    *,
    overrides: Iterable[str] = (),
    engine: Literal["flare", "local"] = "flare",
    out: Path | str | None = None,
    resume: bool = False,
    readmit: Iterable[str] = (),
    site_configs: Path | str | None = None,
    evaluate: Path | str | None = None,
    kit: Path | str | None = None,
    max_resumes: int = MAX_RESUMES,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Run a study file, as `silonorm run` does. Returns summary.json's content, and the results' `folder`."""
    if engine not in ("flare", "local"):
        raise ConfigError(f"engine is {engine!r}; choose flare or local.")
    configs = None if site_configs is None else Path(site_configs)
    readmit = tuple(readmit)
    if kit and engine == "local":
        raise ConfigError("--kit reaches real sites through FLARE. Leave out --engine local.")
    if kit:
        from silonorm.workflows.real_run import run_with_kit

        say = progress or (lambda line: None)
        return run_with_kit(study, overrides, evaluate, kit, configs, out, resume, readmit, max_resumes, say)
    with closing(Launcher()) if engine == "flare" else nullcontext() as launcher:
        # These import torch, which the simulator's process is now doing too.
        from silonorm.federation.local import run_locally
        from silonorm.nn.models.zoo import TORCHVISION_MODELS
        from silonorm.study import load_study, resumed_from
        from silonorm.workflows.run_checks import check_on_this_machine, check_start, results_folder

        def check(candidate: "ResolvedStudy") -> None:
            if launcher and candidate.model.name in TORCHVISION_MODELS:
                launcher.preload("torchvision")
            check_on_this_machine(candidate, configs)

        def as_stored(asked: "ResolvedStudy") -> "ResolvedStudy":
            return resumed_from(results_folder(asked, out) / STUDY_FILE, asked) if resume else asked

        loaded = load_study(study, overrides, check=check, evaluate=evaluate, settle=as_stored)
        folder = results_folder(loaded, out)
        check_start(loaded, folder, resume, readmit)
        options: dict[str, Any] = {"resume": resume, "readmit": readmit, "site_configs": configs}
        if launcher:
            from silonorm.flare.simulator import run_in_simulator

            summary = run_in_simulator(loaded, folder, launcher=launcher, **options)
        else:
            summary = run_locally(loaded, folder, progress=progress, **options)
    return summary | {"folder": str(folder)}
