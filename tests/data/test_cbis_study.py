import runpy

from silonorm.data.check.inspection import inspect_site
from silonorm.data.images.settings import ImageSettings
from silonorm.data.site_file import read_site_file
from silonorm.study import load_study
from support import ROOT

STUDIES = ROOT / "studies"


def test_the_sites_and_the_pooled_yardstick_hold_the_same_patients(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runpy.run_path(STUDIES / "cbis_sites.py")["cut"](shared_data / "cbis_ddsm", tmp_path)
    study = load_study(STUDIES / "cbis.yaml")
    *sites, pooled = (
        inspect_site(read_site_file(tmp_path / f"{name}.yaml"), ImageSettings(), cases=study.evaluation)
        for name in (*study.sites, "pooled")
    )
    assert not any(inspection.problems for inspection in (*sites, pooled))
    assert (pooled.counts(), pooled.patients()) == ({"benign": 720, "malignant": 752}, 769)
    assert pooled.counts("test") == {"benign": 143, "malignant": 116}
    assert sum(site.patients() for site in sites) == 769
    assert {sample for site in sites for sample in site.samples} == set(pooled.samples)


def test_the_yardstick_differs_only_in_pooling():
    federated, pooled = (load_study(STUDIES / name) for name in ("cbis.yaml", "cbis_centralized.yaml"))
    others = {"name", "method", "sites", "simulate", "privacy"}
    assert federated.model_dump(exclude=others) == pooled.model_dump(exclude=others)
