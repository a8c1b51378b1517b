"""Measure accuracy against leakage for FedAvg, SiloBN and BN-SCAFFOLD, with and without protection.

    python studies/privacy/trade_off.py results/trade_off

Accuracy comes from training trade_off.yaml. Leakage is the worst case under the same protection: the audit of
one step on one image. Finished runs and audits are kept, so the script can be stopped and started again.
"""

import argparse
import json
from pathlib import Path

from opacus.accountants import PRVAccountant, RDPAccountant

from silonorm.auditing.run import audit
from silonorm.privacy.accounting import format_epsilon
from silonorm.study import load_study
from silonorm.workflows.run import run

STUDY = Path(__file__).with_suffix(".yaml")
# Beyond this, the PRV accountant needs gigabytes.
PRV_MAX_EPSILON = 50
NOISES = {"none": []} | {
    f"noise-{z}": [f"privacy.noise_multiplier={z}", "privacy.unit=site"] for z in (0.002, 0.02)
}
ROWS = {
    f"{method}/{name}": [f"method={method}", *overrides]
    for method in ("fedavg", "silobn", "bn_scaffold")
    for name, overrides in NOISES.items()
}
GROUP_NORM = ["method=fedavg", "model.norm=group"]
ROWS["group_norm/none"] = GROUP_NORM
ROWS["group_norm/dp-sgd"] = [*GROUP_NORM, "privacy.unit=image", "privacy.noise_multiplier=1"]


def finished_run(folder: Path, overrides: list[str]) -> dict:
    path = folder / "summary.json"
    if path.exists() and (summary := json.loads(path.read_text()))["status"] == "finished":
        return summary
    return run(STUDY, overrides=overrides, engine="local", out=folder)


def finished_audit(folder: Path, overrides: list[str]) -> dict:
    if (folder / "audit.json").exists():
        return json.loads((folder / "audit.json").read_text())
    one_image = [*overrides, "local.steps=1", "local.batch_size=1"]
    return audit(STUDY, overrides=one_image, out=folder, compare=[], iterations=250, trials=3, minutes=600)


def direct_epsilon(overrides: list[str], summary: dict) -> float:
    """The largest ε of any site, from Opacus alone."""
    study, accountant = load_study(STUDY, overrides), RDPAccountant()
    assert study.privacy and study.local.steps
    fewest = min(sum(site["class_counts"]["train"]) for site in summary["sites"].values())
    per_image = study.privacy.unit == "image"
    for _ in range(study.rounds * (study.local.steps if per_image else 1)):
        rate = study.local.batch_size / fewest if per_image else 1
        accountant.step(noise_multiplier=study.privacy.noise_multiplier, sample_rate=rate)
    if (bound := accountant.get_epsilon(study.privacy.delta)) > PRV_MAX_EPSILON:
        return bound
    tighter = PRVAccountant()
    tighter.history = accountant.history
    return min(bound, tighter.get_epsilon(study.privacy.delta))


def table_row(name: str, folder: Path) -> str:
    summary = finished_run(folder / name / "run", ROWS[name])
    figures = finished_audit(folder / name / "audit", ROWS[name])["settings"][0]["figures"]
    epsilons = (
        [summary["privacy"]["epsilon"], direct_epsilon(ROWS[name], summary)] if summary["privacy"] else []
    )
    cells = [
        name,
        " = ".join(map(format_epsilon, epsilons)),
        *(f"{100 * summary[scores]['accuracy']['value']:.1f}" for scores in ("metrics", "cross_site")),
        f"{figures['psnr']:.1f} ({figures['control_psnr']:.1f})",
        f"{figures['ssim']:.2f} ({figures['control_ssim']:.2f})",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    arguments = parser.parse_args()
    print("| | ε = Opacus's | accuracy | cross-site | PSNR (control) | SSIM (control) |\n" + "|---" * 6 + "|")
    for row in arguments.only:
        print(table_row(row, arguments.out), flush=True)
