"""Lockstep is pooled training, and `centralized` is a plain PyTorch loop. All in float64."""

import json

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn
from torch.nn import functional

from silonorm.cli.main import main
from silonorm.core.errors import ConfigError, RunError
from silonorm.data.dataset import Split
from silonorm.federation.local import run_locally
from silonorm.nn.inputs import InputSpec
from silonorm.study import load_study, write_study
from silonorm.study.networks import initial_network
from silonorm.study.preflight import check_study, opening_remarks
from silonorm.training.loop import without_tiny_gradients
from silonorm.training.optimizers import local_spec
from support import final_model, largest_gap, make_study
from toys import absent, last_checkpoint, run_meddled

UNEQUAL = {"sites": 3, "data": {"limit": 90}, "partition": {"kind": "dirichlet", "sizes": [1, 2, 4]}}
CONSTANT = {"steps": 1, "batch_size": 6, "warmup_rounds": 0, "schedule": "constant"}
OPTIMISERS = {
    "momentum": (
        {"local": CONSTANT | {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}},
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.01),
    ),
    "adamw": (
        {"local": CONSTANT, "server": {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}},
        lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1),
    ),
}


def study_of(method, norm="batch", **keys):
    common = {
        "model": {"name": "toys:Unbiased", "norm": norm},
        "rounds": 6,
        "local": CONSTANT,
        "simulate": UNEQUAL,
    }
    return make_study(method=method, **common | keys)


@pytest.fixture
def batches(monkeypatch):
    """Every batch that is read for the network, in order. The data's digest reads without a stream."""
    read, original = [], Split.batch

    def recording(split, positions, stream=()):
        images, labels = original(split, positions, stream)
        if stream:
            read.append((images.double(), labels))
        return images, labels

    monkeypatch.setattr(Split, "batch", recording)
    return read


def weights_gap(network, folder):
    weights = dict(network.named_parameters())
    return largest_gap(
        {name: final_model(folder)[name] for name in weights}, {n: w.detach() for n, w in weights.items()}
    )


@pytest.mark.parametrize(("keys", "optimizer"), OPTIMISERS.values(), ids=OPTIMISERS)
def test_centralized_is_a_plain_pytorch_loop(keys, optimizer, batches, tmp_path):
    study = study_of("centralized", **keys | {"local": keys["local"] | {"steps": 2}})
    run_locally(study, tmp_path)
    network = initial_network(study, 10, InputSpec(1, (8, 8))).network.train()
    optimizer = optimizer(network.parameters())
    for images, labels in batches[:12]:
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    assert largest_gap(final_model(tmp_path), network.state_dict()) < 1e-10


@pytest.mark.parametrize("norm", ["reference", "frozen", "group", "batch", "mix"])
@pytest.mark.parametrize(
    "keys",
    [{"local": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "clip": 0.5}}, {"server": {"lr": 0.01}}],
    ids=["momentum", "adamw"],
)
def test_lockstep_equals_centralized_on_the_same_batches(norm, keys, tmp_path):
    """A batch of all images is the same for both, however unequal the sites."""
    keys = keys | {"local": keys.get("local", {}) | {"steps": 1, "batch_size": 100, "warmup_rounds": 2}}
    for method in ("lockstep", "centralized"):
        summary = run_locally(study_of(method, norm, **keys), tmp_path / method)
        if method == "lockstep":
            assert summary["exchanges"] == 6 * (5 if norm in ("batch", "mix") else 1)
    start = initial_network(study_of("lockstep", norm), 10, InputSpec(1, (8, 8))).network
    assert weights_gap(start, tmp_path / "lockstep") > 0.01
    assert largest_gap(final_model(tmp_path / "lockstep"), final_model(tmp_path / "centralized")) < 1e-9


def by_reference(network, reference, images):
    """The textbook form: R joins the batch, and each BN layer takes its statistics from R's rows."""
    x = torch.cat([reference, images])
    for layer in network.layers:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            x = x.movedim(1, -1)
            var, mean = torch.var_mean(x[: len(reference)].flatten(0, -2), 0, correction=0)
            x = ((x - mean) / (var + layer.eps).sqrt() * layer.weight + layer.bias).movedim(-1, 1)
        else:
            x = layer(x)
    return x[len(reference) :]


@pytest.mark.parametrize(("keys", "optimizer"), OPTIMISERS.values(), ids=OPTIMISERS)
def test_lockstep_is_a_plain_loop_on_the_sites_batches_and_exports_that_function(
    keys, optimizer, batches, tmp_path
):
    study = study_of("lockstep", "reference", **keys)
    shares = [site["weight"] for site in run_locally(study, tmp_path)["sites"].values()]
    network, setup, _, _ = initial_network(study, 10, InputSpec(1, (8, 8)))
    reference, optimizer = setup.reference_inputs(network), optimizer(network.parameters())
    for step in range(6):
        optimizer.zero_grad()
        for share, (images, labels) in zip(shares, batches[3 * step :][:3], strict=True):
            (share * functional.cross_entropy(by_reference(network, reference, images), labels)).backward()
        optimizer.step()
    assert weights_gap(network, tmp_path) < 1e-10
    (exported := type(network)(10)).load_state_dict(final_model(tmp_path))
    torch.testing.assert_close(exported.eval()(images), by_reference(network, reference, images))


def test_with_plain_bn_lockstep_is_a_plain_loop_on_the_joined_batch(batches, tmp_path):
    keys, optimizer = OPTIMISERS["momentum"]
    study = study_of("lockstep", federation={"weights": "equal"}, **keys)
    run_locally(study, tmp_path)
    network = initial_network(study, 10, InputSpec(1, (8, 8))).network.train()
    optimizer = optimizer(network.parameters())
    for step in range(6):
        images, labels = map(torch.cat, zip(*batches[3 * step :][:3], strict=True))
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    assert largest_gap(final_model(tmp_path), network.state_dict()) < 1e-10


@pytest.mark.parametrize("compression", [None, {"rank": 2}], ids=["whole", "low rank"])
def test_few_rounds_are_saved_and_a_resume_is_exact_with_absent_sites_too(compression, tmp_path):
    keys = {"rounds": 9, "compression": compression, "federation": {"min_sites": 2}}
    study = study_of(
        "lockstep", "reference", evaluation={"every": 4, "replicates": 0, "keep": "last"}, **keys
    )
    # site-2 misses the round that is saved, while its own last state is in memory alone.
    missing = {(4, "site-2"), (6, "site-1")}
    whole = run_meddled(study, tmp_path / "whole", absent(missing))
    assert [(each["round"], each["site"]) for each in whole["absences"]] == sorted(missing)
    with pytest.raises(RunError, match="Round 7"):
        run_meddled(study, tmp_path / "broken", absent(missing | {(7, "site-1"), (7, "site-3")}))
    assert last_checkpoint(tmp_path / "broken").record.round == 4
    with pytest.raises(RunError, match="Round 9"):
        run_meddled(study, tmp_path / "broken", absent(missing | {(9, "site-1"), (9, "site-3")}), resume=True)
    run_meddled(study, tmp_path / "broken", absent(missing), resume=True)
    assert largest_gap(final_model(tmp_path / "whole"), final_model(tmp_path / "broken")) == 0
    lines = (tmp_path / "broken" / "rounds.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == list(range(1, 10))


@pytest.mark.parametrize("method", ["lockstep", "centralized", "local_only"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("muon", 0.0077, 0.87)),
        (["local.lr=0.003"], ("adamw", 0.003, 0.9)),
        (["server.lr=0.01"], ("adamw", 0.01, 0.9)),
        (["server.optimizer=adamw"], ("adamw", 0.003, 0.9)),
        (["local.optimizer=adam"], ("adamw", 0.003, 0.9)),
        (["model.pretrained=imagenet"], ("adamw", 0.001, 0.9)),
        (["model.pretrained=false"], ("muon", 0.0077, 0.87)),
        (["local.optimizer=sgd"], ("sgd", 0.05, 0)),
        (["server.momentum=0.8"], ("sgd", 0.05, 0.8)),
        (["local.lr=0.2", "local.momentum=0.9"], ("sgd", 0.2, 0.9)),
        (["server.optimizer=adamw", "server.momentum=0.7"], ("adamw", 0.003, 0.7)),
        (["local.optimizer=adam", "local.lr=0.001", "server.optimizer=sgd"], ("sgd", 0.05, 0)),
        (["local.lr=0.1", "local.momentum=0.9", "server.optimizer=adamw"], ("adamw", 0.003, 0.9)),
    ],
)
def test_a_rate_alone_is_adamws_and_the_stored_study_shows_it(method, overrides, expected, tmp_path):
    study = load_study(None, [f"method={method}", *overrides])
    kind, lr, momentum, *_ = local_spec(study.local).summary().values()
    assert ((kind, lr, momentum), study.model.norm) == (expected, "reference")
    write_study(study, tmp_path / "study.yaml")
    stored = YAML(typ="safe").load(tmp_path / "study.yaml")
    assert (stored["local"]["optimizer"], stored["local"]["lr"], stored["server"]) == (*expected[:2], None)
    assert load_study(tmp_path / "study.yaml") == study


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["method=fedavg", "local.steps=1", "local.momentum=0.9"], "local.momentum has no effect"),
        (["method=lockstep", "local.lr=0.1", "server.lr=0.2"], "local.lr has no effect"),
        (
            ["method=centralized", "local.momentum=0.5", "server.optimizer=adamw"],
            "local.momentum has no effect",
        ),
        (["method=lockstep", "model.groups=4"], "model.groups has no effect"),
        (["model.reference_images=4"], "model.reference_images has no effect"),
        (["method=lockstep", "model.norm=frozen"], "without model.pretrained"),
        (["method=lockstep"], None),
        (["method=centralized", "local.steps=1", "local.momentum=0.9"], None),
        (["method=fedavg", "local.momentum=0.9", "server.momentum=0.9"], None),
    ],
)
def test_a_setting_without_effect_is_named(overrides, said):
    lines = opening_remarks(load_study(None, overrides))
    assert [said in line for line in lines] == ([True] if said else [])


def test_that_is_said_before_training_and_by_job_and_compare(tmp_path, capsys):
    study, lines = study_of("fedavg", rounds=1, local=CONSTANT | {"momentum": 0.9}), []
    run_locally(study, tmp_path / "run", progress=lines.append)
    assert lines[0].startswith("local.momentum has no effect")
    write_study(study, tmp_path / "study.yaml")
    for command, *flags in (["job"], ["compare", "--seeds", "1", "--workers", "1"]):
        assert main([command, str(tmp_path / "study.yaml"), "--out", str(tmp_path / command), *flags]) == 0
        assert "local.momentum has no effect" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=lockstep", "rounds=60", "local.steps=10"], "Set local.steps to 1 and rounds to 600"),
        (["method=lockstep", "local.epochs=1"], "takes one step a round"),
        (["method=fedavg", "compression.rank=4"], "is for method lockstep"),
        (["method=lockstep", "compression.rank=4", "federation.participation=0.5"], "participation: 1"),
        (["method=lockstep", "model.norm=batch", "privacy.noise_multiplier=1"], "in mid-round"),
        *(
            ([f"method={name}", "model.norm=reference"], "cannot take model.norm: reference")
            for name in ("bn_scaffold", "silobn", "fedbps", "fedgkt")
        ),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        check_study(load_study(None, overrides))


def test_an_image_that_is_surely_right_sends_back_no_subnormal_gradient():
    def gradient(outputs_of):
        logits = torch.tensor([[90.0, 0], [30, 0], [0, 1]], dtype=torch.float32, requires_grad=True)
        functional.cross_entropy(outputs_of(logits.clone()), torch.zeros(3, dtype=torch.long)).backward()
        return logits.grad

    plain, ours = gradient(lambda logits: logits), gradient(without_tiny_gradients)
    assert 0 < plain[0, 1] < torch.finfo(torch.float32).tiny
    assert not ours[0].any()
    assert torch.equal(ours[1:], plain[1:])
