"""The default split: each class has its share at a small site, and nobody moves."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hospital_exports import HEADER, found
from silonorm.cli.main import main
from silonorm.core.errors import DataError
from silonorm.data import splits
from silonorm.data.case import CaseSettings, DataSpec
from silonorm.data.check.inspection import check_site
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation import SimulateSettings, simulate_sites
from silonorm.data.site_file import Shares
from silonorm.data.splits import SplitRecord, split_of

# The hash alone would train on all of these.
UNLUCKY = [name for name in map("p{}".format, range(100)) if split_of(name, Shares()) == "train"]


def labelled(cancers, others):
    return {
        name: "malignant" if i < cancers else "benign" for i, name in enumerate(UNLUCKY[: cancers + others])
    }


def write(export, labels, **columns):
    rows = [
        [f"{name}.png", name, label, *(of(name) for of in columns.values())] for name, label in labels.items()
    ]
    for row in rows:
        export.add(row[0])
    export.write_sheet(rows, [*HEADER, *columns])


def dealt(export, settings=None, **options):
    spec = DataSpec(ImageSettings(size=8), evaluation=settings or CaseSettings())
    inspection = check_site(export.site_file, spec, **options)
    return {case.patient: case.split for case in inspection.cases}


def sizes(split, labels, label):
    counts = Counter(split[name] for name in labels if labels[name] == label)
    return [counts[name] for name in splits.SPLITS]


@pytest.mark.parametrize(
    ("cancers", "expected"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1]), (10, [7, 1, 2])]
)
def test_each_class_of_a_small_site_has_its_shares(export, cancers, expected):
    write(export, labels := labelled(cancers, 20))
    split = dealt(export)
    assert sizes(split, labels, "malignant") == expected
    assert sizes(split, labels, "benign") == [14, 2, 4]


def test_a_large_class_goes_by_the_hash_and_a_rare_one_beside_it_does_not(export):
    labels = dict.fromkeys(map(str, range(500)), "benign") | labelled(10, 0)
    split = SplitRecord(export.site_file).deal(labels, Shares(), record=True)
    assert all(split[name] == split_of(name, Shares()) for name in map(str, range(500)))
    assert sizes(split, labels, "malignant") == [7, 1, 2]


def test_nobody_moves_as_patients_come_go_and_are_relabelled(export):
    random, first = np.random.default_rng(0), {}
    for size in range(4, 300, 9):
        present = map(str, random.choice(size, size * 3 // 4, replace=False))
        labels = {name: random.random() < 0.2 for name in present}
        for name, split in SplitRecord(export.site_file).deal(labels, Shares(), record=True).items():
            assert first.setdefault(name, split) == split
    assert set(first.values()) == set(splits.SPLITS)


def test_patients_who_come_one_by_one_fill_the_shares(export):
    for count in range(1, 31):
        split = SplitRecord(export.site_file).deal(labels := labelled(count, 0), Shares(), record=True)
    assert sizes(split, labels, "malignant") == [21, 3, 6]


def test_other_shares_move_only_the_boundary_that_they_name(export):
    write(export, labels := labelled(10, 20))
    before = dealt(export)
    export.configure(shares={"validation": 0.3})
    after = dealt(export)
    assert sizes(after, labels, "malignant") == [5, 3, 2]
    assert all(after[name] == split for name, split in before.items() if split != "train")


def test_the_check_agrees_with_the_run_and_records_nothing(export, capsys):
    write(export, labelled(10, 20))
    assert main(["check", str(export.site_path)]) == 0
    assert ["test", "6", "4", "2"] in map(str.split, capsys.readouterr().out.splitlines())
    assert not list(export.folder.glob("*.splits.*"))
    assert dealt(export, record=False) == dealt(export)
    text = (export.folder / "site.splits.json").read_text()
    assert json.loads(text)["format"] == 1 and UNLUCKY[0] not in text


def test_a_sheet_with_errors_records_nothing(export):
    write(export, labelled(10, 20) | {"p": "malignent"})
    export.configure(classes=["benign", "malignant"])
    dealt(export)
    assert not list(export.folder.glob("*.splits.json"))


def test_two_jobs_at_once_agree_on_the_patients_that_they_share(export):
    site_file = export.site_file

    def job(size):
        return SplitRecord(site_file).deal(labelled(size, 0), Shares(), record=True)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(job, range(5, 35, 5)))
    assert all(each.items() <= job(30).items() for each in results)


def test_a_read_only_folder_keeps_its_record_elsewhere(export, monkeypatch, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    write(export, labels := labelled(10, 20))
    with monkeypatch.context() as patch:
        patch.setattr(splits, "_is_writable", lambda path: False)
        assert "no record of their splits" in " ".join(found(export.inspect(), "warning"))
        assert set(dealt(export).values()) == {"train"}
        patch.setattr(splits, "_is_writable", lambda path: path.is_relative_to(state))
        before = dealt(export)
    assert sizes(before, labels, "malignant") == [7, 1, 2]
    assert len(list(state.rglob("*.splits.json"))) == 1
    write(export, labelled(25, 25))
    assert before.items() <= dealt(export).items()


def test_a_damaged_record_is_not_replaced(export):
    write(export, labelled(3, 3))
    (export.folder / "site.splits.json").write_text('{"format": 1, "places": [')
    with pytest.raises(DataError, match="delete it to split the patients anew"):
        dealt(export)


def test_by_id_is_the_hash_whatever_was_recorded_and_at_a_test_site_too(export):
    write(export, labelled(10, 20))
    dealt(export)
    assert set(dealt(export, CaseSettings(split="by_id").at_site(only_tests=True)).values()) == {"train"}


def test_a_test_site_tests_everybody_unless_its_file_says_whom(export):
    write(export, labelled(10, 20))
    cases = CaseSettings().at_site(only_tests=True)
    assert Counter(dealt(export, cases).values()) == {"test": 30}
    export.configure(shares={"test": 0.5})
    assert Counter(dealt(export, cases).values())["test"] == 15


def test_validation_patients_are_taken_by_class_from_a_sheets_training_ones(export):
    write(export, labels := labelled(12, 20), split=lambda name: "test" if name in UNLUCKY[:2] else "train")
    export.configure(columns={"split": "split"})
    split = dealt(export)
    assert [sizes(split, labels, name) for name in ("malignant", "benign")] == [[9, 1, 2], [18, 2, 0]]


def test_each_site_that_a_column_makes_is_split_by_class(export):
    write(export, labelled(13, 23), hospital=lambda name: "Small" if name in UNLUCKY[10:16] else "Large")
    partition = {"kind": "column", "column": "hospital", "groups": [["Small"], ["Large"]]}
    settings = SimulateSettings(data={"kind": "sheet", "path": export.site_path}, partition=partition)
    small, large = simulate_sites(settings, DataSpec(ImageSettings(size=8)), seed=0).sites.values()
    assert [getattr(small, name).class_counts(2) for name in splits.SPLITS] == [[1, 1]] * 3
    assert [getattr(large, name).class_counts(2) for name in splits.SPLITS] == [[14, 7], [2, 1], [4, 2]]
