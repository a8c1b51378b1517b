"""A comparison of simulated sites, of site files on this machine, or at real sites."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.comparing.plan import Plan, plan_comparison
from silonorm.comparing.runner import Progress, Silent, run_comparison
from silonorm.study.preflight import require_site_files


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
    site_configs: Path | str | None = None,
    kit: Path | str | None = None,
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
    return carry_out(
        plan, Silent(), workers=workers, out=out, resume=resume, site_configs=site_configs, kit=kit
    )


def carry_out(
    plan: Plan,
    progress: Progress,
    *,
    workers: int | None,
    out: Path | str | None,
    resume: bool,
    site_configs: Path | str | None,
    kit: Path | str | None,
) -> dict[str, Any]:
    folder = Path(out or Path("results") / f"compare-{plan.name}").resolve()
    configs, remote = Path(site_configs).absolute() if site_configs else None, None
    if kit:
        from silonorm.flare.supervisor import checked_kit, run_at_sites

        remote = partial(run_at_sites, checked_kit(kit, plan.runs[0].study, site_configs), progress.note)
    else:
        for run in plan.runs[: len(plan.arms)]:
            require_site_files(run.study, configs, "Or reach the real sites with --kit.")
    comparison = run_comparison(
        plan, folder, resume=resume, workers=workers, progress=progress, site_configs=configs, remote=remote
    )
    return comparison | {"folder": str(folder)}
