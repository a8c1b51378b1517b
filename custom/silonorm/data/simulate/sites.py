"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from silonorm.data import simulation
from silonorm.data.case import CaseSettings, DataSpec
from silonorm.data.simulation import SimulatedSites
def simulate_sites(settings, images, classes, seed, cases=None, task="classification"): return simulation.simulate_sites(settings, DataSpec(images, classes, cases or CaseSettings(), task), seed)
