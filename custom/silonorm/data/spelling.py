"""When two things that people typed are the same thing."""

import re
import unicodedata

import ftfy

_INVISIBLE = dict.fromkeys(map(ord, "\0\u00ad\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u2060\ufeff"))
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_GRADE = re.compile(r"(bi[- _]?rads[- _:]*)?0*([0-6]) ?([abc]?)")
# A formula that failed, in any language: #REF!, #NAME?, #N/A, #NV, ##### and LibreOffice's Err:502.
_FORMULA_ERROR = re.compile(r"#\S+[!?]|#\w/\w|#nv|#+|err:\d+", re.IGNORECASE)
_CONTROLS = ("Cc", "Cf", "Cs", "Zl", "Zp")
# Persian words and emoji are spelt with these.
_JOINERS = "\u200c\u200d"


def decode_text(content: bytes) -> str:
    """For a file's name, where a wrong guess shows as a row without a file."""
    return ftfy.guess_bytes(content)[0]


def tidy(text: str) -> str:
    """Without outer spaces and the characters that copying leaves behind unseen."""
    return (
        text
        if text.isascii() and "\0" not in text
        else unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    ).strip()


def without_decimals(text: str) -> str:
    """`1.0` as `1`, which undoes what pandas and spreadsheets do to a column of whole numbers."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def without_leading_zeros(text: str) -> str:
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def fold(text: str) -> str:
    """A value without its case, spacing, `.0` and the width of East Asian keyboards' letters."""
    return without_decimals(" ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split()))


def heading_key(text: str) -> str:
    """`Patient ID`, `patient_id` and `PatientID` name one column."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold())) or tidy(text)


def label_key(text: str) -> str:
    """`BI-RADS 4A`, `4 a` and `4a` are one label, as are `Not benign` and `not_benign`."""
    text = fold(text).rstrip(".")
    grade = _GRADE.fullmatch(text)
    return grade[2] + grade[3] if grade else without_leading_zeros(text.replace(" ", "_"))


def is_blank(text: str) -> bool:
    """Empty, or what spreadsheets, pandas and databases write for empty."""
    blanks = ("", "-", "–", "—", "?", "n/a", "na", "<na>", "nan", "null", "\\n")
    return text.casefold() in blanks or bool(_FORMULA_ERROR.fullmatch(text))


def is_blank_id(text: str) -> bool:
    """`None` can be a finding, but not a patient."""
    return is_blank(text) or text.casefold() in ("none", "unknown", "missing")


def printable(text: str) -> str:
    """Names come from users' files, and must not steer a terminal. Every kind of space stays as it is."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in _CONTROLS and c not in _JOINERS else c for c in text
    )
