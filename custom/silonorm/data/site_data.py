"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from silonorm.data.case import CaseSettings, DataSpec
from silonorm.data.check import inspection
from silonorm.data.sources import load_outside
def load_site_data(site_file, images, classes, progress=None, cases=None, task="classification"): return inspection.load_site_data(site_file, DataSpec(images, classes, cases or CaseSettings(), task), progress)
