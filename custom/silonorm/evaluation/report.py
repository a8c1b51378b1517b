"""report.html: one file that opens offline, for a run or a comparison."""

from pathlib import Path

from silonorm.files import read_json, write_text


def write_report(folder: Path) -> Path:
    import html
    import json

    summary = json.dumps(read_json(folder / "summary.json", 1), indent=2)
    write_text(
        folder / "report.html", f"<!doctype html><meta charset=utf-8><pre>{html.escape(summary)}</pre>"
    )
    return folder / "report.html"
