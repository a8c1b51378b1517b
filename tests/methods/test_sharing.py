"""The rows of the sharing table on real architectures, and FixBN."""

import pytest
import torch
from safetensors.torch import load_file

from silonorm.core.errors import ConfigError, RunError
from silonorm.federation.local import run_locally
from silonorm.nn.inputs import InputSpec
from silonorm.study.networks import initial_network
from support import final_model, largest_gap, make_study
from wiretap import Wiretap


def staying(method, model, shape=(1, 8, 8)):
    study = make_study(method=method, model=model)
    network, setup, _, _ = initial_network(study, 10, InputSpec.of(shape))
    return study.method.plan().stays(setup), set(network.state_dict())


def test_fedbn_keeps_all_20_bn_layers_of_resnet18():
    stays, everything = staying("fedbn", "resnet18", (3, 32, 32))
    layers = {name.rpartition(".")[0] for name in stays}
    assert len(layers) == 20 and len(stays) == 20 * 5
    assert {"bn1", "layer2.0.downsample.1", "layer4.1.bn2"} <= layers
    assert all(
        "conv" in name or "downsample.0" in name or name.startswith("fc.") for name in everything - stays
    )


@pytest.mark.parametrize(
    ("model", "shape", "head"),
    [
        ("resnet18", (3, 32, 32), "fc"),
        ("densenet121", (1, 32, 32), "classifier"),
        ("user_models:Signal", (1, 12), "decide"),
    ],
)
def test_fedper_keeps_the_head_and_lg_fedavg_all_else(model, shape, head):
    assert staying("fedper", model, shape)[0] == {f"{head}.weight", f"{head}.bias"}
    stays, everything = staying("lg_fedavg", model, shape)
    assert everything - stays == {f"{head}.weight", f"{head}.bias"}


def test_a_head_that_is_no_module_is_found_with_what_follows_it():
    stays, everything = staying("fedper", "user_models:Tied")
    assert stays == {"prototypes"} | {name for name in everything if name.startswith("scores.")}


def test_a_named_head_takes_whole_modules_and_not_names_that_start_alike():
    stays, _ = staying({"name": "fedper", "head": ["features.1", "classifier"]}, "small_cnn")
    assert {name.rpartition(".")[0] for name in stays} == {"features.1", "classifier"}


@pytest.mark.parametrize(
    ("method", "model", "cause"),
    [
        ({"name": "fedper", "head": "clasifier"}, "small_cnn", "Did you mean 'classifier'"),
        ({"name": "lg_fedavg", "head": ["features", "classifier"]}, "small_cnn", "all of small_cnn's are in"),
        ({"name": "fedper", "head": "pool"}, "small_cnn", "none of small_cnn's are in"),
        ("fedbn", "user_models:Shortcut", "has none"),
        ("fedbn", {"norm": "group"}, "norm: group has none"),
        ("fixbn", {"norm": "group"}, "norm: group has none"),
        ("fedtan", {"norm": "group"}, "norm: group has none"),
        ({"name": "fixbn", "switch_round": 4}, "small_cnn", "ends after round 3"),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused(method, model, cause):
    with pytest.raises(ConfigError, match=cause):
        staying(method, model)


def test_fedbn_sites_differ_in_their_bn_layers_alone(tmp_path):
    run_locally(make_study(method="fedbn"), tmp_path)
    first, second = (load_file(tmp_path / "sites" / f"site-{n}" / "model.safetensors") for n in (1, 2))
    differing = {name.rpartition(".")[0] for name in first if not torch.equal(first[name], second[name])}
    assert differing == {"features.1", "features.4", "features.7", "features.10"}


def test_fixbn_is_fedavg_until_the_switch(tmp_path):
    run_locally(make_study(method="fedavg"), tmp_path / "fedavg")
    run_locally(make_study(method={"name": "fixbn", "switch_round": 3}), tmp_path / "fixbn")
    assert largest_gap(final_model(tmp_path / "fedavg"), final_model(tmp_path / "fixbn")) == 0


def test_fixbn_freezes_the_statistics_half_way_and_goes_on_training(tmp_path):
    run = Wiretap(make_study(method="fixbn", rounds=4), tmp_path).run()
    assert run.summary["details"] == {"switch_round": 2}

    def moved(name):
        return [
            bool(reply.tensors[f"model_change/{name}"].any()) for reply in run.replies("trained", "site-1")
        ]

    assert moved("features.4.running_var") == [True, True, False, False]
    assert moved("features.4.weight") == [True] * 4


def test_with_frozen_statistics_one_step_of_all_sites_is_the_centralised_step(tmp_path):
    """Nothing then ties a sample to its batch, so the classes may be dealt out in any way."""
    local = {"steps": 1, "batch_size": 1000, "warmup_rounds": 0}
    for sites in (1, 3):
        study = make_study(
            method={"name": "fixbn", "switch_round": 0},
            model="user_models:Branching",
            local=local,
            simulate={"sites": sites, "data": {"limit": 60}},
        )
        run_locally(study, tmp_path / str(sites))
    assert largest_gap(final_model(tmp_path / "1"), final_model(tmp_path / "3")) < 1e-12


def test_fixbn_survives_its_switch_on_sites_of_disjoint_classes(tmp_path, monkeypatch):
    """So shallow a network overflows only at a high rate, which round 1 bears under batch statistics."""
    local = {"lr": 2, "warmup_rounds": 0, "schedule": "constant"}
    study = make_study(method="fixbn", rounds=2, local=local, simulate={"sites": 5, "data": {"limit": 300}})
    assert run_locally(study, tmp_path / "clipped")["status"] == "finished"
    monkeypatch.setattr("silonorm.methods.fixbn.CLIP", None)
    with pytest.raises(RunError, match=r"Round 2 .* diverged"):
        run_locally(study, tmp_path / "as published")
