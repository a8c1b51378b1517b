"""The commands on the results pages start, and the pages say what the committed results do."""

import json
import re
import runpy
import sys

import pytest
import torch
from benchmarks import runner, tables

from silonorm.study import load_study
from support import ROOT

# A study that names a class in its script has imported the script before.
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")

BENCHMARKS = ROOT / "benchmarks"
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
COMMANDS = sorted(set(re.findall(r"python -m benchmarks\.(\w+)\.run((?: \w+)*)", TEXT)))
# The parts that run here. They pass through all of their script's code, but for those that start FLARE.
QUICK_PARTS = {
    "check": ["names", "headers"],
    "few_rounds": ["chest_xrays"],
    "gradient_clip": ["mammograms"],
    "intervals": ["coverage", "differences", "at_threshold", "binning"],
    "label_skew": ["ten_steps"],
    "many_clients": ["unequal"],
    "personalisation": ["cifar10"],
    "pooled_gap": ["mnist"],
    "privacy": ["ultrasound", "secure_sum"],
    "real_sites": ["ultrasound"],
    "segmentation": ["hippocampus"],
    "shortcut": ["corner"],
    "speed": ["step"],
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture
def start(monkeypatch):
    def as_a_command(experiment, *words):
        monkeypatch.setattr(sys, "argv", ["run.py", *map(str, words)])
        runpy.run_module(f"benchmarks.{experiment}.run", run_name="__main__")

    threads = torch.get_num_threads()
    yield as_a_command
    torch.set_num_threads(threads)


def assert_same_shape(ours, committed, where):
    """Either may lack a figure: a quick run has no spread, and a published table left some out."""
    if isinstance(ours, dict) and isinstance(committed, dict):
        assert list(ours) == list(committed), where
        for key in ours:
            assert_same_shape(ours[key], committed[key], f"{where}: {key}")
    elif ours is not None and committed is not None:
        assert isinstance(ours, dict) == isinstance(committed, dict), where


def test_every_experiment_has_a_documented_command():
    assert {name for name, _ in COMMANDS} == {path.parent.name for path in BENCHMARKS.glob("*/run.py")}


@pytest.mark.parametrize(("experiment", "parts"), COMMANDS)
def test_a_documented_command_names_parts_that_have_results(experiment, parts, start, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        start(experiment, "nothing")
    known = capsys.readouterr().err.partition("choose from ")[2].strip().split(", ")
    assert set(parts.split()) <= set(known) == set(tables.read_results(experiment))


@pytest.mark.parametrize(("experiment", "parts"), QUICK_PARTS.items())
def test_a_quick_run_writes_results_in_the_committed_shape(experiment, parts, start, out):
    committed = tables.read_results(experiment)
    turns = ["--turns", 1] if experiment == "speed" else []
    start(experiment, *parts, "--quick", "--workers", 1, "--out", out, *turns)
    written = runner.read(out / "quick" / experiment / "results.json")
    assert list(written) == parts
    for part, table in written.items():
        assert table["rows"] and table["measured"]["carried_over"] is None
        assert_same_shape(table["measured"], committed[part]["measured"], part)
        for name, row in table["rows"].items():
            assert_same_shape(row, committed[part]["rows"][name], f"{part}: {name}")
    assert tables.read_results(experiment) == committed


def test_missing_data_are_named(start, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)nowhere.breast_ultrasound.*tested\.md"):
        start("real_sites", "ultrasound", "--data", tmp_path / "nowhere", "--out", tmp_path)


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_each_study_file_loads(path):
    assert load_study(path).site_names


@pytest.mark.parametrize("method", ["fedmix", "fedadp", "fedgkt"])
def test_the_fedmix_authors_setting_ships(method):
    study = load_study(BENCHMARKS / "many_clients" / f"full_size_{method}.yaml")
    assert (study.method.name, study.model.name, study.sites_per_round) == (method, "resnet50", 10)
    assert (len(study.site_names), study.rounds, study.local.epochs) == (100, 50, 5)


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_no_page_is_stale(page):
    assert page.read_text(encoding="utf-8") == tables.rewritten(page), "run: python -m benchmarks.tables"


def test_each_table_stands_once():
    assert sorted(name for _, name, _ in tables.BLOCK.findall(TEXT)) == sorted(tables.TABLES)


def test_the_picture_is_drawn_from_the_results(tmp_path):
    tables.draw_picture(tmp_path / "new.svg")
    new, kept = (path.read_text(encoding="utf-8") for path in (tmp_path / "new.svg", tables.PICTURE))
    words = re.compile(r">([^<>]+)</text>")
    assert "rank 8" in words.findall(new)
    assert words.findall(new) == words.findall(kept)


def test_a_search_is_stored_and_its_runs_are_not_repeated(tmp_path, monkeypatch):
    study = tmp_path / "study.yaml"
    study.write_text("{rounds: 3, local: {steps: 4, warmup_rounds: 0}, simulate: {data: {limit: 200}}}")
    rates = runner.Axis("local.lr", 1e-6, (1e-6, 0.03))
    arms = {
        "ours": runner.Arm({"method": "centralized"}, [runner.Search({"local.optimizer": "sgd"}, [rates])])
    }

    def part(bench):
        chosen = bench.tune(study, arms)
        (run,) = bench.repeat(study, chosen, [{}])["ours"]
        return {"ours": {"rate": chosen["ours"]["local.lr"], "accuracy": runner.values([run])[0]}}

    def results():
        runner.main(str(tmp_path / "run.py"), None, {"part": part})
        return json.loads((tmp_path / "results.json").read_text())["part"]["rows"]

    monkeypatch.setattr(sys, "argv", ["run.py", "--workers", "1", "--out", str(tmp_path / "out")])
    first = results()
    scores = runner.read(tmp_path / "tuning.json")["part"]["rows"]["ours"]
    assert scores["local.optimizer=sgd local.lr=0.03"] > scores["local.optimizer=sgd local.lr=1e-06"]
    assert first["ours"]["rate"] == "0.03"
    for name in ("run", "compare"):
        monkeypatch.setattr(f"silonorm.{name}", pytest.fail)
    assert results() == first
