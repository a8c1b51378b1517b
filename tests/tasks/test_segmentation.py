"""Segmentation of 2-D images: its figures, its masks as users save them, and whole studies."""

import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, HausdorffDistanceMetric, MeanIoU
from monai.networks import one_hot
from PIL import Image

import silonorm
from hospital_exports import Export, breast, dicom, messages, raster
from scans import SITES, boxed, fill, own_test_scores, rows_of, study_of, write_sites
from silonorm.cli.main import main
from silonorm.core.errors import ConfigError, RunError
from silonorm.core.settings import Plugin
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation import simulate_sites
from silonorm.federation.local import run_locally
from silonorm.nn.inputs import InputSpec
from silonorm.study import write_study
from silonorm.study.networks import initial_network
from silonorm.study.preflight import check_study
from silonorm.tasks.metrics import EvaluationSettings
from silonorm.tasks.segmentation import Segmentation
from silonorm.training.augment import augment_with_masks
from support import final_model, largest_gap
from toys import split_of
from wiretap import Wiretap, all_models

TASK = Segmentation(EvaluationSettings())
SHAPES = {"sites": 3, "data": {"limit": 30}, "checkpoint_seconds": 0}


def figures(found, truth, classes, spacing=None, parts=(slice(None),)):
    rows = TASK.predictions(one_hot(found, len(classes)), truth, spacing, True).numpy()
    split = split_of(truth, np.zeros(len(truth), int))
    counts = [TASK.counts(rows[part], split.subset(np.arange(len(rows))[part]), 200, 0) for part in parts]
    assert [TASK.codec(len(classes), 200).problem(each) for each in counts] == [None] * len(parts)
    return TASK.metrics(TASK.total(counts), classes)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("shape", "spacing"), [((18, 24), None), ((9, 12, 15), (2.0, 1.0, 0.5))])
def test_the_sites_sums_give_monais_figures_on_the_pooled_masks(shape, spacing):
    def masks(start):
        boxes = [boxed([start, n], shape)[1] for n in range(24)]
        return torch.tensor(
            np.array([a + 2 * np.flip(b) * (1 - a) for a, b in zip(boxes[::2], boxes[1::2], strict=True)])
        )[:, None]

    found, truth = masks(0), masks(1)
    ours = figures(found, truth, ("none", "x", "y"), spacing, (slice(5), slice(5, None)))
    for name, metric, keys in (
        ("dice", DiceMetric(False), {}),
        ("iou", MeanIoU(False), {}),
        ("hd95", HausdorffDistanceMetric(False, percentile=95), {"spacing": spacing and list(spacing)}),
    ):
        theirs = metric(one_hot(found, 3), one_hot(truth, 3), **keys).mean(dim=0)
        assert [each["value"] for each in ours[name]["by_class"].values()] == pytest.approx(theirs, abs=1e-5)
        low, high = ours[name]["ci95"]
        assert low < ours[name]["value"] == pytest.approx(theirs.mean().item(), abs=1e-5)
        assert ours[name]["value"] < high


def test_a_missed_structure_scores_zero_and_an_empty_mask_counts_only_for_false_alarms():
    truth, found = torch.zeros(2, 5, 1, 3, 4)
    truth[:2, :, 0, :2] = found[0, :, 0, :2] = found[2, :, 1, 1] = 1
    ours = {name: each["value"] for name, each in figures(found, truth, ("none", "x")).items()}
    assert ours == pytest.approx({"dice": 0.5, "iou": 0.5, "hd95": 2.5, "false_alarms": 1 / 3})


def test_a_lockstep_round_is_a_plain_monai_step_on_the_pooled_images(tmp_path):
    model = {"name": "unet", "arguments": {"width": 4}, "norm": "batch"}
    local = {"batch_size": 30, "optimizer": "sgd", "lr": 0.5, "warmup_rounds": 0, "schedule": "constant"}
    study = study_of("segmentation", sites=None, simulate=SHAPES, model=model, local=local, rounds=1)
    run_locally(study, tmp_path)
    data = simulate_sites(study.simulate, study.data_spec(), 0)
    assert [len(site.train) for site in data.sites.values()] == [10, 11, 9]
    network, (images, masks) = (
        initial_network(study, 2, InputSpec(1, (16, 24))).network.train(),
        data.pooled.train.batch(np.arange(30)),
    )
    DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)(network(images), masks).backward()
    before = {name: each.detach().clone() for name, each in network.named_parameters()}
    torch.optim.SGD(network.parameters(), 0.5).step()
    ours = {name: each for name, each in final_model(tmp_path).items() if name in before}
    assert largest_gap(ours, {name: each.detach() for name, each in network.named_parameters()}) < 1e-4
    assert largest_gap(ours, before) > 0.01


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((kind, (32, 48)) for kind in ("shift", "natural", "medical")),
        ("medical", (18, 24, 18)),
        (
            {"name": "monai.transforms:RandFlipd", "arguments": {"keys": ["image", "label"], "prob": 1}},
            (32, 48),
        ),
        ({"name": "torchvision.transforms.v2:RandomVerticalFlip", "arguments": {"p": 1}}, (32, 48)),
    ],
)
def test_masks_follow_every_augmentation(kind, shape):
    masks = torch.tensor(np.array([3 * boxed(seed, shape)[1] for seed in range(6)]))[:, None]
    kind = Plugin(**kind) if isinstance(kind, dict) else kind
    images, moved = augment_with_masks(masks / 3, masks, kind, torch.Generator().manual_seed(0))

    def overlap(some):
        return ((images > 0.5) & (some == 3)).sum() / ((images > 0.5) | (some == 3)).sum()

    assert moved.unique().tolist() == [0, 3]
    assert overlap(moved) > 0.9 > 0.75 > overlap(masks)


def inspected(export, classes=None, **images):
    return check_site(export.site_file, DataSpec(ImageSettings(**images), classes, task="segmentation"))


def with_palette(mask, colours):
    picture, file = Image.fromarray(mask), io.BytesIO()
    picture.putpalette(colours)
    picture.save(file, "PNG")
    return file.getvalue()


def test_masks_mean_the_same_however_they_are_saved(tmp_path):
    export, forms = (
        fill(Export(tmp_path), count=10),
        [
            lambda mask: raster(mask),
            lambda mask: raster(255 * mask),
            lambda mask: raster(mask > 0),
            lambda mask: raster(mask.astype(np.uint16) * 65535),
            lambda mask: raster(mask[..., None] * np.uint8([255, 0, 0])),
            lambda mask: raster(mask[..., None] * np.uint8([255] * 4)),
            lambda mask: with_palette(mask, [0, 0, 0, 128, 0, 0]),
            lambda mask: with_palette(mask, [0, 0, 0, 255, 255, 255]),
            lambda mask: with_palette(1 - mask, [0, 200, 0, 0, 0, 0]),
            lambda mask: raster(mask, "TIFF"),
        ],
    )
    masks = {f"scan{n}.png": boxed(n, (24, 36))[1] for n in range(10)}
    for number, (form, mask) in enumerate(zip(forms, masks.values(), strict=True)):
        export.add(f"masks/mask{number}.png", form(mask))
    found = inspected(export, size=[24, 36])
    assert not found.errors
    assert found.counts() == {"background": 0, "foreground": 10}
    assert np.array_equal(found.targets.take(np.arange(10))[:, 0], [masks[each.name] for each in found.cases])


def test_a_mask_follows_a_mammograms_crop_and_flip(tmp_path):
    export = fill(Export(tmp_path), count=10)
    for number in range(10):
        pixels, mask = breast(150, 160, number), np.zeros((150, 160), np.uint8)
        mask[50 + number : 70 + number, 10:30] = 1
        pixels, mask = (each[:, :: (-1) ** number] for each in (np.where(mask, 4000, pixels // 2), mask))
        export.add(f"scan{number}.png", dicom(pixels.astype(np.uint16)))
        export.add(f"masks/mask{number}.png", raster(np.ascontiguousarray(mask)))
    found, rows = inspected(export, kind="mammogram", size=[128, 80]), np.arange(10)
    bright, marked = found.images.take(rows) > 0.75, found.targets.take(rows) == 1
    assert not marked[..., 60:].any()
    assert ((bright & marked).sum((1, 2, 3)) / (bright | marked).sum((1, 2, 3))).min() > 0.85


def test_check_names_each_mask_that_does_not_fit(tmp_path):
    export, mask = fill(Export(tmp_path), count=10), boxed(0, (24, 36))[1]
    smoothed = raster(255 * mask, "JPEG", quality=95)
    for number, content in enumerate([raster(mask[:12]), raster(mask.T), raster(7 * mask), smoothed]):
        export.add(f"masks/mask{number}.png", content)
    (tmp_path / "images/masks/mask4.png").unlink()
    said = messages(inspected(export))
    assert "mask0.png: it has another size than its image, 12 × 36 against 24 × 36" in said
    assert "mask1.png: it has another orientation" in said
    assert "2 masks with values outside the classes" in said and "mask2.png has 7" in said
    assert "1 row without one mask file" in said
    export.configure(classes={"background": 0, "box": [1, 7]})
    assert "mask2.png" not in messages(inspected(export))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.mark.parametrize("method", ["silobn", "fedper"])
def test_a_method_with_local_steps_learns_to_segment(method, sites, tmp_path):
    local = {"steps": 10, "batch_size": 4, "optimizer": "adamw", "lr": 0.05, "warmup_rounds": 0}
    study = study_of("segmentation", method, sites=SITES[:2], rounds=4, local=local)
    dice = run_locally(study, tmp_path, site_configs=sites)["metrics"]["dice"]["value"]
    # A box fills a ninth of its image, so marking every pixel would give 0.2.
    assert dice > 0.7


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
@pytest.mark.parametrize("method", ["fedbps", "fedtan", "fedadp", "hybrid_bn", "centralized"])
def test_a_method_with_passes_of_its_own_takes_other_targets(method, task, sites, tmp_path):
    own = {"fedbps": {"samples": 2}, "fedadp": {"memory_mb": [1, 9]}}.get(method, {})
    simulate = {"sites": 2, "data": {"kind": "sheet", "path": sites / "a.yaml"}}
    keys = {"rounds": 1, "sites": None, "simulate": simulate, "local": {"steps": 1, "batch_size": 4}}
    metrics = run_locally(study_of(task, {"name": method, **own}, **keys), tmp_path)["metrics"]
    assert 0 <= metrics["dice" if task == "segmentation" else "brier"]["value"] < 1


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
def test_a_method_for_one_class_an_image_is_refused_by_name(task, sites):
    simulate = {"sites": 2, "data": {"kind": "sheet", "path": sites / "a.yaml"}}
    with pytest.raises(ConfigError, match=f"fedgkt.*{task}"):
        check_study(study_of(task, "fedgkt", sites=None, simulate=simulate, local={"batch_size": 4}))


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
def test_a_secure_study_with_hidden_counts_gives_the_plain_figures(task, sites, tmp_path):
    keys = {
        "evaluation": {"every": 1, "replicates": 50},
        "local": {"batch_size": 4, "optimizer": "sgd", "lr": 0.5},
    }
    plain = run_locally(study_of(task, **keys), tmp_path / "plain", site_configs=sites)
    keys["privacy"] = {"secure": True, "hide_counts": True}
    secure = run_locally(study_of(task, **keys), tmp_path / "secure", site_configs=sites)
    assert largest_gap(final_model(tmp_path / "plain"), final_model(tmp_path / "secure")) < 1e-4
    for name, entry in plain["metrics"].items():
        assert secure["metrics"][name]["value"] == pytest.approx(entry["value"], abs=0.01)
    assert not any(site["metrics"] for site in secure["sites"].values())
    assert silonorm.report(tmp_path / "secure").exists()


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
def test_dp_sgd_without_noise_or_clipping_takes_the_plain_step(task, sites, tmp_path):
    local = {"batch_size": 12, "optimizer": "sgd", "lr": 0.5, "warmup_rounds": 0, "schedule": "constant"}
    keys = {"rounds": 1, "local": local}
    run_locally(study_of(task, **keys), tmp_path / "plain", site_configs=sites)
    keys["privacy"] = {"unit": "image", "noise_multiplier": 0, "clip": 1000}
    run_locally(study_of(task, **keys), tmp_path / "private", site_configs=sites)
    assert largest_gap(final_model(tmp_path / "plain"), final_model(tmp_path / "private")) < 1e-4


def test_a_broken_run_resumes_exactly(tmp_path):
    study = study_of("segmentation", "bn_scaffold", sites=None, simulate=SHAPES)
    with pytest.raises(RunError, match="Round 2"):
        Wiretap(
            study,
            tmp_path / "broken",
            lambda site, request, reply: (
                None if (request.header.round, reply.header.kind) == (2, "trained") else reply
            ),
        ).run()
    run_locally(study, tmp_path / "broken", resume=True)
    run_locally(study, tmp_path / "whole")
    assert largest_gap(all_models(tmp_path / "broken"), all_models(tmp_path / "whole")) == 0


def test_a_study_from_preview_to_masks_by_commands(sites, tmp_path, capsys):
    def command(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    study, run, site = tmp_path / "study.yaml", tmp_path / "run", sites / "a.yaml"
    keys = {"local": {"batch_size": 4, "warmup_rounds": 2}, "server": {"optimizer": "adamw", "lr": 0.03}}
    write_study(
        study_of("segmentation", rounds=40, evaluation={"every": 20, "replicates": 50}, **keys), study
    )
    assert "Ready to train" in command("check", site, "--study", study)
    command("preview", site, "--study", study, "--out", tmp_path / "preview.png")
    colours = np.asarray(Image.open(tmp_path / "preview.png").convert("RGB")).astype(int)
    assert (np.ptp(colours, axis=-1) > 50).any()
    engine = ["--engine", "local", "--site-configs", sites]
    command("cohort", study, *engine[2:], "--out", tmp_path / "cohort")
    assert "Dice" in command("run", study, *engine, "--out", run)

    summary, scores = (
        json.loads((run / "summary.json").read_text()),
        {name: own_test_scores(run, name) for name in SITES},
    )
    dice = [float(row["dice_box"]) for rows in scores.values() for row in rows if float(row["true_size_box"])]
    assert 0.7 < summary["metrics"]["dice"]["value"] == pytest.approx(np.mean(dice), abs=1e-5)
    assert "Hausdorff" in silonorm.report(run).read_text()
    assert not [path for path in run.iterdir() if path.is_file() and b"SECRET" in path.read_bytes()]
    again = silonorm.evaluate(run, site, out=tmp_path / "again", split="test")
    assert again["metrics"]["dice"]["value"] == summary["sites"]["a"]["metrics"]["dice"]["value"]

    image = sites / "a/images/scan5.png"
    [row] = rows_of(command("predict", run, image, "--out", tmp_path / "masks"))
    found, truth = (
        np.asarray(Image.open(path)) for path in (row["mask"], sites / "a/images/masks/mask5.png")
    )
    assert (found.shape, found.sum()) == (truth.shape, int(row["size_box"]))
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.7
    with pytest.raises(ConfigError, match="Give --out"):
        silonorm.predict(run, image)

    session = onnxruntime.InferenceSession(silonorm.export(run, tmp_path / "model.onnx", format="onnx"))
    [[exported]] = session.run(None, {"images": silonorm.preprocess(image, run)[None]})
    [scored] = [row for row in scores["a"] if row["image"] == image.name]
    assert exported.argmax(axis=0).sum() == float(scored["predicted_size_box"])

    short = ["--set", "rounds=3", "--methods", "lockstep,local_only", "--seeds", 1]
    assert "Dice" in command("compare", study, *engine[2:], *short, "--out", tmp_path / "compared")
