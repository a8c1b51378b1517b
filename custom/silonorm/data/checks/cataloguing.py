"""Fills a site's catalogue from its sheet and headers, with the subgroups that are fit to leave."""

from collections.abc import Container, Mapping, Sequence
from functools import cache, partial

import numpy as np

from silonorm.data import characteristics
from silonorm.data.cases import CaseSettings, Catalogue
from silonorm.data.checks.class_names import is_a_note
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.checks.samples import Sample
from silonorm.data.images.picture import SUBGROUP_TAGS, Header
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import is_blank, is_minus
from silonorm.data.subgroups import OTHER

# More make no subgroups. In a column of names or dates, some would also be shared by chance, and leave.
MAX_VALUES = 30
MAX_VALUE_LENGTH = 60

NOT_ALLOWED = Kind("warning", "subgroup{s} that `policy.subgroups` withholds", "List each there to give it")
NOT_FOUND = Kind(
    "warning",
    "subgroup{s} that neither sheet nor headers give, left out",
    f"Add a column of that name. The tags that are read are {', '.join(SUBGROUP_TAGS)}",
)
TOO_MANY_VALUES = Kind(
    "warning", f"subgroup{{s}} with over {MAX_VALUES} values, left out", "Sort the values into a few groups"
)
UNREADABLE_VALUE = Kind(
    "warning",
    "value{s} of a subgroup that cannot be read, taken as unknown",
    "Write ages in years, densities as A to D or 1 to 4, and sides as L or R",
)


def subgroup_columns(site_file: SiteFile, cases: CaseSettings) -> list[str]:
    allowed = (name for name in cases.subgroups if _is_allowed(name, site_file))
    return [heading for name in allowed for heading in characteristics.headings(name, site_file.columns)]


def catalogue(
    samples: Sequence[Sample],
    headers: Mapping[str, Header],
    classes: tuple[str, ...],
    site_file: SiteFile,
    cases: CaseSettings,
    findings: Findings,
) -> Catalogue:
    given, ages = {}, np.full(len(samples), np.nan)
    for name in cases.subgroups:
        if not _is_allowed(name, site_file):
            findings.add(NOT_ALLOWED, repr(name))
            continue
        columns, tag = characteristics.headings(name, site_file.columns), characteristics.tag(name)
        signed = {column for column in columns if any(each.row.cells.get(column) == "+" for each in samples)}
        texts = [_text(s, columns, signed) or headers[s.name].tags.get(tag or "", "") for s in samples]
        if values := _values(name, texts, samples, cases, findings):
            given[name] = np.array(values, dtype=str)
            if characteristics.kind_of(name) == characteristics.AGE:
                ages = np.array(list(map(cache(characteristics.years), texts)))
    names, sides = (
        np.array([getattr(sample, key) for sample in samples], dtype=str) for key in ("name", "side")
    )
    patients, exams = (
        _as_typed(samples, key, getattr(site_file.columns, key)) for key in ("patient", "exam")
    )
    return Catalogue(classes, names, patients, exams, sides, given, ages)


def _as_typed(samples: Sequence[Sample], key: str, column: str | None) -> np.ndarray:
    """Each id in the first of its spellings in the sheet."""
    typed: dict[str, str] = {}
    ids = ((getattr(sample, key), sample.row.cells) for sample in samples)
    return np.array([typed.setdefault(id_, cells.get(column or "", id_)) for id_, cells in ids], dtype=str)


def _is_allowed(name: str, site_file: SiteFile) -> bool:
    allowed = list(map(characteristics.kind_of, site_file.policy.subgroups))
    return allowed == ["any"] or characteristics.kind_of(name) in allowed


def _text(sample: Sample, columns: Sequence[str], signed: Container[str]) -> str:
    """In a column that holds `+`, a `-` is no blank."""
    for column in columns:
        text = sample.row.cells.get(column, "")
        if column in signed and (text == "+" or is_minus(text)):
            return "positive" if text == "+" else "negative"
        if not is_blank(text):
            return text
    return ""


def _values(
    name: str, texts: list[str], samples: Sequence[Sample], cases: CaseSettings, findings: Findings
) -> list[str] | None:
    read = partial(characteristics.standard_value, name, band_starts=cases.age_bands)
    places = {text: sample.row.place for text, sample in zip(texts[::-1], samples[::-1], strict=True)}
    standard = {text: read(text) for text in dict.fromkeys(texts)}
    for text in (text for text, value in standard.items() if value is None):
        findings.add(UNREADABLE_VALUE, f"{name} {text!r} ({places[text]})")
    distinct = set(filter(None, standard.values()))
    if not 0 < len(distinct) <= MAX_VALUES:
        findings.add(TOO_MANY_VALUES if distinct else NOT_FOUND, repr(name))
        return None
    patients = {sample.patient for sample in samples}
    notes = {value for value in distinct if len(value) > MAX_VALUE_LENGTH or is_a_note(value, patients)}
    return [OTHER if standard[text] in notes else standard[text] or "" for text in texts]
