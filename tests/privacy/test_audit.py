"""The audit: its model of a site's round, its scores, and the command."""

import csv
import json
import math
import stat
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

from silonorm import run
from silonorm.auditing.attack import Matcher, pair, recover_labels, ssim
from silonorm.auditing.round import arranged, play_round, with_other_images
from silonorm.auditing.run import Finding, Reconstruction, audit
from silonorm.cli.main import main
from silonorm.federation.site.policy import Hospital, gather_resources
from silonorm.federation.site.train import SharedResources
from silonorm.nn.roles import copy_tensors
from silonorm.study.networks import initial_network
from support import make_study

ONE_IMAGE = ["local.steps=1", "local.batch_size=1"]
QUICK = ["--iterations", "2", "--restarts", "1", "--set", "local.steps=1", "--set", "local.batch_size=2"]


def site_and_weights(**keys):
    study = make_study(
        simulate={
            "sites": 3 if "privacy" in keys else 2,
            "partition": {"kind": "iid"},
            "data": {"limit": 200},
        },
        **keys,
    )
    resources = gather_resources(study, Hospital("site-1", None, simulated=True), SharedResources(study))
    return resources, copy_tensors(initial_network(study, 10, resources.data.input_spec)[0])


def played(**keys):
    resources, weights = site_and_weights(**keys)
    return play_round(resources, arranged(resources, [], 0), weights)


@pytest.mark.parametrize(
    ("method", "local", "statistics"),
    [
        ("fedavg", {"momentum": 0.9, "weight_decay": 0.001, "augment": "shift"}, True),
        ("silobn", {"clip": 0.5, "balance": "weights"}, False),
        ("bn_scaffold", {"balance": "sampling"}, True),
        ({"name": "scaffold", "option": "I"}, {}, True),
        ({"name": "fixbn", "switch_round": 0}, {}, False),
        ({"name": "fedadp", "memory_mb": 1000}, {}, True),
        ("fedtan", {}, True),
        ("fedper", {}, True),
    ],
)
def test_the_true_images_explain_the_real_update_and_others_do_not(method, local, statistics):
    real = played(method=method, local={"steps": 3, "batch_size": 4, "warmup_rounds": 0} | local)
    matcher = Matcher(real.seen, real.labels)
    assert matcher.distance(real.images) < 1e-3
    assert matcher.distance(real.images.flip(2)) > 0.05
    assert bool(real.seen.statistics) == statistics


@pytest.mark.parametrize(("method", "steps"), [("bn_scaffold", 2), ("lockstep", 1)])
def test_a_secure_sum_is_explained_by_the_images_of_all_its_sites_and_not_of_some(method, steps):
    real = played(method=method, local={"steps": steps, "batch_size": 2}, privacy={"secure": True})
    assert len(set(real.positions)) == len(real.images) == 3 * steps * 2
    matcher = Matcher(real.seen, real.labels)
    assert matcher.distance(real.images) < 1e-3
    assert matcher.distance(torch.cat([real.images[:-2], real.images[-2:].flip(2)])) > 0.01


def test_a_secure_study_is_audited_beside_one_sites_update(tmp_path):
    overrides = ["method=lockstep", "local.batch_size=1", "privacy.secure=true", "simulate.sites=3"]
    found = audit(overrides=overrides, out=tmp_path, iterations=1, restarts=1)
    assert "a secure sum of 3 sites like site-1" in found["answer"]
    assert [each["figures"]["images"] for each in found["settings"][:2]] == [3, 1]
    assert found["settings"][1]["title"] == "One site's update, without masks"
    assert "sum of 3" in (tmp_path / "report.html").read_text()


def test_the_true_images_explain_a_lockstep_gradient_and_others_do_not():
    real = played(method="lockstep", local={"batch_size": 4})
    matcher = Matcher(real.seen, real.labels)
    assert matcher.distance(real.images) < 1e-3
    assert matcher.distance(real.images.flip(2)) > 0.05
    assert not real.seen.statistics


@pytest.mark.parametrize("method", ["fedavg", "bn_scaffold"])
def test_one_step_reveals_the_batchs_statistics_exactly(method):
    real = played(method=method, local={"steps": 1, "batch_size": 4})
    shared = real.seen.statistics["features.1"]
    maps = real.seen.network.features[0](real.images).detach()
    torch.testing.assert_close(shared.mean, maps.mean((0, 2, 3)), atol=1e-5, rtol=0)
    torch.testing.assert_close(shared.var, maps.var((0, 2, 3), unbiased=shared.unbiased), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("steps", "batch_size", "least"), [(1, 1, 1), (2, 16, 26)])
def test_labels_are_read_off_the_update(steps, batch_size, least):
    real = played(method="fedavg", local={"steps": steps, "batch_size": batch_size, "lr": 0.01})
    labels, recovered = recover_labels(real.seen, torch.Generator().manual_seed(0))
    assert recovered
    assert torch.minimum(labels.bincount(minlength=10), real.labels.bincount(minlength=10)).sum() >= least


def test_the_control_has_the_same_labels_and_none_of_the_images():
    resources, weights = site_and_weights(method="fedavg")
    split = arranged(resources, ["7", "3", "7"], 0)
    real = play_round(resources, split, weights)
    control = play_round(resources, with_other_images(split, real.positions, resources.data), weights)
    assert real.labels[:3].tolist() == [7, 3, 7]
    assert torch.equal(real.labels, control.labels)
    assert torch.cdist(real.images.flatten(1), control.images.flatten(1)).min() > 0.1


def test_scores_are_taken_after_pairing():
    originals = torch.rand(3, 1, 16, 16, generator=torch.Generator().manual_seed(0)) * 0.8
    paired = pair(originals, originals[[2, 0, 1]] + 0.1)
    # An error of 0.1 in every pixel is −10·log₁₀(0.01) = 20 dB.
    assert paired.psnr.tolist() == pytest.approx([20] * 3, abs=1e-4)
    # Flat images leave only SSIM's luminance term: (2·0.2·0.4 + 10⁻⁴)/(0.2² + 0.4² + 10⁻⁴).
    flat = torch.full((1, 1, 16, 16), 0.2)
    assert float(ssim(flat, 2 * flat)) == pytest.approx(0.1601 / 0.2001, abs=1e-3)


def test_a_real_image_is_rebuilt_unless_there_is_noise(shared_data, tmp_path):
    # A small hospital, cut from the real set.
    source = shared_data / "cifar10" / "train.zip"
    with zipfile.ZipFile(source) as archive, (tmp_path / "labels.csv").open("w", newline="") as sheet:
        names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        csv.writer(sheet).writerow(["image", "patient_id", "label"])
        for number, name in enumerate(names[:: len(names) // 20]):
            with archive.open(name) as file:
                Image.open(file).resize((32, 32)).save(tmp_path / f"{number}.png")
            csv.writer(sheet).writerow(
                [f"{number}.png", number, ["<b>benign</b>", "<b>other</b>"][number % 2]]
            )
    (tmp_path / "here.yaml").write_text(
        "images: .\nlabels: labels.csv\npolicy: {privacy: {max_epsilon: 1}}\n"
    )
    (tmp_path / "study.yaml").write_text("method: fedavg\nmodel: small_cnn\nsites: [elsewhere, here]\n")
    found = audit(
        tmp_path / "study.yaml",
        overrides=ONE_IMAGE,
        site_file=tmp_path / "here.yaml",
        out=tmp_path / "audit",
        compare=[["privacy.noise_multiplier=1", "privacy.unit=site"]],
        iterations=200,
        restarts=1,
    )
    plain, noisy = found["settings"]
    assert plain["figures"]["gain"] >= 5
    assert found["answer"] == "Images can be rebuilt from what here would send."
    # The noise has no seed, and what it leaves of the score is chance.
    assert abs(noisy["figures"]["gain"]) < 5
    assert noisy["figures"]["ssim"] < plain["figures"]["ssim"] - 0.2
    page = (tmp_path / "audit" / "report.html").read_text()
    assert page.count("data:image/png") == 6
    assert "Keep it at the site" in page
    assert "no guarantee" in page
    assert "<b>benign" not in page and "<b>other" not in page
    assert stat.S_IMODE((tmp_path / "audit").stat().st_mode) == 0o700
    assert not list(tmp_path.glob("*.privacy.json"))


def test_the_command_compares_the_usual_settings_and_keeps_an_earlier_audit(tmp_path, capsys):
    assert main(["audit", *QUICK, "--compare", "none", "--grant-labels", "--out", str(tmp_path / "a")]) == 0
    assert "given the true labels" in capsys.readouterr().out
    assert "More than a server has" in (tmp_path / "a" / "report.html").read_text()
    assert main(["audit", *QUICK, "--out", str(tmp_path / "a")]) == 0
    settings = json.loads((tmp_path / "a" / "audit.json").read_text())["settings"]
    assert [(row["batch_size"], row["statistics_sent"], bool(row["privacy"])) for row in settings] == [
        (2, True, False),
        (1, True, False),
        (1, False, False),
        (1, True, True),
    ]
    assert len(list(tmp_path.glob("a*/audit.json"))) == 2


def test_a_users_model_without_bn_gets_the_comparisons_that_suit_it(tmp_path, monkeypatch):
    (tmp_path / "audited_net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(64, 10))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    overrides = [
        "method=fedavg",
        "model=audited_net:Net",
        *ONE_IMAGE,
        "privacy={noise_multiplier: 0, unit: site}",
    ]
    found = audit(overrides=overrides, out=tmp_path / "audit", iterations=2)
    assert [row["title"] for row in found["settings"]] == ["The study's settings", "One image, no protection"]


def test_an_attack_that_makes_no_headway_does_not_reassure():
    originals = torch.rand(1, 1, 16, 16)
    grey = pair(originals, torch.full_like(originals, 0.5))
    verdicts = [
        Finding(
            "", [], "fedavg", trials=[Reconstruction(originals, ["a"], grey, grey, 1, 1000, stalled)]
        ).verdict()
        for stalled in (False, True)
    ]
    assert verdicts == ["not rebuilt", "stalled"]


def test_the_time_budget_cuts_the_attack_and_the_result_says_so(tmp_path):
    overrides = ["local.steps=2", "local.batch_size=16"]
    found = audit(overrides=overrides, out=tmp_path, compare=[], iterations=10**9, minutes=1e-6)
    assert found["settings"][0]["figures"]["iterations"] == 1
    assert found["settings"][0]["verdict"] == "cut short"


def test_it_starts_from_a_checkpoint_and_attacks_dp_sgd_too(tmp_path):
    model = ["method=fedavg", "model.norm=group", "local.steps=2", "local.batch_size=4"]
    run(overrides=[*model, "rounds=1", "simulate.data.limit=100"], engine="local", out=tmp_path / "run")
    found = {
        weights: audit(
            overrides=model,
            weights=weights and tmp_path / weights,
            out=tmp_path / "audit",
            compare=[["privacy.unit=image", "privacy.noise_multiplier=1"]],
            iterations=2,
        )["settings"]
        for weights in (None, "run", "run/model.safetensors")
    }
    initial, checkpoint, exported = (rows[0]["figures"]["psnr"] for rows in found.values())
    assert checkpoint == exported != initial
    assert math.isfinite(found[None][1]["privacy"]["epsilon"])
    assert found[None][1]["figures"]["images"] > 0


def test_a_round_too_large_is_reported_and_the_rest_are_audited(tmp_path):
    found = audit(overrides=["local.steps=200"], out=tmp_path, compare=[ONE_IMAGE], iterations=1)
    assert "6,400 images" in found["settings"][0]["not_audited_because"]
    assert "not audited" in found["answer"]
    assert found["settings"][1]["figures"]["images"] == 1


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--set", "method=fedgkt"], "treat the images as disclosed"),
        (["--set", "method=local_only"], "sends no weights"),
        (["--set", "method=lockstep", "--set", "compression.rank=2"], "compression"),
        (["--site", "nowhere"], "no site 'nowhere'"),
        (["--classes", "cat"], "too few images of 'cat'"),
        (["--weights", "absent"], "does not exist"),
        (["--iterations", "0"], "must be above 0"),
        (["--compare", "local.step=1"], "Did you mean 'steps'"),
        (["--set", "sites=[a, b]"], "--site-file"),
        (["--out", "."], "not an audit's"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(words, problem, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").touch()
    assert main(["audit", *words]) == 2
    assert problem in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
