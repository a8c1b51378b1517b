"""Age, density, vendor and a study's other subgroups, read from sheet and headers and spelled one way."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from silonorm.data.images.picture import SUBGROUP_TAGS
from silonorm.data.sides import SIDE_NAMES, named_sides
from silonorm.data.site_file import Columns
from silonorm.data.spelling import fold, heading_key, is_blank

AGE, DENSITY, VENDOR = "age", "density", "vendor"
DENSITIES = ("A", "B", "C", "D")
# HIPAA's safe harbour counts a higher age as an identifier.
OLDEST = 90

# Any of these names a characteristic, in a study or in a sheet.
_HEADINGS = {
    AGE: ("age", "patient age", "age at exam", "age at study", "age (years)"),
    DENSITY: ("density", "breast density", "BI-RADS density", "ACR density", "ACR"),
    VENDOR: ("vendor", "manufacturer"),
    "side": ("side", "laterality", "image laterality"),
    "view": ("view", "view position", "image view"),
}
_KINDS = {heading_key(heading): kind for kind, headings in _HEADINGS.items() for heading in headings}
_TAGS = {_KINDS.get(heading_key(tag), heading_key(tag)): tag for tag in SUBGROUP_TAGS}

_AGE = re.compile(r"(\d{1,3}(?:[.,]\d+)?) ?(?:(y|yrs?|years?|\+)|([mwd]))?")
_YEARS_IN = {"m": 1 / 12, "w": 7 / 365.25, "d": 1 / 365.25, None: 1}
# BI-RADS' fifth edition has letters, and the fourth had numbers.
_DENSITY_SPELLINGS = (r"a|1|i|.*fatty.*", r"b|2|ii|scattered.*", r"c|3|iii|hetero.*", r"d|4|iv|extreme.*")
_DENSITY_PREFIX = re.compile(r"^((acr|bi-?rads|density|type|category)[ _:-]*)+")
_VENDORS = {
    "Hologic": r"hologic|lorad",
    "GE": r"ge\b|ge_|gehc|gems|general electric",
    "Siemens": r"siemens",
    "Fujifilm": r"fuji",
    "Philips": r"philips",
    "Planmed": r"planmed",
}


def kind_of(name: str) -> str:
    """The same for `Age` and `PatientAge`."""
    return _KINDS.get(heading_key(name), heading_key(name))


def headings(name: str, columns: Columns) -> Sequence[str]:
    """The columns that may hold it, the likeliest first."""
    kind = kind_of(name)
    own = getattr(columns, kind) if kind in _HEADINGS else None
    return [own] if own else [name, *_HEADINGS.get(kind, ())]


def tag(name: str) -> str | None:
    return _TAGS.get(kind_of(name))


def years(text: str) -> float:
    """From `54`, `54,5` or DICOM's `054Y`. NaN for anything else, and for the 0 that anonymisers write."""
    match = _AGE.fullmatch(fold(text))
    age = float(match[1].replace(",", ".")) * _YEARS_IN[match[3]] if match else 0
    return min(age, OLDEST) if 0 < age < 130 else math.nan


def age_bands(starts: Sequence[int]) -> list[str]:
    return [f"<{starts[0]}", *(f"{low}–{high - 1}" for low, high in pairwise(starts)), f"{starts[-1]}+"]


def standard_value(name: str, text: str, band_starts: Sequence[int]) -> str | None:
    """Empty for a blank, and None for what cannot be a value of this characteristic."""
    kind, word = kind_of(name), fold(text)
    if is_blank(word) or word == "unknown":
        return ""
    if kind == AGE:
        age = years(word)
        return None if math.isnan(age) else age_bands(band_starts)[bisect_right(band_starts, age)]
    if kind == DENSITY:
        word = _DENSITY_PREFIX.sub("", word)
        grades = zip(DENSITIES, _DENSITY_SPELLINGS, strict=True)
        return next((grade for grade, known in grades if re.fullmatch(rf"({known})( ?[-:(].*)?", word)), None)
    if kind == VENDOR:
        return next((vendor for vendor, known in _VENDORS.items() if re.match(known, word)), word)
    if kind == "side":
        return " and ".join(SIDE_NAMES[side] for side in named_sides(word)) or None
    return word.upper() if kind == "view" else word


def public_values(name: str, band_starts: Sequence[int]) -> Sequence[str]:
    """The names that every site has, so that naming one reveals nothing."""
    return {AGE: age_bands(band_starts), DENSITY: DENSITIES}.get(kind_of(name), ())
