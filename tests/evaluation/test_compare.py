"""`silonorm compare`, with real training."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import silonorm
from silonorm.cli.main import main
from silonorm.comparing.plan import Inputs, plan_comparison
from silonorm.core.errors import ConfigError
from silonorm.core.process import available_cores
from silonorm.federation.local import run_locally
from silonorm.flare.poc import write_digit_sites
from silonorm.results.comparison import Outcome
from silonorm.results.folders import claim
from silonorm.results.schema import RunFolder
from silonorm.study import load_study
from support import ROOT, final_model, largest_gap

STUDY = """
rounds: 2
local: {steps: 2, batch_size: 8, warmup_rounds: 0}
simulate: {sites: 2, data: {limit: 120}}
evaluation: {every: 2, replicates: 40}
"""
METHODS = ["--methods", "fedavg,scaffold,wild=fedavg", "--set", "wild:local.lr=1e30", "--seeds", "2"]


def design_of(study, methods, seeds, overrides=(), sweeps=(), tunes=(), tune_from=()):
    flags = {"--set": overrides, "--sweep": sweeps, "--tune": tunes, "--tune-from": tune_from}
    return plan_comparison(study, methods, seeds, flags, None, None)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = tmp_path_factory.mktemp("a study") / "quick.yaml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def finished(study):
    folder = study.parent / "finished"
    assert compare(study, folder, *METHODS) == 0
    return folder


@pytest.fixture
def earlier(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def compare(study, folder, *words):
    return main(["compare", str(study), "--out", str(folder), *words])


def read(folder):
    return json.loads((folder / "comparison.json").read_text())


def test_a_compared_run_is_the_run_that_the_study_gives_alone(study, finished, tmp_path):
    alone = run_locally(load_study(study, ["method.name=scaffold", "seed=1"]), tmp_path)
    assert largest_gap(final_model(tmp_path), final_model(finished / "runs/scaffold/seed-1")) == 0
    assert read(finished)["arms"][1]["runs"][1]["metrics"] == alone["metrics"]


def test_divergence_is_a_result(finished):
    comparison = read(finished)
    assert comparison["status"] == "finished"
    assert [(arm["finished"], arm["diverged"]) for arm in comparison["arms"]] == [(2, 0), (2, 0), (0, 2)]
    assert "diverged" in (finished / "runs/wild/seed-0/report.html").read_text()


def test_methods_share_partitions_weights_and_resamples(study, tmp_path):
    # SCAFFOLD's first round is FedAvg's, so any difference would come from something not shared.
    changes = ["rounds=1", "simulate.partition.kind=dirichlet"]
    found = silonorm.compare(study, ["fedavg", "scaffold"], seeds=2, overrides=changes, out=tmp_path / "out")
    fedavg, scaffold = found["arms"]
    assert scaffold["difference"]["metrics"]["auc"]["ci95"] == [0, 0]
    assert fedavg["metrics"]["auc"]["seed_sd"] > 0
    # Each seed deals the patients to other sites, and must still draw the same ones.
    assert "caution" not in scaffold["difference"]["metrics"]["accuracy"]
    assert "a fifth too wide" in scaffold["difference"]["metrics"]["sensitivity"]["caution"]
    first, second = (RunFolder(tmp_path / "out" / run["folder"]) for run in fedavg["runs"])
    assert first.results.sites["site-1"].class_counts != second.results.sites["site-1"].class_counts
    assert first.pooled_counts["confusion"].sum(dim=1).equal(second.pooled_counts["confusion"].sum(dim=1))


def test_resuming_runs_only_what_is_new(study, earlier, capsys):
    assert (
        compare(study, earlier, *METHODS, "--methods", "fedavg,scaffold,wild=fedavg,silobn", "--resume") == 0
    )
    output = capsys.readouterr()
    assert "6 of 8 runs were already done" in output.err
    assert [line.split(",")[0] for line in output.err.splitlines()[1:]] == ["[7/8] silobn", "[8/8] silobn"]
    assert "0/2, 2 diverged" in output.out
    assert "Cross-site" in output.out


def test_seeds_after_the_tuning_seeds_run_only_the_value_that_won_on_validation(study, tmp_path, capsys):
    words = ["--methods", "fedavg", "--tune", "local.lr=1e-9,0.05,1e30", "--tune-seeds", "1"]
    assert compare(study, tmp_path / "out", *words) == 0
    idle, best, wild = read(tmp_path / "out")["arms"]
    assert [[run["seed"] for run in arm["runs"]] for arm in (idle, best, wild)] == [[0], [0, 1, 2], [0]]
    assert (best["chosen"], best["finished"], wild["diverged"]) == (True, 3, 1)
    assert len(list(tmp_path.glob("out/runs/*/seed-*"))) == 5
    assert compare(study, tmp_path / "out", *words, "--resume") == 0
    assert "5 of 5 runs were already done" in capsys.readouterr().err


def test_a_search_moves_on_until_the_best_value_lies_at_no_edge(study, tmp_path):
    options = {
        "tunes": ["local.lr=1e-9,0.05,1e29,1e30,1e31"],
        "tune_from": ["local.lr=1e30"],
        "tune_seeds": 1,
    }
    options |= {"seeds": 2, "out": tmp_path / "out"}
    # The first three diverge, so each of them is a best one.
    found = silonorm.compare(study, ["fedavg"], **options)
    assert [(arm["chosen"], len(arm["runs"])) for arm in found["arms"]] == [
        (False, 1),
        (True, 2),
        *[(False, 1)] * 3,
    ]
    lines = []
    silonorm.compare(study, ["fedavg"], resume=True, progress=lines.append, **options)
    assert lines == ["6 of 6 runs were already done."]


def test_each_value_without_a_start_has_a_search_of_its_own(study):
    tunes = ["local.batch_size=4,8", "rounds=1,2,3,4,5,6,7"]
    design = design_of(study, ["fedavg"], 1, tunes=tunes, tune_from=["rounds=3"])

    def tried(status):
        def outcomes(arm):
            peak = {"4": 3, "8": 5}[arm.tuned["local.batch_size"]]
            validation = {"auc": {"value": 1 - abs(int(arm.tuned["rounds"]) - peak) / 10}}
            return [Outcome(seed=0, folder="", status=status, error=None, validation=validation)]

        return ["".join(arm.tuned.values()) for arm, _ in design.arms_to_try(outcomes)]

    assert tried("pending") == ["42", "43", "44", "82", "83", "84"]
    assert tried("finished") == ["42", "43", "44", "82", "83", "84", "85", "86"]


def test_resuming_refuses_a_changed_study(study, earlier, capsys):
    before = read(earlier)
    assert compare(study, earlier, *METHODS, "--set", "scaffold:local.lr=0.3", "--resume") == 2
    assert "scaffold was run with local.lr = 0.05, and now has 0.3" in capsys.readouterr().err
    assert read(earlier) == before


def test_resuming_refuses_more_rounds(study, earlier, capsys):
    assert compare(study, earlier, *METHODS, "--set", "rounds=3", "--resume") == 2
    assert "was run with rounds = 2, and now has 3" in capsys.readouterr().err


def write_arrays(path, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez(path, train_images=pixels, train_labels=np.arange(40) % 2)


def on_arrays(study, folder, path, method, *words):
    data = ["--set", "simulate.data.kind=npz", "--set", f"simulate.data.path={path}", "--set", "rounds=1"]
    return compare(study, folder, "--methods", method, "--seeds", "1", *data, *words)


def test_resuming_refuses_rewritten_data_even_for_a_run_that_was_left_out(study, tmp_path, capsys):
    folder, data = tmp_path / "out", tmp_path / "data.npz"
    write_arrays(data, seed=0)
    assert on_arrays(study, folder, data, "fedavg") == 0
    write_arrays(data, seed=1)
    assert on_arrays(study, folder, data, "fedavg,scaffold", "--resume") == 2
    assert "fedavg was run on other data" in capsys.readouterr().err
    assert on_arrays(study, folder, data, "scaffold", "--resume") == 0
    assert on_arrays(study, folder, data, "fedavg,scaffold", "--resume") == 2

    write_arrays(tmp_path / "moved.npz", seed=0)
    assert on_arrays(study, folder, tmp_path / "moved.npz", "fedavg", "--resume") == 0


def test_a_comparison_without_digests_still_refuses_another_file(study, tmp_path):
    folder = tmp_path / "out"
    for seed in (0, 1):
        write_arrays(tmp_path / f"{seed}.npz", seed)
    assert on_arrays(study, folder, tmp_path / "0.npz", "fedavg") == 0
    (folder / "comparison.json").write_text(json.dumps(read(folder) | {"inputs": {}}))
    assert on_arrays(study, folder, tmp_path / "1.npz", "fedavg", "--resume") == 2
    moved = (tmp_path / "0.npz").rename(tmp_path / "moved.npz")
    assert on_arrays(study, folder, moved, "fedavg", "--resume") == 0


def test_the_first_releases_comparison_resumes(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/formats/v1/comparison", tmp_path / "out")
    before = read(folder)["arms"][0]["runs"][0]["metrics"]
    assert compare(folder / "runs/bn_scaffold/seed-0/study.yaml", folder, "--seeds", "2", "--resume") == 0
    assert "1 of 2 runs were already done" in capsys.readouterr().err
    after = read(folder)["arms"][0]["runs"][0]["metrics"]
    assert {name: after[name] for name in before} == before and "within_site_auc" in after


def test_further_seeds_keep_the_stored_values_where_the_users_file_is_silent(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/v1/comparison", tmp_path / "out")
    (tmp_path / "silent.yaml").write_text("method: bn_scaffold\nrounds: 2")
    words = ["--methods", "bn_scaffold,fedavg", "--seeds", "2", "--set", "fedavg:local.steps=1", "--resume"]
    assert compare(tmp_path / "silent.yaml", folder, *words) == 0
    first, second = (load_study(folder / f"runs/bn_scaffold/seed-{seed}/study.yaml") for seed in (0, 1))
    assert second.identity() == first.identity() | {"seed": 1}
    added = load_study(folder / "runs/fedavg/seed-0/study.yaml")
    assert (added.local.clip, added.evaluation.select_by, read(folder)["metric"]) == (None, *["accuracy"] * 2)


def test_the_digest_follows_labels_splits_sites_and_weights_but_not_the_seed(tmp_path):
    write_digit_sites(tmp_path, ["all"], every=30)
    site, sheet, weights = tmp_path / "all.yaml", tmp_path / "all/labels.csv", tmp_path / "w.safetensors"
    header, *rows = sheet.read_text().splitlines()
    sheet.write_text("\n".join([f"{header},ward", *(f"{row},{'ab'[n % 2]}" for n, row in enumerate(rows))]))
    weights.write_bytes(b"one")
    simulate = f"{{data: {{kind: sheet, path: '{site}'}}, partition: {{kind: column, column: ward}}}}"
    (tmp_path / "study.yaml").write_text(f"simulate: {simulate}\nmodel: {{pretrained: '{weights}'}}")

    def digest(*overrides):
        return Inputs().digest(load_study(tmp_path / "study.yaml", overrides))

    seen = [digest()]
    assert digest("seed=5", "method.name=fedavg") == seen[0]
    for path, old, new in [
        (sheet, "person-0000,0,a", "person-0000,1,a"),
        (sheet, "person-0000,1,a", "person-0000,1,b"),
        (site, "images:", "shares: {test: 0.4}\nimages:"),
        (weights, "one", "two"),
    ]:
        path.write_text(path.read_text().replace(old, new))
        assert digest() not in seen, new
        seen.append(digest())


def test_earlier_results_are_never_overwritten(study, earlier, capsys):
    before = read(earlier)
    assert compare(study, earlier, "--methods", "fedavg", "--seeds", "1", "--resume") == 0
    (kept,) = earlier.glob("comparison.*.json")
    assert json.loads(kept.read_text()) == before

    before = read(earlier)
    assert compare(study, earlier, "--seeds", "1") == 0
    (moved,) = earlier.parent.glob("out.*")
    assert str(moved) in capsys.readouterr().err
    assert read(moved) == before


def test_a_folder_that_is_in_use_or_holds_other_files_is_refused(study, tmp_path, capsys):
    (tmp_path / "thesis.tex").touch()
    assert compare(study, tmp_path) == 2
    assert "not a comparison's" in capsys.readouterr().err
    with claim(tmp_path / "out", False, print, "comparison"):
        assert compare(study, tmp_path / "out") == 2
    assert "Another comparison" in capsys.readouterr().err


def test_a_failed_run_spares_the_others_and_is_tried_again(study, tmp_path):
    folder, words = tmp_path / "out", ["--methods", "fedavg,scaffold", "--seeds", "1", "--resume"]
    assert compare(study, folder, "--methods", "a=fedavg", "--seeds", "1") == 0
    obstacle = folder / "runs/fedavg/seed-0"
    obstacle.parent.mkdir()
    obstacle.touch()
    assert compare(study, folder, *words) == 1
    assert [arm["runs"][0]["status"] for arm in read(folder)["arms"]] == ["failed", "finished"]
    assert "is a file" in (folder / "report.html").read_text()
    obstacle.unlink()
    assert compare(study, folder, *words) == 0


def test_workers_change_no_result_end_on_an_interrupt_and_leave_checkpoints(study, finished, tmp_path):
    folder = tmp_path / "out"
    # A worker has finished one of the first two before it takes the slow one.
    words = ["--methods", "fedavg,scaffold,slow=fedavg", "--seeds", "1"]
    for change in ("rounds=25", "evaluation.every=0", "simulate.checkpoint_seconds=0"):
        words += ["--set", f"slow:{change}"]
    # A test run in the background inherits an ignored SIGINT.
    program = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "from silonorm.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "compare", str(study), "--out", str(folder), "--workers", "2"]
    with subprocess.Popen([*command, *words]) as process:
        while process.poll() is None and not list(folder.glob("runs/slow/*/checkpoint/round-0000*[2-9].*")):
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert len(workers) == 2
    assert not any(worker.is_running() for worker in workers)
    assert read(folder)["status"] == "unfinished"

    assert compare(study, folder, *words, "--resume") == 0
    *quick, slow = (arm["runs"][0] for arm in read(folder)["arms"])
    assert [run["metrics"] for run in quick] == [
        arm["runs"][0]["metrics"] for arm in read(finished)["arms"][:2]
    ]
    assert slow["rounds_completed"] == 25


def test_a_plan_crosses_methods_settings_and_seeds(study):
    plan = design_of(
        study,
        ["fedavg", "gn=fedavg", "centralized"],
        seeds=2,
        overrides=["gn:model.norm=group", "gn:rounds=7", "rounds=5", "seed=10"],
        sweeps=["simulate.partition.sizes=[1, 2],equal"],
        tunes=["gn:local.lr=0.1, 0.2"],
    )
    assert (plan.baseline, plan.seeds, len(plan.arms)) == ("centralized", [10, 11], 2 + 4 + 2)
    assert len({run.folder for run in plan.runs}) == 16
    assert {
        (run.arm.name, run.study.model.norm, run.study.rounds, run.study.local.lr) for run in plan.runs
    } == {
        ("fedavg", "batch", 5, 0.05),
        ("gn", "group", 7, 0.1),
        ("gn", "group", 7, 0.2),
        ("centralized", "batch", 5, 0.05),
    }
    assert plan.runs[0].study.simulate.partition.sizes == (1, 2)


@pytest.mark.parametrize(
    ("content", "methods", "overrides", "expected"),
    [
        ("method: lockstep", ["fedavg", "lockstep"], [], ("reference", "muon", 0.0077)),
        ("method: lockstep", ["fedavg"], [], ("batch", "sgd", 0.05)),
        ("method: fedavg", ["gn=fedavg"], ["gn:model.norm=group", "gn:local.lr=0.2"], ("group", "sgd", 0.2)),
        ("method: lockstep", ["lockstep"], ["lockstep:local.lr=0.01"], ("reference", "adamw", 0.01)),
    ],
)
def test_a_baseline_has_the_optimiser_and_normaliser_of_its_method(
    tmp_path, content, methods, overrides, expected
):
    (path := tmp_path / "study.yaml").write_text(content)
    methods, overrides = (
        [*methods, "centralized", "local_only", "own=centralized"],
        [*overrides, "own:local.lr=0.7"],
    )
    studies = [run.study for run in design_of(path, methods, seeds=1, overrides=overrides).runs]
    found = [(study.model.norm, study.local.optimizer, study.local.lr) for study in studies[-3:]]
    assert found == [expected, expected, (*expected[:2], 0.7)]


def test_the_page_says_what_each_row_had_only_where_they_differ(study, tmp_path, finished):
    words = [
        "--methods",
        "fedavg,gn=fedavg",
        "--set",
        "gn:model.norm=group",
        "--seeds",
        "1",
        "--set",
        "rounds=1",
    ]
    assert compare(study, tmp_path / "out", *words) == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "<td>gn</td><td>group normalisation</td><td>SGD (learning rate 0.05" in page
    assert "The rows differ in optimiser or normalisation" in page
    assert "The rows differ" not in (finished / "report.html").read_text()


def test_sites_are_listed_in_natural_order(study, tmp_path):
    changes = ["rounds=1", "simulate.sites=10", "simulate.partition.kind=iid", "simulate.data.limit=400"]
    changes += ["evaluation.every=0", "evaluation.replicates=0", "local.steps=1"]
    found = silonorm.compare(
        study, ["fedavg", "local_only"], seeds=1, overrides=changes, out=tmp_path / "out"
    )
    listed = [record["site"] for record in found["joining"]]
    assert listed == [f"site-{number}" for number in range(1, 11)]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"methods": ["fedavgg"]}, "Did you mean 'fedavg'"),
        ({"methods": ["fedavg", "fedavg"]}, "twice"),
        ({"methods": ["fedavg", ""]}, "Give METHOD or NAME=METHOD"),
        ({"methods": ["../up=fedavg"]}, "Give METHOD or NAME=METHOD"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 10**12}, "limit of 2,000 runs"),
        ({"sweeps": [f"k{key}=1,2,3,4,5,6,7,8,9" for key in range(30)]}, "limit of 2,000 runs"),
        ({"baseline": "fedtan"}, "not compared"),
        ({"overrides": ["fedtan:rounds=1"]}, "not compared"),
        ({"overrides": ["rounds"]}, "should be KEY=VALUE"),
        ({"overrides": ["method.name=fedavg"]}, "Use --methods"),
        ({"sweeps": ["seed=1,2"]}, "same in every row"),
        ({"sweeps": ["rounds=1,,2"]}, "empty or repeated"),
        ({"sweeps": ["rounds=1", "rounds=2"]}, "twice"),
        ({"tune_from": ["rounds=3"]}, "not among the values that --tune gives"),
        ({"tunes": ["rounds=1,2"], "tune_from": ["rounds=3"]}, "not among the values that --tune gives"),
        ({"tune_seeds": 1}, "--tune-seeds goes with --tune"),
        ({"tunes": ["rounds=3,4"], "tune_seeds": 9}, "from 1 to --seeds"),
        ({"sweeps": ["rounds=1,2"], "tunes": ["rounds=3,4"]}, "both --sweep and --tune"),
        ({"sweeps": ["local.lr=0.1,-1"]}, "For bn_scaffold local.lr=-1: .*greater than 0"),
        ({"tunes": ["local.lr=0.1,1"], "overrides": ["evaluation.every=0"]}, "chooses on validation"),
        (
            {"methods": ["bn_scaffold", "fedavg"], "overrides": ["method.correction=additive"]},
            "For fedavg: .*NAME:KEY",
        ),
        ({"methods": ["centralized"], "overrides": ["simulate=null", "sites=[a, b]"]}, "needs `simulate:`"),
    ],
)
def test_a_bad_request_is_refused_before_any_run(study, tmp_path, request_, message):
    with pytest.raises(ConfigError, match=message):
        silonorm.compare(study, out=tmp_path / "out", **request_)
    assert not (tmp_path / "out").exists()


def test_omp_num_threads_is_the_core_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert available_cores() == 7
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    assert 1 <= available_cores() <= os.cpu_count()
