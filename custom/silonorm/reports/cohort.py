"""A paper's first table, from the columns that the sites sent."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from silonorm.core.files import write_csv, write_json
from silonorm.data.case import AGE, OTHER, kind_of, reading_order
from silonorm.data.splits import SPLITS
from silonorm.privacy import small_cells
from silonorm.reports import figures
from silonorm.reports.figures import Table
from silonorm.reports.remarks import HARMLESS_AUC, site_only_auc

FORMAT = 1
FILE_NAME = "cohort.json"

Record = Mapping[str, Any]
# None where the site does not say.
Cell = small_cells.Cell | None


def write_cohort(folder: Path, cohort: Record) -> None:
    write_json(folder / FILE_NAME, cohort)
    content = table(cohort)
    write_csv(folder / "cohort.csv", [content.header, *content.rows])


def warnings(cohort: Record) -> list[str]:
    found = []
    sites = cohort["sites"].values()
    auc = site_only_auc(
        np.array([small_cells.guessed(site["classes"], _exams(site), site["min_cell"]) for site in sites])
    )
    if auc > HARMLESS_AUC:
        found.append(
            f"The site predicts the label: recognising the site alone would earn a pooled AUC of about "
            f"{auc:.2f}. Judge models by their figures within sites."
        )
    for name in cohort["characteristics"]:
        if lacking := [
            site for site, column in cohort["sites"].items() if name not in column["characteristics"]
        ]:
            found.append(f"There is no {name} from {', '.join(lacking)}.")
    return found


def _exams(site: Record) -> Any:
    return site["patients"] if site["exams"] is None else site["exams"]


def table(cohort: Record) -> Table:
    sites = list(cohort["sites"].values())
    has_exams = any(site["exams"] is not None for site in sites)
    unit, blank = "exams" if has_exams else "patients", [""] * (len(sites) + 1)

    def row(label: str, cells: Sequence[Cell], whole: Callable[[Record], Cell] | None = None) -> list[str]:
        totals = [whole(site) if whole else None for site in sites]
        texts = [
            _cell(cell, total, site["min_cell"])
            for cell, total, site in zip(cells, totals, sites, strict=True)
        ]
        return [label, *texts, _sum(cells, totals)]

    def group(title: str, values: Sequence[str], by_site: list[Any], whole: Callable[[Record], Cell]) -> None:
        rows.append([title, *blank])
        rows.extend(row(f"  {value}", [_of(value, cells) for cells in by_site], whole) for value in values)

    rows = [row("Patients", [site["patients"] for site in sites])]
    rows += [row("Exams", [*map(_exams, sites)])] * has_exams
    rows.append(row("Images", [site["images"] for site in sites]))
    group("Split, patients", SPLITS, [site["splits"] for site in sites], lambda site: site["patients"])
    group(f"Class, {unit}", [*sites[0]["classes"]], [site["classes"] for site in sites], _exams)
    for name in cohort["characteristics"]:
        by_site = [site["characteristics"].get(name) for site in sites]
        if values := sorted({value for cells in by_site for value in cells or ()}, key=reading_order):
            group(f"{name[0].upper()}{name[1:]}, {unit}", values, by_site, _exams)
            if kind_of(name) == AGE:
                rows.append(["  mean (SD)", *_ages(sites, name)])
    return Table("", ["", *cohort["sites"], "All sites"], rows)


def _of(value: str, cells: Mapping[str, Cell] | None) -> Cell:
    """A value that a site does not list may be among its others."""
    return None if cells is None else cells.get(value, None if OTHER in cells else 0)


def _cell(cell: Cell, total: Cell, min_cell: int) -> str:
    if not isinstance(cell, int):
        return figures.count(cell and small_cells.shown(cell, min_cell))
    return f"{cell:,} ({100 * cell / total:.1f}%)" if isinstance(total, int) and total else f"{cell:,}"


def _sum(cells: Sequence[Cell], totals: Sequence[Cell]) -> str:
    whole = small_cells.total(cells)
    if isinstance(whole, str):
        return whole
    return _cell(whole, sum(total for total in totals if isinstance(total, int)), 0)


def _ages(sites: Sequence[Record], name: str) -> list[str]:
    """For all sites, the mean and variance of a mixture. Sites count by their exams of a known age."""
    given = [site for site in sites if site["age"]]
    whole = None
    if given:
        unknown = (site["characteristics"][name].get("unknown", 0) for site in given)
        sizes = [
            _exams(site) - (each if isinstance(each, int) else 0)
            for site, each in zip(given, unknown, strict=True)
        ]
        counts, (means, deviations) = np.array(sizes), np.array([site["age"] for site in given]).T
        mean = counts @ means / counts.sum()
        squares = (counts - 1) @ deviations**2 + counts @ (means - mean) ** 2
        whole = mean, np.sqrt(squares / (counts.sum() - 1))
    ages = [*(site["age"] for site in sites), whole]
    return [f"{age[0]:.1f} ({age[1]:.1f})" if age else figures.MISSING for age in ages]


def notes(cohort: Record) -> list[str]:
    cells = [cell for row in table(cohort).rows for cell in row[1:]]
    found = figures.count_notes(cells)
    if figures.MISSING in cells:
        found.append(f"{figures.MISSING}: not given, or among that site's other values.")
    unnamed = [name for name, site in cohort["sites"].items() if site["exams"] is None]
    if 0 < len(unnamed) < len(cohort["sites"]):
        found.append(f"At {', '.join(unnamed)} no exams are named, so each patient counts as one.")
    return found


def cohort_page(cohort: Record) -> dict[str, Any]:
    content = table(cohort)
    patients = figures.counted(
        small_cells.total(site["patients"] for site in cohort["sites"].values()), "patient"
    )
    sites = figures.counted(len(cohort["sites"]), "site")
    answer = [f"{patients[0].upper()}{patients[1:]} at {sites}.", *cohort["warnings"]]
    return {"cohort": cohort, "answer": answer, "table": content, "notes": notes(cohort)}
