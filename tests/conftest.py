import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

from silonorm.core.process import keep_freed_memory
from support import ROOT, need

# Engines agree exactly only at equal thread counts, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
_CACHE = tempfile.TemporaryDirectory(prefix="silonorm-cache-")
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = _CACHE.name
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# With all our libraries loaded, searching for garbage at Python's usual rate adds a twentieth to a small run.
gc.set_threshold(50_000)
keep_freed_memory()


def pytest_collection_modifyitems(items):
    """The slow files go first, so that the workers end together."""
    slow = ("clinical", "extending", "flare", "formats", "privacy", "tasks")
    items.sort(key=lambda item: item.path.parent.name not in slow)


def pytest_collection_finish():
    """What the test files have imported stays, so no search for garbage need visit it."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    need(folder.is_dir(), "needs the real data sets in ../shared/data")
    return folder
