"""What an audit found. report.html holds patients' images, and audit.json only figures."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from silonorm.auditing.attack import Pairing
from silonorm.core.files import write_json
from silonorm.data.check.preview import as_image
from silonorm.privacy.accounting import format_epsilon
from silonorm.reports.charts import Page
from silonorm.reports.figures import Table
from silonorm.reports.pages import write_page
from silonorm.version import VERSION

# The gains over the control, in dB of PSNR or in SSIM, that earn each verdict. BN hides an image's
# brightness, so a reconstruction that anyone would recognise can have a poor PSNR and a good SSIM.
VERDICT_GAINS = {"rebuilt": (5.0, 0.3), "traces": (2.0, 0.15)}
# An attack that was cut shorter than this has not had a fair try.
FAIR_ITERATIONS = 100
AUDIT_FORMAT = 1
MAX_IMAGES_SHOWN = 8

NO_GUARANTEE = (
    "A failed reconstruction is no guarantee: a better attack, more time, or a server that chooses the "
    "weights may succeed."
)
STAYS_HERE = "The report holds patients' images. Keep it at the site, and do not send it to the coordinator."
_ANSWERS = {
    "rebuilt": "Images can be rebuilt from {seen}.",
    "traces": "Traces of the images show in {seen}.",
    "not rebuilt": "This attack did not rebuild images from {seen}.",
    "cut short": "The attack on {seen} was too short to tell.",
    "stalled": "The attack made no headway on {seen}, so it cannot tell.",
    "not audited": "The study's own settings were not audited at {site}.",
}


class Reconstruction(NamedTuple):
    originals: Tensor
    class_names: list[str]
    rebuilt: Pairing
    # The same attack on an update from other images, scored against these originals.
    control: Pairing
    # How many of the originals' labels the attack had right, in any order.
    labels_right: int
    # The fewest that any restart took.
    iterations: int
    # No images were found that explain the update, though it has no noise: the search failed.
    stalled: bool


@dataclass
class Finding:
    title: str
    overrides: list[str]
    method: str
    steps: int | None = None
    batch_size: int | None = None
    statistics_sent: bool = False
    # More than 1 for a secure sum.
    summed_sites: int = 1
    # As `accounting.describe` gives it, with ε for all of the study's rounds.
    privacy: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    trials: list[Reconstruction] = field(default_factory=list)
    not_audited_because: str | None = "The audit ended first."

    def figures(self) -> dict[str, Any]:
        """Numbers only, with nothing of any one image but the best score."""
        scores = [(of.rebuilt.psnr, of.rebuilt.ssim, of.control.psnr, of.control.ssim) for of in self.trials]
        psnr, ssim, control, control_ssim = map(torch.cat, zip(*scores, strict=True))
        return {
            "images": len(psnr),
            "psnr": float(psnr.mean()),
            "control_psnr": float(control.mean()),
            "gain": float(psnr.mean() - control.mean()),
            "best_gain": float(psnr.max() - control.max()),
            "ssim": float(ssim.mean()),
            "control_ssim": float(control_ssim.mean()),
            "labels_right": sum(trial.labels_right for trial in self.trials),
            "iterations": min(trial.iterations for trial in self.trials),
        }

    def verdict(self) -> str:
        if not self.trials:
            return "not audited"
        figures = self.figures()
        # One rebuilt image among many is still a patient's image.
        gain = max(figures["gain"], figures["best_gain"])
        for verdict, (psnr_gain, ssim_gain) in VERDICT_GAINS.items():
            if gain >= psnr_gain or figures["ssim"] - figures["control_ssim"] >= ssim_gain:
                return verdict
        if figures["iterations"] < FAIR_ITERATIONS:
            return "cut short"
        return "stalled" if all(trial.stalled for trial in self.trials) else "not rebuilt"

    def as_json(self) -> dict[str, Any]:
        described = {key: value for key, value in vars(self).items() if key != "trials"}
        return described | {"verdict": self.verdict(), "figures": self.figures() if self.trials else None}


def write_audit(folder: Path, facts: dict[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """The first finding is for the study's own settings. Returns audit.json's content."""
    site, sites = facts["site"], findings[0].summed_sites
    seen = f"what {site} would send" if sites == 1 else f"a secure sum of {sites} sites like {site}"
    answer = _ANSWERS[findings[0].verdict()].format(site=site, seen=seen)
    content = {"format": AUDIT_FORMAT, "silonorm": VERSION, **facts, "answer": answer}
    content |= {"caution": NO_GUARANTEE, "settings": [finding.as_json() for finding in findings]}
    write_json(folder / "audit.json", content)
    about = {key.capitalize(): facts[key] for key in ("model", "weights", "restarts")}
    about["Rounds attacked for each setting"] = facts["trials"]
    page = Page(f"Privacy audit of the study {facts['study']}", [answer, NO_GUARANTEE], facts=about)
    names = {"galleries": [*map(_gallery, findings)], "cells": _cells, "data_url": _data_url}
    limits = {**VERDICT_GAINS, "iterations": FAIR_ITERATIONS}
    write_page(folder, page, "audit.html", audit=content, stays_here=STAYS_HERE, limits=limits, **names)
    return content


def audit_text(found: dict[str, Any]) -> str:
    """What the command prints, from what the Python API returns."""
    rows = []
    for setting in found["settings"]:
        steps, _, *scores = _cells(setting) if setting["figures"] else [""] * 5
        rows.append([setting["title"], steps, *scores, setting["verdict"]])
    table = Table("", ["", "steps × batch", "privacy", "PSNR (control)", "SSIM (control)", "result"], rows)
    lines = [found["answer"], "", table.text(), ""]
    if found["labels_granted"]:
        lines.append("The attack was given the true labels, which a server lacks.")
    return "\n".join([*lines, NO_GUARANTEE, STAYS_HERE, f"Report: {Path(found['folder']) / 'report.html'}"])


def _cells(setting: dict[str, Any]) -> list[str]:
    """Of an audited setting: its steps and batch, BN statistics, privacy, PSNR and SSIM."""
    privacy, sites, figures = setting["privacy"], setting["summed_sites"], setting["figures"]
    parts = [f"sum of {sites}"] if sites > 1 else []
    if privacy and privacy["epsilon"] is None:
        parts.append("clipping only")
    elif privacy:
        spent = f"ε {format_epsilon(privacy['epsilon'])} per {privacy['unit']}"
        parts += [f"noise {privacy['noise_multiplier']:g}", spent]
    return [
        f"{setting['steps']} × {setting['batch_size']}",
        "sent" if setting["statistics_sent"] else "not sent",
        ", ".join(parts) or "none",
        f"{figures['psnr']:.1f} ({figures['control_psnr']:.1f})",
        f"{figures['ssim']:.2f} ({figures['control_ssim']:.2f})",
    ]


def _gallery(finding: Finding) -> list[tuple[Reconstruction, int]]:
    """The images that stand out most from their control, each by its place in its trial."""
    places = [(trial, place) for trial in finding.trials for place in range(len(trial.originals))]
    places.sort(key=lambda at: float(at[0].control.psnr[at[1]] - at[0].rebuilt.psnr[at[1]]))
    return places[:MAX_IMAGES_SHOWN]


def _data_url(image: Tensor) -> str:
    buffer = io.BytesIO()
    as_image(image.detach().clamp(0, 1).numpy()).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
