"""Helpers that test files import."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def need(present, reason):
    """Skip a test whose input is absent. In CI every input must be there, so the test fails instead."""
    if present:
        return
    if os.environ.get("SILONORM_NO_SKIPS"):
        pytest.fail(f"This test may not be skipped in CI: {reason}")
    pytest.skip(reason)
