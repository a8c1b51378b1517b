"""Noise images at two sites that differ in brightness and in their share of cancers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import silonorm
from silonorm.core.files import write_json
from silonorm.reports.comparison import comparison_answer, comparison_tables
from silonorm.reports.console import closing_table
from silonorm.reports.published import published
from silonorm.reports.tables import shortcut
from silonorm.results.comparison import Arm, Comparison, compare_arms, outcome_of, read_comparison
from silonorm.results.schema import Results, RunFolder, read_summary, site_only_auc
from silonorm.tasks.metrics import ALL_METRICS, WITHIN_SITE, summarise

STUDY = """
sites: [screening, referral]
classes: [benign, malignant]
model: small_cnn
rounds: 6
local: {steps: 5, warmup_rounds: 0, clip: null}
evaluation: {select_by: auc, every: 3, replicates: 50}
"""
RELEASED = Path(__file__).parents[1] / "formats/v1/comparison"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("shortcut"), np.random.default_rng(0)
    for site, brightness, cancers in (("screening", 70, 20), ("referral", 150, 140)):
        (root / site).mkdir()
        rows = ["image,patient_id,label"]
        for index in range(200):
            pixels = rng.normal(brightness, 25, (16, 16)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / site / f"{index}.png")
            rows.append(f"{index}.png,{site}{index},{'malignant' if index < cancers else 'benign'}")
        (root / f"{site}.csv").write_text("\n".join(rows))
        (root / f"{site}.yaml").write_text(
            f"images: {site}\nlabels: {site}.csv\ncache: cache\nshares: {{validation: 0.2, test: 0.4}}\n"
        )
    (root / "study.yaml").write_text(STUDY)
    silonorm.run(root / "study.yaml", engine="local", site_configs=root, out=root / "run")
    return RunFolder(root / "run")


def rows_of(root, folder, names):
    arms = (Arm(name=name, method=name, fixed={}, swept={}, tuned={}) for name in names)
    return compare_arms(
        root, [(arm, [outcome_of(root, folder, 0)]) for arm in arms], ALL_METRICS, "auc", names[0]
    )


def test_only_the_pooled_auc_is_above_chance(run):
    pooled, within = (run.results.metrics[name]["ci95"] for name in ("auc", "within_site_auc"))
    assert within[0] < 0.5 < min(within[1], pooled[0] - 0.1)
    kept = run.rounds[run.results.selected_round - 1]["validation"]
    assert kept["within_site_auc"] == run.results.validation["within_site_auc"]["value"]


@pytest.mark.parametrize("select_by", ["auc", "accuracy"])
def test_the_within_site_auc_leads_the_report(run, tmp_path, select_by):
    folder = shutil.copytree(run.path, tmp_path / "run")
    summary = read_summary(folder)
    assert summary.pop("warning").startswith("The model has learnt nothing but to tell the sites apart")
    summary["setup"]["evaluation"]["select_by"] = select_by
    write_json(folder / "summary.json", summary)
    page, metrics = silonorm.report(folder).read_text(), run.results.metrics
    assert f"test AUC (within sites) of {metrics['within_site_auc']['value']:.3f}.</h1>" in page
    assert f"Pooled: {metrics['auc']['value']:.3f}" in page


def test_the_console_leads_with_it_and_shows_the_cautions(run):
    summary = read_summary(run.path) | {"warning": None}
    text = closing_table(summary, run.path)
    first, second = text.splitlines()[3:5]
    assert first.startswith("within sites") and second.startswith("all sites")
    assert f"{run.results.metrics['within_site_auc']['value']:.3f}" in first
    assert "class mixes differ" in text
    # That one would set a threshold of its own on the test data.
    assert "sensitivity on the ROC curve" not in text
    few = run.results.metrics["within_site_auc"] | {"caution": "Take care."}
    cautioned = summary | {"metrics": run.results.metrics | {"within_site_auc": few}}
    assert "] Take care." in closing_table(cautioned, run.path)


def test_a_comparison_ranks_by_it_and_says_so_where_it_cannot(run):
    rows = rows_of(run.path.parent, "run", "m")
    comparison = Comparison(name="", metric="auc", baseline="m", seeds=[0], tuning_seeds=[0], arms=rows)
    within = f"{run.results.metrics['within_site_auc']['value']:.3f}"
    assert comparison_answer(comparison)[0] == f"m reaches a test AUC (within sites) of {within}."
    assert comparison_tables(comparison)[0].rows[0][3].startswith(within)

    comparison = read_comparison(RELEASED).model_copy(update={"metric": "auc"})
    assert "The pooled one also rewards recognising the site." in " ".join(comparison_answer(comparison))


def test_a_summary_without_within_site_figures_gets_them_from_its_counts(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    metrics = {name: entry for name, entry in run.results.metrics.items() if name not in WITHIN_SITE.values()}
    earlier = {
        key: value for key, value in read_summary(folder).items() if key not in ("task", "setup", "kept")
    }
    write_json(folder / "summary.json", earlier | {"metrics": metrics})
    assert RunFolder(folder).results.metrics == run.results.metrics


def test_a_released_run_is_compared_by_the_within_site_auc():
    first, second = rows_of(RELEASED, "runs/bn_scaffold/seed-0", "ab")
    assert first.metrics["within_site_auc"]["seeds"] == 1
    assert second.difference["metrics"]["within_site_auc"]["value"] == 0


def test_a_released_shared_model_has_the_same_figures_across_sites():
    run = RunFolder(RELEASED / "runs/bn_scaffold/seed-0")
    across = summarise(run.cross_site_counts, run.results.classes, run.results.loaded_task.evaluation)
    for metrics in (across, run.results.cross_site):
        assert metrics["within_site_auc"] == run.results.metrics["within_site_auc"]


def test_what_the_site_alone_earns_is_scikit_learns_auc_of_its_class_shares():
    counts = np.array([[50, 5, 0], [10, 30, 7], [3, 3, 20]])
    sites, labels = np.divmod(np.repeat(np.arange(9), counts.ravel()), 3)
    shares = counts / counts.sum(axis=1, keepdims=True)
    assert site_only_auc(counts) == pytest.approx(roc_auc_score(labels, shares[sites], multi_class="ovr"))


@pytest.mark.parametrize(
    ("mixes", "differ"),
    [
        ([[70, 30], [138, 62]], False),
        ([[70, 30]], False),
        ([[70, 30], [0, 0]], False),
        ([[995, 5], [980, 20]], True),
    ],
)
def test_when_class_mixes_count_as_different(mixes, differ):
    sites = {
        str(index): {"class_counts": {"train": mix}, "sizes": {"train": sum(mix)}}
        for index, mix in enumerate(mixes)
    }
    results = Results(status="finished", method="fedavg", classes=["benign", "malignant"], sites=sites)
    assert bool(shortcut(published(results))) == differ
