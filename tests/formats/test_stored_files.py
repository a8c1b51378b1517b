"""What a release wrote must open in every later one. Never write `v1/` again: add a folder beside it."""

import json
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from opacus.accountants import RDPAccountant

import silonorm
from formats.write_runs_0_3 import STUDIES as STUDIES_0_3
from silonorm.federation.local import run_locally
from silonorm.methods.workbench import ServerTrainer
from silonorm.privacy.accounting import Budget
from silonorm.privacy.policy import PrivacySettings
from silonorm.study import load_study
from support import final_model, largest_gap
from wiretap import all_models

RUN = "comparison/runs/bn_scaffold/seed-0"

# See write_runs.py.
RUNS = Path(__file__).with_name("v1_runs.zip")
# The release dropped the momentum of these in each round.
CORRECTED = ("centralized", "fedgkt")
STUDIES = sorted(path.name for path in zipfile.Path(RUNS).iterdir() if path.name not in ("job", *CORRECTED))


# See write_runs_0_3.py.
RUNS_0_3 = Path(__file__).with_name("v0_3_runs.zip")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    shutil.unpack_archive(RUNS, folder := tmp_path_factory.mktemp("released"))
    return folder


def assert_resumes_to_the_releases_models(folder):
    out = folder / "half"
    assert json.loads((out / "summary.json").read_text())["rounds_completed"] == 2
    summary = silonorm.run(folder / "study.yaml", engine="local", out=out, resume=True)
    expected = json.loads((folder / "whole" / "summary.json").read_text())
    assert largest_gap(all_models(out), all_models(folder / "whole")) < 1e-9
    assert (summary["details"], summary["exchanges"]) == (expected["details"], expected["exchanges"])
    assert summary["metrics"]["accuracy"]["value"] == expected["metrics"]["accuracy"]["value"]


@pytest.mark.parametrize("name", STUDIES)
def test_every_method_resumes_to_the_releases_models(released, name):
    assert_resumes_to_the_releases_models(released / name)


def test_the_releases_fedgkt_run_resumes_and_differs_only_by_the_servers_momentum(released, monkeypatch):
    folder, train = released / "fedgkt", ServerTrainer.train
    lasting = shutil.copytree(folder / "half", folder / "lasting")
    silonorm.run(folder / "study.yaml", engine="local", out=lasting, resume=True)
    assert 1e-7 < largest_gap(all_models(lasting), all_models(folder / "whole")) < 0.1
    monkeypatch.setattr(ServerTrainer, "train", lambda *arguments: train(*arguments[:-1], {}))
    assert_resumes_to_the_releases_models(folder)


def test_the_releases_pooled_run_resumes_and_keeps_its_momentum_from_then_on(released):
    """Its state has none, so only round 4 can differ."""
    folder = released / "centralized"
    silonorm.run(folder / "study.yaml", engine="local", out=folder / "half", resume=True)
    ours, theirs = (
        [json.loads(line)["loss"] for line in (folder / run / "rounds.jsonl").read_text().splitlines()]
        for run in ("half", "whole")
    )
    assert ours[:3] == pytest.approx(theirs[:3], abs=1e-9)
    assert 1e-7 < abs(ours[3] - theirs[3]) < 0.1


@pytest.fixture(scope="module")
def released_0_3(tmp_path_factory):
    shutil.unpack_archive(RUNS_0_3, folder := tmp_path_factory.mktemp("released_0_3"))
    return folder


@pytest.mark.parametrize("name", STUDIES_0_3)
def test_a_run_resumes_with_the_defaults_that_it_began_with(released_0_3, name):
    study, half, whole = (released_0_3 / name / each for each in ("study.yaml", "half", "whole"))
    assert json.loads((half / "summary.json").read_text())["rounds_completed"] == 5
    sites = released_0_3 / "sites" if "sites" in STUDIES_0_3[name] else None
    expected = json.loads((whole / "summary.json").read_text())
    # The second time, the study that is stored is this release's.
    for _ in range(2):
        summary = silonorm.run(study, engine="local", out=half, resume=True, site_configs=sites)
        assert summary["selected_round"] == expected["selected_round"]
        assert largest_gap(all_models(half), all_models(whole)) < 1e-6


def test_a_key_that_the_user_states_differently_is_refused_alone(released_0_3):
    folder = released_0_3 / "bn_scaffold"
    with pytest.raises(silonorm.ConfigError) as caught:
        silonorm.run(
            folder / "study.yaml",
            overrides=["local.clip=3"],
            out=folder / "half",
            resume=True,
            engine="local",
        )
    assert [each.partition(". ")[0] for each in caught.value.problems] == [
        "Cannot resume: local.clip was None and is now 3.0"
    ]


def test_a_job_that_resumes_has_the_study_of_the_job_that_it_replaces(released, tmp_path):
    job = shutil.copytree(released / "job", tmp_path / "job")
    before = load_study(job / "app/config/study.yaml")
    silonorm.job(released / "bn_scaffold" / "study.yaml", job, resume=True)
    assert load_study(job / "app/config/study.yaml") == before
    silonorm.job(released / "bn_scaffold" / "study.yaml", job)
    assert (before.local.clip, bool(load_study(job / "app/config/study.yaml").local.clip)) == (None, True)


@pytest.mark.flare
def test_the_releases_job_folder_runs_in_the_simulator(released, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(["nvflare", "simulator", released / "job"], cwd=tmp_path, env=environment, check=True)
    expected = final_model(released / "bn_scaffold" / "whole")
    assert largest_gap(final_model(tmp_path / "results" / "bn_scaffold"), expected) < 1e-9


@pytest.mark.parametrize(
    "path",
    [
        "executor.SiteExecutor",
        "controller.StudyController",
        "aggregator.ReplyAggregator",
        "resources.GpusIfAny",
        "resources.KitStorage",
        "kits.KitBuilder",
    ],
)
def test_the_classes_that_released_kits_name_are_still_there(path):
    found = pkgutil.resolve_name(f"silonorm.flare.{path}")
    assert f"{found.__module__}.{found.__name__}" == f"silonorm.flare.{path}"


@pytest.fixture(params=["v1"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")


def test_a_stored_run_resumes_to_the_model_of_an_unbroken_one(stored, tmp_path):
    study = load_study(stored / RUN / "study.yaml", ["rounds=4"])
    run_locally(study, stored / RUN, resume=True)
    run_locally(study, tmp_path / "unbroken")
    assert largest_gap(final_model(stored / RUN), final_model(tmp_path / "unbroken")) < 1e-6


def test_a_stored_model_loads_whole(stored):
    model = silonorm.load_model(stored / RUN)
    assert largest_gap(model.network.state_dict(), final_model(stored / RUN)) == 0
    assert model.probabilities(torch.rand(3, 1, 8, 8)).shape == (3, 10)


@pytest.mark.parametrize("folder", [RUN, "comparison"])
def test_stored_results_give_their_report(stored, folder):
    accuracy = json.loads((stored / RUN / "summary.json").read_text())["metrics"]["accuracy"]["value"]
    assert f"{100 * accuracy:.1f}%" in silonorm.report(stored / folder).read_text()


def test_a_stored_privacy_ledger_still_counts(stored):
    accountant = RDPAccountant()
    accountant.history = [(2.0, 1.0, 3)]
    settings = PrivacySettings(noise_multiplier=2)
    budget = Budget(stored / "site.privacy.json", "trial", "0123456789abcdef", settings, None)
    assert budget.spent(tight=False)[0] == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
