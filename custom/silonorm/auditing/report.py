"""An audit's report.html, which holds patients' images, and audit.json, which holds only figures."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader
from PIL import Image
from torch import Tensor

from silonorm.auditing.findings import FAIR_ITERATIONS, VERDICT_GAINS, Finding, Trial
from silonorm.core.files import write_json, write_text
from silonorm.privacy.accounting import format_epsilon
from silonorm.version import VERSION

AUDIT_FORMAT = 1
AUDIT_FILE = "audit.json"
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


def write_audit(folder: Path, facts: dict[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """The first finding is for the study's own settings. Returns audit.json's content."""
    site, sites = facts["site"], findings[0].summed_sites
    seen = f"what {site} would send" if sites == 1 else f"a secure sum of {sites} sites like {site}"
    content = {
        "format": AUDIT_FORMAT,
        "silonorm": VERSION,
        **facts,
        "answer": _ANSWERS[findings[0].verdict()].format(site=site, seen=seen),
        "caution": NO_GUARANTEE,
        "settings": [finding.as_json() for finding in findings],
    }
    write_json(folder / AUDIT_FILE, content)
    # The style sheet is that of a run's report.
    loader = ChoiceLoader([PackageLoader("silonorm.auditing"), PackageLoader("silonorm.reports")])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(protection=protection_in_words, data_url=_data_url)
    page = environment.get_template("audit.html").render(
        audit=content,
        galleries=[_gallery(finding) for finding in findings],
        stays_here=STAYS_HERE,
        limits={**VERDICT_GAINS, "iterations": FAIR_ITERATIONS},
    )
    write_text(folder / "report.html", page)
    return content


def protection_in_words(setting: dict[str, Any]) -> str:
    privacy, sites = setting["privacy"], setting["summed_sites"]
    parts = [f"sum of {sites}"] if sites > 1 else []
    if privacy and privacy["epsilon"] is None:
        parts.append("clipping only")
    elif privacy:
        spent = f"ε {format_epsilon(privacy['epsilon'])} per {privacy['unit']}"
        parts += [f"noise {privacy['noise_multiplier']:g}", spent]
    return ", ".join(parts) or "none"


def _gallery(finding: Finding) -> list[tuple[Trial, int]]:
    """The images that stand out most from their control, each by its place in its trial."""
    places = [(trial, place) for trial in finding.trials for place in range(len(trial.originals))]
    places.sort(key=lambda at: float(at[0].control.psnr[at[1]] - at[0].rebuilt.psnr[at[1]]))
    return places[:MAX_IMAGES_SHOWN]


def _data_url(image: Tensor) -> str:
    pixels = image.clamp(0, 1).mul(255).round().byte().numpy()
    buffer = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
