"""A paper's first table, from the columns that the sites sent and that cohort.json holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from silonorm.core.files import write_csv
from silonorm.core.wording import MISSING, counted
from silonorm.data.case import AGE, OTHER, kind_of, reading_order
from silonorm.data.splits import SPLITS
from silonorm.privacy import small_cells
from silonorm.reports import figures
from silonorm.reports.charts import Page, Section
from silonorm.reports.figures import Table

Record = Mapping[str, Any]
# None where the site does not say.
Cell = small_cells.Cell | None


def cohort_page(cohort: Record) -> Page:
    sites = cohort["sites"].values()
    patients = counted(small_cells.total(site["patients"] for site in sites), "patient")
    answer = [f"{figures.capitalised(patients)} at {counted(len(sites), 'site')}.", *cohort["warnings"]]
    remark = "An exam has its most serious class. cohort.csv holds the same table."
    return Page(f"{cohort['name']}: the cohort", answer, [Section("", [table(cohort)], remark)])


def write_table(folder: Path, cohort: Record) -> None:
    content = table(cohort)
    write_csv(folder / "cohort.csv", [content.header, *content.rows])


def table(cohort: Record) -> Table:
    sites, rows = list(cohort["sites"].values()), []
    patients, exams = [site["patients"] for site in sites], [*map(_exams, sites)]
    unnamed = [name for name, site in cohort["sites"].items() if site["exams"] is None]
    unit = "exams" if len(unnamed) < len(sites) else "patients"

    def add(label: str, cells: Sequence[Cell], totals: Sequence[Cell] = (None,) * len(sites)) -> None:
        texts = map(_cell, cells, totals, (site["min_cell"] for site in sites))
        rows.append([label, *texts, _sum(cells, totals)])

    def add_group(title: str, values: Sequence[str], by_site: list[Any], totals: Sequence[Cell]) -> None:
        rows.append([title, *[""] * (len(sites) + 1)])
        for value in values:
            add(f"  {value}", [_of(value, cells) for cells in by_site], totals)

    add("Patients", patients)
    if unit == "exams":
        add("Exams", exams)
    add("Images", [site["images"] for site in sites])
    add_group("Split, patients", SPLITS, [site["splits"] for site in sites], patients)
    add_group(f"Class, {unit}", [*sites[0]["classes"]], [site["classes"] for site in sites], exams)
    for name in cohort["characteristics"]:
        by_site = [site["characteristics"].get(name) for site in sites]
        if values := sorted({value for cells in by_site for value in cells or ()}, key=reading_order):
            add_group(f"{figures.capitalised(name)}, {unit}", values, by_site, exams)
            if kind_of(name) == AGE:
                rows.append(["  mean (SD)", *_ages(sites, name)])

    cells = [cell for row in rows for cell in row[1:]]
    notes = figures.count_notes(cells)
    if MISSING in cells:
        notes.append(f"{MISSING}: not given, or among that site's other values.")
    if unnamed and unit == "exams":
        notes.append(f"At {', '.join(unnamed)} no exams are named, so each patient counts as one.")
    return Table("", ["", *cohort["sites"], "All sites"], rows, notes, "grouped")


def _exams(site: Record) -> Any:
    return site["patients"] if site["exams"] is None else site["exams"]


def _of(value: str, cells: Mapping[str, Cell] | None) -> Cell:
    """A value that a site does not list may be among its others."""
    return None if cells is None else cells.get(value, None if OTHER in cells else 0)


def _cell(cell: Cell, total: Cell, min_cell: int) -> str:
    if not isinstance(cell, int):
        return figures.count(cell and small_cells.shown(cell, min_cell))
    return f"{cell:,} ({100 * cell / total:.1f}%)" if isinstance(total, int) and total else f"{cell:,}"


def _sum(cells: Sequence[Cell], totals: Sequence[Cell]) -> str:
    if isinstance(whole := small_cells.total(cells), str):
        return whole
    return _cell(whole, sum(total for total in totals if isinstance(total, int)), 0)


def _ages(sites: Sequence[Record], name: str) -> list[str]:
    """For all sites, the mean and variance of a mixture. Sites count by their exams of a known age."""
    whole = None
    if given := [site for site in sites if site["age"]]:
        unknown = (site["characteristics"][name].get("unknown", 0) for site in given)
        counts = np.array([*map(_exams, given)]) - [each if isinstance(each, int) else 0 for each in unknown]
        means, deviations = np.array([site["age"] for site in given]).T
        mean = counts @ means / counts.sum()
        squares = (counts - 1) @ deviations**2 + counts @ (means - mean) ** 2
        whole = mean, np.sqrt(squares / (counts.sum() - 1))
    ages = [*(site["age"] for site in sites), whole]
    return [f"{age[0]:.1f} ({age[1]:.1f})" if age else MISSING for age in ages]
