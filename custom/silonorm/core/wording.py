"""Counts, sizes and times in words."""

MISSING = "–"
# What stands before a count that may not be shown exactly; see `silonorm.privacy.small_cells`.
_MARKS = {"<": "fewer than ", "≥": "at least ", "*": "an undisclosed number of"}


def counted(count: int | str, noun: str) -> str:
    if isinstance(count, str):
        return f"{_MARKS[count[0]]}{count[1:]} {noun}s"
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(bytes_: float | None) -> str:
    if bytes_ is None:
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if bytes_ < 999.5:
            return f"{bytes_:.3g} {unit}"
        bytes_ /= 1000
    return f"{bytes_:.3g} TB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:,.1f} days"
