"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from types import SimpleNamespace
from silonorm.data import sources
from silonorm.data.case import CaseSettings, DataSpec
def load_data_set(settings, images, classes, cases=None, task="classification", site_column=None): return sources.load_data_set(settings, DataSpec(images, classes, cases or CaseSettings(), task, site_column))
def read_idx(folder): return SimpleNamespace(splits=sources.read_idx(folder))
