import runpy

from support import ROOT


def test_hospitals_are_told_what_each_plan_declares():
    script = runpy.run_path(str(ROOT / "docs" / "regenerate.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"
