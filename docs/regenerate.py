"""Write the table of what leaves a site into hospital-it.md, from each method's plan."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from silonorm.methods import METHODS, Method

PAGE = Path(__file__).with_name("hospital-it.md")
TABLE = re.compile(r"^\| Method \| Sends in each round \|\n(\|.*\n)+", re.MULTILINE)


def choices(annotation: Any) -> Iterator[Any]:
    """The words that a setting takes, and zero if it takes a number."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif annotation in (int, float):
        yield 0
    else:
        for part in get_args(annotation):
            yield from choices(part)


def sends(method: Method) -> list[str]:
    return [sent.what for sent in method.plan().leaving]


def rows(name: str, method: Method) -> Iterator[str]:
    """The method with its defaults, then each setting that changes what it sends."""
    usual = sends(method)
    yield f"| `{name}` | {'; '.join(usual) or 'no part of the model'} |"
    for key, field in type(method).model_fields.items():
        for value in choices(field.annotation):
            now = sends(method.model_copy(update={key: value}))
            if added := "; ".join(what for what in now if what not in usual):
                how = "also" if set(usual) <= set(now) else "in place of the first,"
                yield f"| … with `{key}: {value}` | {how} {added} |"


def page() -> str:
    lines = ["| Method | Sends in each round |", "|---|---|"]
    lines += [row for name, method in METHODS.items() for row in rows(name, method())]
    text, found = TABLE.subn("\n".join([*lines, ""]), PAGE.read_text(encoding="utf-8"))
    if found != 1:
        raise SystemExit(f"{PAGE} must hold one table that starts with {lines[0]}")
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
