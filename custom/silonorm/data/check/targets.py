"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from silonorm.data.check.labels import TargetReader
