"""ALIAS: this file goes once nothing imports it."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
from silonorm.data.case import Case as Sample
from silonorm.data.check.rows import Located, standard_images, cases_of as samples_of
