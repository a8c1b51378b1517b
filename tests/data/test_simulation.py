"""Readers of whole data sets, and their partition into sites."""

import gzip
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from hospital_exports import breast, load_image, raster
from silonorm.core.errors import ConfigError
from silonorm.data.case import DataSpec
from silonorm.data.dataset import Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation import SimulateSettings, simulate_sites, sites_by_shares
from silonorm.data.sources import DataSettings, load_data_set, read_digits

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(12, 6, 5), dtype=np.uint8)
LABELS = np.repeat(np.arange(3, dtype=np.uint8), 4)


def load(kind, path, classes=None, images=None, **keys):
    settings = DataSettings(kind=kind, path=path, **{"validation": 0, "test": 0} | keys)
    return load_data_set(settings, DataSpec(ImageSettings(**images or {}), classes))


def whole(split):
    return split.batch(np.arange(len(split)))


def assert_holds_the_pixels(split):
    images, labels = whole(split)
    np.testing.assert_allclose(images[:, 0], PIXELS / 255, atol=1e-6)
    assert labels.tolist() == LABELS.tolist()


def test_the_digits_are_scikit_learns():
    pixels, labels = read_digits()["train"]
    np.testing.assert_array_equal(pixels, load_digits().images)
    np.testing.assert_array_equal(labels, load_digits().target)


def test_npz_in_the_medmnist_layout(tmp_path):
    arrays = {"images": PIXELS, "labels": LABELS[:, None]}
    np.savez(
        tmp_path / "set.npz",
        **{f"{s}_{key}": arrays[key] for s in ("train", "val", "test") for key in arrays},
    )
    data = load("npz", tmp_path / "set.npz", classes=("a", "b", "c"))
    for split in (data.train, data.validation, data.test):
        assert_holds_the_pixels(split)
    assert (data.classes, data.input_spec.shape) == (("a", "b", "c"), (1, 6, 5))


@pytest.mark.parametrize(
    ("stored", "shape"),
    [((6, 5, 3), (3, 6, 5)), ((3, 6, 5), (3, 6, 5)), ((4, 6, 5), (1, 4, 6, 5)), ((7,), (1, 7))],
)
def test_colour_volumes_and_signals_get_their_channels_first(tmp_path, stored, shape):
    np.savez(tmp_path / "set.npz", train_images=RANDOM.random((12, *stored)), train_labels=LABELS)
    assert load("npz", tmp_path / "set.npz").input_spec.shape == shape


def test_a_file_that_changes_is_read_again(tmp_path):
    for images in (12, 8):
        np.savez(tmp_path / "set.npz", train_images=PIXELS[:images], train_labels=LABELS[:images])
        assert len(load("npz", tmp_path / "set.npz").train) == images


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS}, "lacks train_images and train_labels. It holds: x"),
        ({"train_images": PIXELS, "train_labels": LABELS[:5]}, "12 train images need one label each"),
        ({"train_images": PIXELS * np.nan, "train_labels": LABELS}, "NaN"),
        ({"train_images": PIXELS, "train_labels": LABELS * 0}, "1 distinct labels"),
        ({"train_images": PIXELS, "train_labels": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_refused_with_its_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ConfigError, match=cause):
        load("npz", tmp_path / "set.npz")


def write_idx(folder, suffix="", prefixes=("train", "t10k")):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in prefixes:
        for part, array in (("images-idx3", PIXELS), ("labels-idx1", LABELS)):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            (folder / f"{prefix}-{part}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    assert_holds_the_pixels(load("idx", tmp_path).test)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (struct.pack(">HBB3I", 0, 8, 3, 12, 6, 5), "not a whole IDX"),
        (struct.pack(">HBB3I", 0, 8, 3, *[99999] * 3), "GiB"),
    ],
)
def test_a_truncated_or_absurd_idx_file_is_refused(tmp_path, content, cause):
    write_idx(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        load("idx", tmp_path)


def test_torchvisions_data_sets_are_read_from_their_folder(tmp_path):
    write_idx(tmp_path / "MNIST" / "raw")
    assert_holds_the_pixels(load("torchvision", tmp_path, name="MNIST").train)


def write_images(folder):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (folder / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "abc"[label] / f"{number:02}.png")
    (folder / "a" / "._00.png").write_text("a Mac's resource fork")
    (folder / "a" / "Thumbs.db").write_text("")


def zip_up(folder, path):
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))


def test_image_folders_and_zips(tmp_path):
    write_images(tmp_path / "set" / "train")
    zip_up(tmp_path / "set", tmp_path / "whole.zip")
    zip_up(tmp_path / "set" / "train", tmp_path / "set" / "test.zip")
    assert_holds_the_pixels(load("folder", tmp_path / "set" / "train").train)
    assert_holds_the_pixels(load("folder", tmp_path / "whole.zip").train)
    assert_holds_the_pixels(load("folder", tmp_path / "set").test)
    assert (
        whole(load("folder", tmp_path / "set", classes=("c", "b", "a")).test)[1].tolist()
        == LABELS[::-1].tolist()
    )


def test_every_unreadable_image_of_a_folder_is_named(tmp_path):
    write_images(tmp_path)
    for name in ("a/01.png", "c/09.png"):
        (tmp_path / name).write_text("not an image")
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*a/01.png.*c/09.png"):
        load("folder", tmp_path)


@pytest.mark.parametrize(
    "images",
    [{"size": 20}, {"size": 50, "channels": 1}, {"size": 100}, {"kind": "mammogram", "size": (48, 32)}],
    ids=str,
)
@pytest.mark.parametrize("colour", [False, True])
def test_an_array_and_its_file_give_the_model_one_input(tmp_path, images, colour):
    pixels = np.stack([breast(75, 60, seed)[:, :: 1 - seed % 2 * 2] // 8 for seed in range(4)]).astype(
        np.uint8
    )
    pixels = np.stack([pixels, pixels // 2, pixels // 3], -1) if colour else pixels
    np.savez(tmp_path / "set.npz", train_images=pixels, train_labels=[0, 1, 0, 1])
    data = load("npz", tmp_path / "set.npz", images=images)
    from_files = torch.stack([load_image(raster(image), data.preprocessing) for image in pixels])
    torch.testing.assert_close(whole(data.train)[0], from_files, atol=1e-5, rtol=0)
    assert whole(data.test)[0].shape == (0, *data.input_spec.shape)


def test_arrays_are_resized_a_batch_at_a_time(tmp_path):
    np.savez(
        tmp_path / "set.npz", train_images=np.tile(PIXELS, (5000, 1, 1)), train_labels=np.tile(LABELS, 5000)
    )
    tracemalloc.start()
    try:
        data = load("npz", tmp_path / "set.npz", images={"size": 2048})
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert (len(data.train), data.train.batch(np.array([59_999]))[0].shape) == (60_000, (1, 1, 2048, 2048))


def test_a_folder_is_limited_before_it_is_read_and_refused_if_too_large(tmp_path, monkeypatch):
    write_images(tmp_path)
    # Room for five images of 6 × 5 at two bytes a pixel.
    monkeypatch.setattr("silonorm.data.sources.MAX_BYTES", 300)
    with pytest.raises(ConfigError, match=r"GiB.*data.limit"):
        load("folder", tmp_path)
    few = load("folder", tmp_path, limit=5).train
    images, labels = whole(few)
    np.testing.assert_allclose(images[:, 0], PIXELS[few.rows] / 255, atol=1e-6)
    assert len(few) == 5 and labels.tolist() == LABELS[few.rows].tolist()


def test_the_real_mnist(shared_data):
    data = load("npz", shared_data / "mnist" / "mnist.npz", images={"size": 14}, validation=0.1)
    assert (len(data.train), len(data.validation), len(data.test)) == pytest.approx(
        (54000, 6000, 10000), abs=5
    )
    images, labels = whole(data.test)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert (images.shape[1:], float(images.mean())) == ((1, 14, 14), pytest.approx(0.1325, abs=0.002))


def cut(sites, seed=0, **partition):
    return simulate_sites(SimulateSettings(sites=sites, partition=partition), DataSpec(), seed)


def counts(simulated, split="train"):
    return np.array([getattr(site, split).class_counts(10) for site in simulated.sites.values()])


@pytest.mark.parametrize("sizes", ["equal", "unequal"])
@pytest.mark.parametrize(
    "partition", [{"kind": "iid"}, {"kind": "dirichlet"}, {"classes_per_site": 4}], ids=str
)
def test_each_sample_is_at_one_site_in_one_split(partition, sizes):
    sites = cut(6, sizes=sizes, **partition).sites.values()
    rows = np.concatenate(
        [split.rows for site in sites for split in (site.train, site.validation, site.test)]
    )
    assert sorted(rows) == list(range(1797))


def test_sites_hold_disjoint_classes_in_every_split():
    for split in ("train", "validation", "test"):
        np.testing.assert_array_equal(counts(cut(5), split) > 0, np.eye(5).repeat(2, axis=1))


def test_a_site_has_its_own_share_from_its_own_classes():
    held = counts(cut(2, own_share=0.8))
    np.testing.assert_allclose(
        held.reshape(2, 2, 5).sum(2) / held.sum(1)[:, None], [[0.8, 0.2], [0.2, 0.8]], atol=0.01
    )


def test_each_site_holds_k_classes():
    assert (counts(cut(12, classes_per_site=3)) > 0).sum(axis=1).tolist() == [3] * 12


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "labels"])
def test_sites_have_the_sizes_asked_for(kind):
    sizes = counts(cut(3, kind=kind, sizes=[1, 2, 5])).sum(axis=1)
    np.testing.assert_allclose(sizes / sizes.sum(), np.array([1, 2, 5]) / 8, atol=0.01)


def test_a_smaller_alpha_skews_more_and_the_seed_decides_how():
    def top_share(alpha):
        table = counts(cut(10, kind="dirichlet", alpha=alpha))
        return (table.max(axis=1) / table.sum(axis=1)).mean()

    assert top_share(100) < 0.15 < 0.5 < top_share(0.05)
    first, again, other = (counts(cut(4, seed, kind="dirichlet")).tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_a_patient_stays_at_one_site():
    patients = RANDOM.integers(40, size=200)
    split = Split(None, np.arange(200), RANDOM.integers(2, size=200), patients)
    site_of = sites_by_shares(split, np.full((2, 4), 0.25), seed=0)
    assert set(site_of) == {0, 1, 2, 3}
    assert all(len(set(site_of[patients == patient])) == 1 for patient in set(patients))


@pytest.mark.parametrize(
    ("sites", "partition", "cause"),
    [(11, {}, "11 sites cannot hold disjoint"), (3, {"classes_per_site": 2}, "4 to 10")],
)
def test_an_impossible_partition_is_refused(sites, partition, cause):
    with pytest.raises(ConfigError, match=cause):
        cut(sites, **partition)


def test_appearance_leaves_the_first_site_and_changes_the_last_in_full():
    def sites(**appearance):
        simulated = simulate_sites(SimulateSettings(sites=3, appearance=appearance), DataSpec(), 0)
        return [whole(site.test)[0] for site in simulated.sites.values()]

    plain, faded = sites(), sites(contrast=0.8)
    noisy, again = sites(contrast=0.8, noise=0.05), sites(contrast=0.8, noise=0.05)
    assert torch.equal(plain[0], noisy[0])
    assert [
        float(after.std() / before.std()) for before, after in zip(plain, faded, strict=True)
    ] == pytest.approx([1, 0.6, 0.2])
    assert float((noisy[2] - faded[2]).std()) == pytest.approx(0.05, rel=0.05)
    assert torch.equal(noisy[2], again[2])
