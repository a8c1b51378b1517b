"""Matches what a sheet says to the files that exist, in time proportional to their number."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from silonorm.data.images.files import NIFTI_SUFFIXES, SUFFIXES
from silonorm.data.spelling import decode_text, tidy, without_decimals, without_leading_zeros

_SUFFIXES = SUFFIXES + NIFTI_SUFFIXES
_PLACEHOLDER = re.compile(r"<([^<>]+)>")
# Private-use characters stand for the open parts of a filled-in pattern, so that no cell can pose as one.
_ANYTHING, _PATIENT = "\ue000", "\ue001"
_OPEN_PART = re.compile(f"([{_ANYTHING}{_PATIENT}])")


class ImagePattern:
    """`columns.image`: one column's name, or text with `<column>` placeholders and `*`."""

    def __init__(self, text: str) -> None:
        self._parts = _PLACEHOLDER.split(text) if _PLACEHOLDER.search(text) else ["", text, ""]
        self.columns = self._parts[1::2]

    def fill(self, cells: Mapping[str, str]) -> str:
        """The name that a row asks for, or "" if a cell is blank. A column not in the sheet stays open."""
        values = [without_decimals(cells.get(column, _PATIENT)) for column in self.columns]
        parts = [part.replace("*", _ANYTHING) for part in self._parts]
        parts[1::2] = values
        return "".join(parts) if all(values) else ""


def shown(wanted: str) -> str:
    return _OPEN_PART.sub("*", wanted)


def _components(name: str) -> list[str]:
    return [part for part in map(tidy, name.replace("\\", "/").split("/")) if part not in ("", ".")]


def _key(name: str) -> str:
    if not name.isascii():
        # Python escapes the bytes of a file's name that the locale cannot read.
        name = decode_text(name.encode(errors="surrogateescape"))
    return "/".join(_components(name)).casefold()


def _stem(key: str) -> str:
    return key.removesuffix(".gz").rpartition(".")[0] if key.endswith(_SUFFIXES) else key


def _unpadded(key: str) -> str:
    stem = _stem(key)
    return "/".join(map(without_leading_zeros, stem.split("/"))) + key[len(stem) :]


def _tails(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class FileIndex:
    """A name may differ from the file's in case and slashes, lack its extension, leading zeros or first
    folders, or start with folders of another machine. It never matches a file in a folder of another name.
    """

    def __init__(self, names: Sequence[str], wanted: Iterable[str]) -> None:
        self._names = names
        self._exact = set(names)
        self._by_anchor = self._index_anchors({_anchor(name) for name in wanted if _OPEN_PART.search(name)})

    def find(self, wanted: str) -> list[str]:
        """The files that fit best. More than one means that the name is ambiguous."""
        if _OPEN_PART.search(wanted):
            pattern = _expression(wanted)
            return [name for name in self._by_anchor.get(_anchor(wanted), ()) if pattern.search(_key(name))]
        if (exact := "/".join(_components(wanted))) in self._exact:
            return [exact]
        key = _key(wanted)
        whole, endings = self._loose
        found = whole.get(key) or endings.get(key) or next((whole[t] for t in _tails(key) if t in whole), [])
        # Of files that differ in case alone, such as 4a.png and 4A.png, `4a` means the first.
        if len(found) > 1 and len(set(map(_key, found))) == 1:
            return [name for name in found if exact in name] or found
        return found

    @cached_property
    def _loose(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        whole: dict[str, list[str]] = {}
        endings: dict[str, list[str]] = {}
        keys = [_key(name) for name in self._names]
        # Where both 7.png and 007.png exist, `7` means the first.
        for spellings in ([_unpadded(key) for key in keys], keys):
            wholes, tails = defaultdict(list), defaultdict(list)
            for name, key in zip(self._names, spellings, strict=True):
                for form in {key, _stem(key)}:
                    wholes[form].append(name)
                    for tail in _tails(form)[1:]:
                        tails[tail].append(name)
            whole |= wholes
            endings |= tails
        return whole, endings

    def _index_anchors(self, anchors: set[str]) -> dict[str, list[str]]:
        """Every pattern on every file would be quadratic. Each needs only the files that hold its text."""
        index = defaultdict(list)
        lengths = {len(anchor) for anchor in anchors}
        for name in self._names if anchors else ():
            key = "/" + _key(name)
            pieces = {
                key[start : start + length] for length in lengths for start in range(len(key) - length + 1)
            }
            for anchor in pieces & anchors:
                index[anchor].append(name)
        return index


def _anchor(wanted: str) -> str:
    """The fixed piece most likely to be this row's alone: the one with most digits, then the longest."""
    pieces = _OPEN_PART.split("/" + _key(wanted))[::2]
    return max(pieces, key=lambda piece: (sum(map(str.isdecimal, piece)), len(piece)))


def _expression(wanted: str) -> re.Pattern[str]:
    open_parts = {_ANYTHING: "[^/]*", _PATIENT: "([^/]+?)"}
    body = "".join(open_parts.get(part) or re.escape(part) for part in _OPEN_PART.split(_key(wanted)))
    return re.compile(f"(?:^|/){body}(?:{'|'.join(map(re.escape, _SUFFIXES))})?$")


def patient_in_name(wanted: str, name: str) -> str:
    """The part of a file's name that the patient's placeholder stands for."""
    match = _expression(wanted).search(_key(name))
    return match[1] if match and match.lastindex else ""
