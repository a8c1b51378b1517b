import json

import numpy as np
import pytest
import torch
from PIL import Image

from hospital_exports import HEADER, breast, contents, dicom, found, load_image, messages, noise, raster
from silonorm.cli.main import main
from silonorm.core.errors import DataError
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site, load_site_data
from silonorm.data.images.settings import ImageSettings
from silonorm.data.site_file import Shares
from silonorm.data.splits import split_of


def test_sheet_and_folder_disagree_and_the_server_learns_counts_only(export):
    rows = export.fill(5)[:9]
    for name in (rows[0][0], rows[3][0]):
        (export.folder / "images" / name).unlink()
    export.write_sheet([*rows, rows[5]])
    export.add("Thumbs.db", b"clutter")
    inspection = export.inspect()
    assert len(inspection.cases) == 7
    assert found(inspection, "error") == ["2 rows without a file"]
    assert {"1 duplicate row, counted once", "1 file without a row, left out"} <= set(found(inspection))
    with pytest.raises(DataError, match=r"scan000-CC.png \(row 2\)") as refusal:
        load_site_data(export.site_file, DataSpec())
    assert "2 rows without a file" in refusal.value.shareable
    assert not any(word in refusal.value.shareable for word in ("scan", "000", "our export"))


def test_everything_is_reported_at_once_and_unusable_images_are_skipped_only_on_request(export):
    rows = export.fill()
    export.add(rows[0][0], dicom(breast())[:-500])
    export.add(rows[1][0], raster(np.zeros((8, 8), np.uint8)))
    export.add(rows[2][0], raster(noise(1)))
    export.add(rows[5][0], dicom(noise(1), bits=8, modality="OT"))
    rows[6][1] = "N/A"
    export.write_sheet([*rows, [*rows[8][:2], "malignant"], ["absent.png", "x", "benign"]])
    errors = {
        "1 unreadable image",
        "1 constant image",
        "1 set of duplicate images (identical pixels) across splits or classes",
        "1 row without a patient",
        "1 image with duplicate rows that disagree",
        "1 row without a file",
    }
    assert set(found(export.inspect(), "error")) == errors
    export.configure(skip_unusable=True)
    inspection = export.inspect()
    assert set(found(inspection, "warning")) == {f"{error}, left out" for error in errors}
    assert [s.name for s in inspection.cases] == [
        r[0] for i, r in enumerate(rows) if i not in (0, 1, 2, 5, 6, 8)
    ]
    data = load_site_data(export.site_file, DataSpec())
    assert len(data.train) + len(data.validation) + len(data.test) == 34


def test_a_missing_folder_and_sheet_are_both_named(export):
    export.configure(images="nowhere", labels="nothing.csv")
    text = messages(export.inspect())
    assert "nowhere: No such file" in text and "nothing.csv: No such file" in text


def test_a_patient_on_both_sides_of_the_split_is_refused_even_when_skipping(export):
    rows = [[*row, "Training" if place < 31 else "TEST"] for place, row in enumerate(export.fill())]
    export.write_sheet(rows, [*HEADER, "split"])
    assert "1 column that may give the split, unused" in found(export.inspect())
    export.configure(columns={"split": "split"}, skip_unusable=True)
    assert "1 patient in more than one split: 015 (train in row 32, test in row 33)" in messages(
        export.inspect()
    )
    assert export.inspect().errors
    rows[30][3] = "test"
    export.write_sheet(rows, [*HEADER, "split"])
    inspection = export.inspect()
    assert not inspection.errors
    assert [case.split == "test" for case in inspection.cases] == [False] * 30 + [True] * 10
    assert inspection.patients("validation") > 0


def test_identical_pixels_under_two_ids_are_flagged(export):
    rows = export.fill()
    first, second = [s for s in export.inspect().cases if s.split == "train" and s.label == 0][:2]
    export.add(second.name, (export.folder / "images" / first.name).read_bytes())
    assert f"(identical pixels): {first.name} = {second.name}" in messages(export.inspect())
    assert len(export.inspect().cases) == len(rows)


def test_a_patient_column_that_groups_nobody_is_flagged(export):
    export.write_sheet([[name, name, label] for name, _, label in export.fill()])
    assert "groups nobody" in found(export.inspect(), "warning")[0]
    export.configure(columns={"patient": None})
    assert export.inspect().patients() == 40


def test_a_site_may_lack_a_class_if_the_study_names_it(export):
    export.write_sheet([[name, patient, "benign"] for name, patient, _ in export.fill()])
    assert found(export.inspect()) == ["1 class only, so another is missing"]
    with pytest.raises(DataError, match="one class only"):
        load_site_data(export.site_file, DataSpec())
    classes = ("benign", "malignant")
    assert "no image is 'malignant'" in messages(export.inspect(classes))
    assert load_site_data(export.site_file, DataSpec(classes=classes)).test.class_counts(2)[1] == 0


@pytest.mark.parametrize(
    ("column", "spec"),
    [
        ("label", DataSpec()),
        ("label", DataSpec(classes=("benign", "malignant"))),
        ("mass", DataSpec(classes=("mass", "edema"), task="multilabel")),
        ("mask", DataSpec(task="segmentation")),
    ],
)
def test_a_label_column_that_is_all_blank_is_named_as_the_cause(export, column, spec):
    export.write_sheet([[name, patient, ""] for name, patient, _ in export.fill(3)], [*HEADER[:2], column])
    errors = found(check_site(export.site_file, spec), "error")
    assert errors == ["6 rows and no label, as their column is all blank"]


def test_a_site_with_nothing_to_train_on_is_refused(export):
    export.fill()
    export.configure(ignore=["benign", "malignant"])
    assert found(export.inspect(), "error") == ["no usable image to train on"]


def test_splits_keep_patients_whole_and_new_patients_move_nobody(export):
    export.fill(20)
    before = contents(check_site(export.site_file, DataSpec()))
    export.write_sheet(export.fill(40)[::-1])
    after = contents(check_site(export.site_file, DataSpec()))
    assert after[:40] == before
    assert len({(patient, split) for _, patient, _, split in after}) == 40
    assert {split for *_, split in before} == {"train", "validation", "test"}


def test_splits_have_their_shares_and_survive_lost_zeros():
    splits = [split_of(f"{number:06}", Shares()) for number in range(5000)]
    assert splits == [split_of(str(number), Shares()) for number in range(5000)]
    assert [splits.count(name) / 5000 for name in ("validation", "test")] == pytest.approx(
        [0.1, 0.2], abs=0.02
    )


def test_site_data_lines_up_images_labels_patients_and_other_columns(export):
    rows = export.fill()
    export.write_sheet([[*row, "AB"[int(row[1]) % 2]] for row in rows[::-1]], [*HEADER, "Hospital"])
    images, calls = ImageSettings(size=5), []
    data = load_site_data(export.site_file, DataSpec(images, site_column="hospital"), calls.append)
    assert (data.classes, data.input_spec.shape, calls[-1]) == (
        ("benign", "malignant"),
        (1, 5, 5),
        "Read 40 of 40 images.",
    )
    assert data.preprocessing == ImageSettings(kind="plain", size=(5, 5), channels=1)
    by_name = {row[0]: row for row in rows}
    for split in (data.train, data.validation, data.test):
        pixels, labels = split.batch(np.arange(len(split)))
        own = [by_name[name] for name in split.catalogue.names[split.rows]]
        assert data.sites[split.rows].tolist() == ["ab"[int(row[1]) % 2] for row in own]
        assert torch.equal(
            pixels, torch.stack([load_image(export.folder / "images" / r[0], images) for r in own])
        )
        assert [data.classes[label] for label in labels] == [row[2] for row in own]
        assert split.patients.tolist() == [int(row[1]) for row in own]


def test_doubtful_mammograms_are_flagged(export):
    rows = export.fill(2)
    export.add(rows[0][0], dicom(breast()))
    export.add(rows[1][0], dicom(breast(seed=1), PresentationIntentType="FOR PROCESSING"))
    export.add(rows[2][0], dicom(noise(0, 64), bits=8))
    export.add(rows[3][0], dicom(breast(seed=2), modality="US"))
    text = messages(export.inspect(size=16))
    assert f"not MG, treated as mammograms: {rows[3][0]}" in text
    assert f"1 raw image (FOR PROCESSING): {rows[1][0]}" in text
    assert f"with no clear breast, used whole: {rows[2][0]}" in text
    assert "3 mammograms treated as plain" in messages(export.inspect(kind="plain", size=16))


def test_links_are_followed_but_not_in_circles(export):
    export.fill()
    (export.folder / "all").mkdir()
    (export.folder / "all" / "linked").symlink_to(export.folder / "images")
    (export.folder / "images" / "up").symlink_to(export.folder / "all")
    export.configure(images="all")
    assert found(export.inspect()) == []


def test_the_check_command(export, capsys):
    rows = export.fill()
    assert main(["check", str(export.site_path), "--json"]) == 0
    expected = {
        "ok": True,
        "images": 40,
        "patients": 20,
        "classes": {"benign": 20, "malignant": 20},
        "problems": [],
    }
    assert json.loads(capsys.readouterr().out) == expected

    assert main(["check", str(export.site_path)]) == 0
    assert capsys.readouterr().out.endswith("\nReady to train.\n")
    export.write_sheet(rows[1:])
    assert main(["check", str(export.site_path)]) == 0
    assert capsys.readouterr().out.endswith("\nNo errors, but read the 1 warning above before you train.\n")

    export.write_sheet([*rows, *([f"gone{i}\x1b[2J", "x", "benign"] for i in range(8))])
    assert main(["check", str(export.site_path)]) == 1
    text = capsys.readouterr().out
    assert "error: 8 rows without a file" in text and "and 3 more" in text and "\x1b" not in text
    assert main(["check", str(export.site_path), "--json", "--all"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert not result["ok"] and "gone7" in result["problems"][0]["message"]
    assert main(["check", str(export.folder / "absent.yaml")]) == 2


def test_the_preview_command(export):
    rows = export.fill(30)
    out, study = export.folder / "preview.png", export.folder / "study.yaml"
    study.write_text("images: {size: [96, 64]}")
    image = export.add("mammogram", dicom(breast()[:, ::-1]))
    assert main(["preview", str(image), "--study", str(study), "--out", str(out)]) == 0
    expected = load_image(image, ImageSettings(kind="mammogram", size=(96, 64)))[0] * 255
    np.testing.assert_allclose(Image.open(out), expected, atol=0.501)

    assert main(["preview", str(export.site_path), "--out", str(out)]) == 0
    # Eight tiles of 224 pixels across, and the first is the first benign image.
    sheet = Image.open(out).convert("L")
    assert sheet.width == 8 * 230 + 6
    tile = np.asarray(sheet)[6:230:28, 6:230:28]
    assert any(np.array_equal(tile, Image.open(export.folder / "images" / row[0])) for row in rows[::2])

    source = export.folder / "images" / rows[0][0]
    before = source.read_bytes()
    assert main(["preview", str(source), "--out", str(source)]) == 2
    assert source.read_bytes() == before
