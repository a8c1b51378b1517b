import re
import runpy
from typing import get_args

import pytest
from pydantic import BaseModel

from silonorm.data.site_file import SiteFile
from silonorm.study import Study
from support import ROOT


def keys(kind, prefix=""):
    """Each key, with those of the sections below it: `simulate`, `simulate.data`, `simulate.data.kind`."""
    for name, field in kind.model_fields.items():
        yield prefix + name
        for section in (field.annotation, *get_args(field.annotation)):
            if isinstance(section, type) and issubclass(section, BaseModel):
                yield from keys(section, f"{prefix}{name}.")


def named_keys(page):
    """What stands in backticks, as a key of the heading above it and of a table such as `data.kind`'s."""
    named = set()
    for part in (ROOT / "docs" / "reference" / page).read_text().split("\n## "):
        section = "".join(f"{name}." for name in re.findall(r"\A`(\w+)`", part))
        for block in part.split("\n\n"):
            table = "".join(re.findall(r"\A\| `(\w+\.)kind`", block))
            named |= {
                section + below + name for name in re.findall(r"`([\w.]+)`", block) for below in ("", table)
            }
    return named


@pytest.mark.parametrize(
    ("page", "kind", "described_as_a_whole"),
    [
        ("study-file.md", Study, ("method.",)),
        ("site-file.md", SiteFile, ()),
    ],
)
def test_the_reference_page_names_every_key(page, kind, described_as_a_whole):
    wanted, named = [key for key in keys(kind) if not key.startswith(described_as_a_whole)], named_keys(page)
    sections = {key.rpartition(".")[0] for key in wanted}
    assert [key for key in wanted if key not in named | sections] == []


def test_the_pages_that_are_written_from_the_code_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs" / "regenerate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"
