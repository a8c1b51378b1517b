"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from silonorm.data.simulation import MAX_SITES, SimulateSettings
from silonorm.data.sources import DataSettings
