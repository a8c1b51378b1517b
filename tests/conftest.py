import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, need

# Engines agree exactly only at equal thread counts, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
_CACHE = tempfile.TemporaryDirectory(prefix="silonorm-cache-")
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = _CACHE.name
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# With all our libraries loaded, each search for garbage is slow.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The slow files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("clinical", "flare", "extending"))


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    need(folder.is_dir(), "needs the real data sets in ../shared/data")
    return folder
