"""Several labels for each image, some of them unknown."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import silonorm
from hospital_exports import Export, messages
from scans import SITES, own_test_scores, rows_of, study_of, write_sites
from silonorm.cli.main import main
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site
from silonorm.federation.local import run_locally
from silonorm.tasks.metrics import EvaluationSettings
from silonorm.tasks.multilabel import Multilabel


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Site b has no column `bright`, and c leaves a third of `box` blank."""
    folder = write_sites(tmp_path_factory.mktemp("sites"))
    for name in "bc":
        sheet = folder / name / "labels.csv"
        rows = rows_of(sheet.read_text())
        for number, row in enumerate(rows):
            if name == "b":
                del row["bright"]
            elif number % 3 == 1:
                row["box"] = ""
        sheet.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
    return folder


def test_an_unknown_label_adds_nothing_to_the_loss():
    logits = torch.tensor([[0.0, 9], [math.log(3), -9]], requires_grad=True)
    loss = Multilabel(EvaluationSettings()).loss()(logits, torch.tensor([[1, math.nan], [0, math.nan]]))
    loss.backward()
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 4)
    assert logits.grad.ravel().tolist() == pytest.approx([-0.5 / 4, 0, 0.75 / 4, 0])


def test_answers_are_read_as_people_write_them(tmp_path):
    export, answers = Export(tmp_path), ["1", "Yes", "TRUE", "1.0", "0", " no ", "", "N/A", "-1", "perhaps"]
    for number in range(10):
        export.add(f"{number}.png")
    export.write_sheet(
        [[f"{n}.png", n, each, n % 2] for n, each in enumerate(answers)],
        ["image", "patient_id", "Mass ", "calc"],
    )
    export.configure(columns={"labels": {"mass": "mass", "calcification": "calc"}}, ignore=[-1])
    found = check_site(export.site_file, DataSpec())
    assert [problem.summary for problem in found.errors] == ["1 value that is neither yes nor no"]
    assert "'perhaps'" in messages(found)
    assert found.counts() == {"mass": 4, "calcification": 5}
    assert np.array_equal(found.targets.pixels[:, 0], [1] * 4 + [0] * 2 + [math.nan] * 4, equal_nan=True)


def read(folder, header, cells, classes, /, **site):
    """The check, and each row's answers, with `?` for an unknown one."""
    export = Export(folder)
    rows = [[f"{n:02}.png", n, *([each] if isinstance(each, str) else each)] for n, each in enumerate(cells)]
    for row in rows:
        export.add(row[0])
    export.write_sheet(rows, ["image", "patient_id", *header])
    export.configure(**site)
    found = check_site(export.site_file, DataSpec(classes=classes, task="multilabel"))
    answers = [
        "".join("?" if math.isnan(each) else f"{each:.0f}" for each in row) for row in found.targets.pixels
    ]
    return found, answers


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("classes", "header"),
    [
        (("ER+", "ER-"), ("er +", "ER–")),
        (("ER+/PR-", "ER-/PR+"), ("ER+ / PR-", "ER- / PR+")),
        (("<50", ">50"), ("< 50", "> 50")),
        (("1.5 cm", "15 cm"), ("1.5cm", "15cm")),
        (("4a", "4A"), ("4a", "4A")),
        (("HER2+", "HER2-"), ("HER2", "HER2-")),
    ],
)
def test_labels_that_differ_by_a_mark_are_each_read_from_their_own_column(tmp_path, classes, header, named):
    site = {"columns": {"labels": list(classes[::-1])}} if named else {}
    found, answers = read(tmp_path, header[::-1], [["0", "1"], ["1", "0"], ["1", ""]], classes, **site)
    assert (found.errors, answers) == ([], ["10", "01", "?1"])


def test_a_column_serves_no_label_of_the_other_sign_nor_two_labels(tmp_path):
    assert read(tmp_path / "a", ["ER"], ["1", "0"], ("ER+", "ER-"))[1] == ["1?", "0?"]
    found, _ = read(tmp_path / "b", ["4a"], ["1", "0"], ("4a", "4A"))
    assert [error.summary for error in found.errors] == ["1 column that several labels fit"]


def test_a_minus_is_no_beside_a_plus_and_otherwise_a_blank(tmp_path):
    assert read(tmp_path / "a", ["a", "b"], [["+", "-"], ["–", ""]], ("a", "b"))[1] == ["10", "0?"]
    assert read(tmp_path / "b", ["a", "b"], [["1", "-"], ["0", "1"]], ("a", "b"))[1] == ["1?", "01"]


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ({"ignore": [-1]}, ["1??", "?0?"]),
        ({"ignore": [-1], "blank": {"label": "no"}}, ["10?", "?0?", "00?", "?0?"]),
        ({"answers": {"yes": [-1]}, "blank": {"label": 0}}, ["10?", "10?", "00?", "?0?"]),
    ],
)
def test_a_site_says_what_its_blanks_and_uncertain_answers_mean(tmp_path, site, expected):
    cells = [["1.000e+00", ""], ["−1.0", "0E-01"], ["", ""], ["#REF!", "NaN"]]
    found, answers = read(tmp_path, ["Edema", "Fracture"], cells, ("edema", "fracture", "no column"), **site)
    assert (found.errors, answers) == ([], expected)


FINDINGS = ("Edema", "Pleural thickening", "Nodule/Mass")


@pytest.mark.parametrize("key", ["label", "labels"])
@pytest.mark.parametrize("join", ["|".join, ", ".join, ";".join, "\n".join, " + ".join, str])
def test_findings_may_be_listed_in_one_cell(tmp_path, join, key):
    listed = [["EDEMA", "Pleural_Thickening"], ["No Finding"], ["Hernia", "Nodule/Mass"], ["Oedema"]]
    site = {"columns": {key: "Finding Labels"}, "classes": {"edema": ["oedema"]}}
    found, answers = read(tmp_path, ["Finding Labels"], [*map(join, listed), "", "Pending"], FINDINGS, **site)
    assert (found.errors, answers) == ([], ["110", "000", "001", "100"])
    assert "does not ask for, passed over: 'Hernia' (row" in messages(found)


@pytest.mark.parametrize("finding", ["Edma", "no edema", "Edema?Hernia", "Nodule"])
def test_a_finding_that_is_nearly_a_label_is_not_taken_for_its_absence(tmp_path, finding):
    found, _ = read(tmp_path, ["label"], ["Edema", finding], FINDINGS)
    assert found.errors[0].summary == "1 finding named nearly as one of the labels"


def test_a_column_that_names_no_label_does_not_make_all_absent(tmp_path):
    found, _ = read(tmp_path, ["label"], ["benign", "malignant"], FINDINGS)
    assert found.errors[0].summary == "3 labels that the column of findings never names"


def test_a_sheet_without_any_labels_column_is_told_both_ways_to_name_one(tmp_path):
    found, _ = read(tmp_path, ["Finding Labels"], ["Edema", "No Finding"], FINDINGS)
    assert "`columns.label` the one that lists" in messages(found) and len(found.problems) == 1


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("Mass", ["1", "0", "1"]), ("label", ["yes", "no", "y"]), ("label", ["mass", "none", "Mass"])],
)
def test_one_label_alone_is_read(tmp_path, heading, cells):
    found, answers = read(tmp_path, [heading], cells, ("mass",))
    assert (found.errors, answers) == ([], ["1", "0", "1"])
    assert "class only" not in messages(found)


def test_each_labels_figures_are_scikit_learns_on_the_images_for_which_it_is_known(sites, tmp_path, capsys):
    run, study = (
        tmp_path / "run",
        study_of("multilabel", rounds=20, evaluation={"every": 20, "replicates": 50}),
    )
    summary = run_locally(study, run, site_configs=sites)
    sheets = {
        (name, row["image"]): row
        for name in SITES
        for row in rows_of((sites / name / "labels.csv").read_text())
    }
    scores = {(name, row["image"]): row for name in SITES for row in own_test_scores(run, name)}
    for metric, theirs in (
        ("auc", roc_auc_score),
        ("average_precision", average_precision_score),
        ("brier", brier_score_loss),
    ):
        expected = []
        for label, count in (("box", 32), ("bright", 24)):
            known = [
                (int(sheets[key][label]), float(row[f"p_{label}"]))
                for key, row in scores.items()
                if sheets[key].get(label)
            ]
            assert len(known) == count
            expected.append(theirs(*zip(*known, strict=True)))
        ours = summary["metrics"][metric]
        assert [each["value"] for each in ours["by_class"].values()] == pytest.approx(expected, abs=0.005)
        assert ours["value"] == pytest.approx(np.mean(expected), abs=0.005)
    assert summary["sites"]["b"]["metrics"]["auc"]["by_class"]["bright"]["value"] is None
    assert "bright" in silonorm.report(run).read_text()

    image = sites / "a/images/scan5.png"
    assert main(["predict", str(run), str(image)]) == 0
    [predicted], expected = (
        rows_of(capsys.readouterr().out),
        [float(scores["a", image.name][f"p_{n}"]) for n in study.classes],
    )
    assert [float(predicted[f"p_{name}"]) for name in study.classes] == pytest.approx(expected, abs=1e-4)
    session = onnxruntime.InferenceSession(silonorm.export(run, tmp_path / "model.onnx", format="onnx"))
    assert session.run(None, {"images": silonorm.preprocess(image, run)[None]})[0][0] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("method", ["bn_scaffold", "fedbps"])
def test_a_method_with_local_steps_learns_each_label(method, tmp_path):
    sites = write_sites(tmp_path / "sites", count=100)
    local = {"steps": 10, "batch_size": 10, "optimizer": "sgd", "lr": 0.1, "warmup_rounds": 0}
    study = study_of("multilabel", method, sites=["a", "c"], rounds=5, local=local)
    metrics = run_locally(study, tmp_path / "run", site_configs=sites)["metrics"]
    assert min(each["value"] for each in metrics["auc"]["by_class"].values()) > 0.85
    # Knowing only how common the labels are would give about 0.2.
    assert metrics["brier"]["value"] < 0.1
