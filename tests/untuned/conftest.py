import pytest

import hubs


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    return str(hubs.published(tmp_path_factory.mktemp("hub") / "vit", "test_vit"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    return str(hubs.published(tmp_path_factory.mktemp("hub") / "resnet", "test_resnet"))


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    hubs.hospitals(folder := tmp_path_factory.mktemp("sites"))
    return folder
