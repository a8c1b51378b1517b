import runpy

import torch
from torchvision.models import resnet18

from silonorm.data.checks.inspection import inspect_site
from silonorm.data.images.settings import ImageSettings
from silonorm.data.site_file import read_site_file
from silonorm.study import load_study
from support import ROOT

STUDIES = ROOT / "studies"


def test_the_sites_and_the_pooled_yardstick_hold_the_same_patients(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runpy.run_path(STUDIES / "cbis_sites.py")["cut"](shared_data / "cbis_ddsm", tmp_path)
    names = [*load_study(STUDIES / "cbis.yaml").sites, "pooled"]
    *sites, pooled = (
        inspect_site(read_site_file(tmp_path / f"{name}.yaml"), ImageSettings()) for name in names
    )
    assert not any(inspection.problems for inspection in (*sites, pooled))
    assert (pooled.counts(), pooled.patients()) == ({"benign": 720, "malignant": 752}, 769)
    assert pooled.counts("test") == {"benign": 143, "malignant": 116}
    assert sum(site.patients() for site in sites) == 769
    assert {sample for site in sites for sample in site.samples} == set(pooled.samples)


def test_the_yardstick_differs_only_in_pooling():
    federated, pooled = (load_study(STUDIES / name) for name in ("cbis.yaml", "cbis_centralized.yaml"))
    others = {"name", "method", "sites", "simulate"}
    assert federated.model_dump(exclude=others) == pooled.model_dump(exclude=others)


@torch.no_grad()
def test_rescaled_weights_compute_the_same():
    torch.manual_seed(0)
    network, images = resnet18(), torch.randn(8, 3, 48, 48)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= 10
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    network(images)
    before, norm = network.eval()(images), network.layer4[1].conv2.weight.norm()
    network.load_state_dict(runpy.run_path(STUDIES / "rescale_weights.py")["rescale"](network.state_dict()))
    torch.testing.assert_close(network(images), before, atol=5e-3, rtol=0)
    torch.testing.assert_close(network.layer4[1].conv2.weight.norm(), norm / 10, rtol=0.01, atol=0)
