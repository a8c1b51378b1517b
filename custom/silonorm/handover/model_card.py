"""What someone who is handed a model must know of it, as Markdown and as plain values."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from silonorm.artifacts.model import ModelDescription
from silonorm.core.errors import ConfigError
from silonorm.data.spelling import printable
from silonorm.reports import figures, paper, parts
from silonorm.reports.methods_text import CASE_SCORES, methods_paragraph
from silonorm.reports.published import published_run
from silonorm.reports.remarks import remarks
from silonorm.reports.table import Table

FORMAT = 1
_LIMITS = (
    "For research. It is not a medical device, and has not been approved for clinical use.",
    "Its figures hold for patients and scanners like those of its test. Test it on your own with "
    "`silonorm evaluate`, and check the threshold there.",
    "A model can reveal something of its training images. Share it as the study's agreement allows.",
)


def facts(description: ModelDescription) -> dict[str, Any]:
    """For programs. `preprocessing` holds the keywords of `silonorm.preprocess`."""
    return {
        "format": FORMAT,
        "silonorm": description.silonorm,
        "task": description.task,
        "classes": description.classes,
        "threshold": description.threshold and description.threshold.model_dump(),
        "thresholds": {label: each.model_dump() for label, each in description.thresholds.items()},
        "calibration": description.calibration and description.calibration.model_dump(mode="json"),
        "preprocessing": _preprocessing(description),
    }


def _preprocessing(description: ModelDescription) -> dict[str, Any] | None:
    try:
        return description.file_settings().model_dump(mode="json", exclude_none=True)
    except ConfigError:
        return None


def model_card(folder: Path, description: ModelDescription) -> str:
    summary = published_run(folder).summary if (folder / "summary.json").is_file() else {}
    # A resumed run that failed leaves the earlier model beside a newer summary.
    if summary.get("selected_round") != description.round:
        summary = {}
    parts = [
        f"# Model card: {_text(summary.get('name') or description.model.name)}",
        "## The model",
        "\n".join(f"- {line}" for line in _about(description)),
        *(["## Training", _text(text)] if (text := methods_paragraph(summary)) else []),
        "## Test",
        *_test(summary),
        "## Limits",
        "\n".join(f"- {line}" for line in (*_LIMITS, *_cautions(summary, description))),
    ]
    return "\n\n".join(parts) + "\n"


def _about(description: ModelDescription) -> Iterator[str]:
    owner = f", as {description.site} has it" if description.site else ""
    yield _text(
        f"{description.model.name}, from round {description.round} of {description.method} in silonorm "
        f"{description.silonorm}{owner}."
    )
    yield (
        f"Input: N × {' × '.join(map(str, description.image_shape))} values of float32 from 0 to 1. "
        "Any standardisation is part of the model."
    )
    if settings := _preprocessing(description):
        keywords = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        yield f"Preprocessing: `silonorm.preprocess(file, {keywords})` makes one input from an image file."
    if description.images.kind == "volume":
        yield "The network takes one patch. Slide it over the preprocessed volume, half a patch at a time."
    each = {"segmentation": " at each pixel", "multilabel": " each on its own"}.get(description.task, "")
    yield _text(f"Output: the probabilities of {', '.join(description.classes)}{each}, in that order.")
    if description.evaluation and (rule := CASE_SCORES.get(description.evaluation.level)):
        yield f"It scores single images. In its test: {rule[0].lower()}{rule[1:]}"
    if calibration := description.calibration:
        how = (
            "calibrated on validation data"
            if calibration.fitted
            else "corrected for the balancing of classes"
        )
        yield f"The probabilities are {how}."
    thresholds = [description.threshold] if description.threshold else description.thresholds.values()
    for threshold in thresholds:
        yield _text(
            f"Threshold: {threshold.level}s are recalled at a probability of {threshold.positive_class} of "
            f"{threshold.probability!r} or more. That gave at least {100 * threshold.specificity:g}% "
            f"specificity on the validation {threshold.level}s."
        )
    if not thresholds:
        yield "Threshold: none was fixed."


def _test(summary: Mapping[str, Any]) -> Iterator[str]:
    if not summary:
        yield "The model's folder held no test figures. The study's coordinator has them."
        return
    basic = [
        [parts.axis_title(name), figures.with_interval(name, summary["metrics"][name])]
        for name in figures.headline(summary)
    ]
    tables = [
        paper.figures_table(summary) or Table("", ["", "Test"], basic),
        paper.threshold_table(summary),
        *paper.class_tables(summary),
        paper.patients_table(summary),
    ]
    yield from map(_markdown, filter(None, [*tables, *paper.subgroup_tables(summary)]))


def _cautions(summary: Mapping[str, Any], description: ModelDescription) -> Iterator[str]:
    balance = (summary.get("setup") or {}).get("local", {}).get("balance", "none")
    if balance != "none" and not description.calibration:
        yield "It was trained with balanced classes, so its scores overstate a rare class, and are not risks."
    yield from map(_text, remarks(summary))


def _markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_text, row))} |" for row in (table.header, *table.rows))
    lines = "\n".join([header, "|---" * len(table.header) + "|", *rows])
    return "\n\n".join(
        filter(None, [table.title and f"{_text(table.title)}:", lines, *map(_text, table.notes)])
    )


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#&~]|(?<!\w)_|_(?!\w))", r"\\\1", printable(text))
