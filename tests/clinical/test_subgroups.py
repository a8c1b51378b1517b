"""Subgroups and the cohort's table: how values are read, and what of them may leave a site."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import silonorm
from hospital_exports import Export, dicom, found, noise
from silonorm.cli.main import main
from silonorm.data.case import CaseSettings, DataSpec, standard_value
from silonorm.data.check.inspection import check_site
from silonorm.data.site_file import read_site_file
from silonorm.federation.messages import summable
from silonorm.federation.site.evaluate import cells

STUDY = """
sites: [north, south, west]
classes: [benign, malignant]
model: small_cnn
rounds: 2
local: {steps: 2, batch_size: 8}
evaluation: {replicates: 40, subgroups: [age, Density, Reader, Surname, PatientName, StudyDate]}
"""
MARKUP = "=<b>x</b>"


def write_sites(folder, **keys):
    """40 patients a site. Only west has density D, and only one patient is 85 or was read by Dr Rare."""
    for site in ("north", "south", "west"):
        export, rows = Export(folder / site), []
        for number in range(40):
            name, age = f"{number}", 85 if number == 0 else 45 + 10 * (number % 2)
            tags = {
                "PatientName": "Smith^Jane",
                "PatientBirthDate": f"{2020 - age}0101",
                "StudyDate": "20200601",
            }
            export.add(name, dicom(noise([number, len(site), ord(site[0])]), bits=8, modality="OT", **tags))
            density = "ABCD"[number % (4 if site == "west" else 3)]
            reader, surname = (
                "Dr Rare" if number == 0 else MARKUP,
                "Smith" if number < 6 else f"Jones{number}",
            )
            rows.append(
                [name, f"id{number}", ["benign", "malignant"][number % 5 < 2], density, reader, surname]
            )
        export.write_sheet(rows, ["image", "patient_id", "label", "Breast density", "Reader", "Surname"])
        content = {"images": f"{site}/images", "labels": f"{site}/labels.csv", "shares": {"test": 0.6}}
        policy = {"subgroups": "age, density, vendor, Reader, Surname, PatientName, StudyDate"}
        (folder / f"{site}.yaml").write_text(json.dumps(content | {"policy": policy | keys.get(site, {})}))
    (folder / "study.yaml").write_text(STUDY)


def run(folder, name, *overrides):
    options = {"engine": "local", "site_configs": folder, "out": folder / name, "overrides": overrides}
    return silonorm.run(folder / "study.yaml", **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "Age",
            {"39": "<40", "40.0": "40–49", "49,9": "40–49", "054Y": "50–59", "70 years": "70+", "90+": "70+"},
        ),
        ("PatientAge", {"006M": "<40", "000Y": None, "1954": None, "N/A": "", "fifty": None}),
        ("density", {"a": "A", "2": "B", "III": "C", "ACR d": "D", "DENSITY C": "C", "4.0": "D", "E": None}),
        (
            "ACR",
            {"Heterogeneously dense": "C", "B - scattered": "B", "almost entirely fatty": "A", "0": None},
        ),
        ("vendor", {"HOLOGIC, Inc.": "Hologic", "GE MEDICAL SYSTEMS": "GE", "Genoray": "genoray"}),
        ("Recall", {" YES ": "yes", "1.0": "1", "unknown": ""}),
    ],
)
def test_values_are_spelled_one_way(name, values):
    assert {text: standard_value(name, text, (40, 50, 60, 70)) for text in values} == values


def test_a_study_cannot_use_subgroups_to_ask_for_names_or_rare_values(tmp_path):
    write_sites(tmp_path, south={"subgroups": "age, density"})
    summary = run(tmp_path, "run")
    assert {name: [*values] for name, values in summary["subgroups"].items()} == {
        "age": ["40–49", "50–59", "other"],
        "Density": ["A", "B", "C", "D"],
        "Reader": [MARKUP, "other"],
        "Surname": [],
        "PatientName": [],
        "StudyDate": [],
    }
    assert (
        sum(each["accuracy"]["images"] for each in summary["subgroups"]["age"].values())
        == (summary["metrics"]["accuracy"]["images"])
    )
    page = (tmp_path / "run/report.html").read_text()
    assert "The subgroups by Reader leave out south" in page
    assert MARKUP not in page
    sent = "".join(path.read_text() for path in tmp_path.glob("run/sites/*/sent.jsonl")).lower()
    assert "density" in sent
    assert not [word for word in ("smith", "jones", "rare", "20200601", "70+") if word in sent]
    assert f"'{MARKUP}" in (tmp_path / "run/sites/north/scores.csv").read_text()
    assert (tmp_path / "run/sites/north/scores.csv").stat().st_mode & 0o077 == 0

    cases = CaseSettings(subgroups="Surname, PatientName")
    site_file = read_site_file(tmp_path / "north.yaml")
    assert {
        "1 subgroup with over 30 values, left out",
        "1 subgroup that neither sheet nor headers give, left out",
    } <= set(found(check_site(site_file, DataSpec(evaluation=cases))))


def test_hidden_counts_give_the_same_subgroups_but_none_that_would_single_out_a_site(tmp_path):
    write_sites(tmp_path)
    keys = "evaluation.subgroups=[density, age]", "evaluation.every=0"
    plain = run(tmp_path, "plain", *keys, "privacy={secure: true}")["subgroups"]
    hidden = run(tmp_path, "hidden", *keys, "privacy={secure: true, hide_counts: true}")["subgroups"]
    # With C, the total less A, B and C would be west's D.
    assert hidden == {"age": plain["age"], "density": {value: plain["density"][value] for value in "AB"}}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sets(st.sampled_from("ABCD"), min_size=1), min_size=3, max_size=4))
def test_every_summed_subgroup_and_the_rest_span_all_sites(by_site):
    summed = {value for _, value in summable([[("density", value) for value in own] for own in by_site])}
    assert all(summed <= own for own in by_site)
    assert len({bool(own - summed) for own in by_site}) == 1


def test_many_exams_of_few_patients_are_a_small_cell():
    assert cells(["a"] * 9 + ["b"] * 9, np.array([0, 1, 2] * 3 + [*range(3, 12)]), 5) == {
        "a": "few",
        "b": "hidden",
    }


def test_the_cohorts_table_keeps_each_sites_limit_and_warns_only_if_the_site_predicts(tmp_path, capsys):
    write_sites(tmp_path, west={"min_cell": 17})
    words = [
        "cohort",
        str(tmp_path / "study.yaml"),
        "--site-configs",
        str(tmp_path),
        "--out",
        str(tmp_path / "out"),
    ]
    assert main([*words, "--set", "evaluation.subgroups=[Reader]"]) == 0
    printed = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line}
    assert rows["Patients"] == ["40", "40", "40", "120"]
    assert rows["malignant"] == ["16", "(40.0%)", "16", "(40.0%)", "<17", "≥32"]
    assert rows["70+"] == ["<5", "<5", "<17", "*"]
    assert "There is no vendor from north, south, west." in printed
    assert "rare" not in printed.lower()
    assert f"'  {MARKUP}" in (tmp_path / "out/cohort.csv").read_text()
    assert MARKUP not in silonorm.report(tmp_path / "out").read_text()

    assert main([*words, "--set", "sites=[north, south]"]) == 0
    assert "predicts" not in capsys.readouterr().out
    (tmp_path / "skewed.yaml").write_text("simulate: {sites: 2}")
    simulated = silonorm.cohort(tmp_path / "skewed.yaml", out=tmp_path / "out")
    assert simulated["warnings"][0].startswith("The site predicts the label")
