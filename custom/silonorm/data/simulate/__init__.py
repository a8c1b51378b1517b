"""ALIAS: this file goes once nothing imports it."""
# mypy: ignore-errors
# ruff: noqa
# fmt: off
