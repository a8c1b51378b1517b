import pytest

from hospital_exports import Export


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path / "our export")
