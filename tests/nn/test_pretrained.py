"""Starting weights, as people save them."""

import hashlib
from argparse import Namespace

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import user_models
from silonorm.artifacts.model import load_model
from silonorm.core.errors import ConfigError
from silonorm.core.files import write_tensors
from silonorm.nn.models.pretrained import WeightsFile, load_pretrained
from silonorm.nn.models.zoo import build_network
from silonorm.nn.settings import ModelSettings
from support import ROOT, largest_gap


def build(shape=(1, 8, 8), classes=3, seed=0, **settings):
    return build_network(ModelSettings(**settings), classes, shape, seed)


def trained(network):
    for tensor in network.state_dict().values():
        tensor += 1
    return network.state_dict()


def loaded(source, path, shape=(1, 8, 8), **settings):
    (save_file if path.suffix == ".safetensors" else torch.save)(source, path)
    network = build(shape, **settings)
    load_pretrained(network, ModelSettings(pretrained=path, **settings), shape)
    return network.state_dict()


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_pretrained_weights_load_but_for_a_head_with_other_classes(suffix, tmp_path):
    source = trained(build(classes=1000, seed=1))
    found = loaded(source, tmp_path / f"weights{suffix}")
    head = {name: tensor for name, tensor in build().state_dict().items() if name.startswith("classifier")}
    assert largest_gap(found, source | head) == 0


def test_the_head_that_may_differ_is_the_one_that_runs_last(tmp_path):
    source = trained(user_models.Signal(7, 1))
    found = loaded(source, tmp_path / "w.safetensors", (1, 12), name="user_models:Signal")
    assert found["decide.weight"].shape == (3, 8) and torch.equal(found["again.bias"], source["again.bias"])


def test_pretrained_bn_layers_start_both_branches_of_a_mix_and_plain_gn(tmp_path):
    source = trained(build(seed=1))
    mixed = loaded(source, tmp_path / "w.safetensors", norm="mix", alpha=(0.25, 0.5))
    for name in ("batch.weight", "batch.running_var", "group.weight", "group.bias"):
        assert torch.equal(mixed[f"features.4.{name}"], source[f"features.4.{name.partition('.')[2]}"])
    grouped = loaded(source, tmp_path / "w.safetensors", norm="group")
    assert torch.equal(grouped["features.4.weight"], source["features.4.weight"])
    again = loaded(dict(mixed), tmp_path / "mixed.safetensors", norm="mix", alpha=(1, 0.5))
    assert (mixed["features.4.alpha"].tolist(), again["features.4.alpha"].tolist()) == ([0.25, 0.5], [1, 0.5])


def test_weights_of_another_model_and_files_with_code_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"does not fit small_cnn.*features\.0\.weight"):
        loaded(build(arguments={"width": 4}).state_dict(), tmp_path / "narrow.safetensors")
    with pytest.raises(ConfigError, match="tensors alone"):
        loaded(build(), tmp_path / "whole_module.pth")


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda weights, _: nn.DataParallel(weights).state_dict(),
        lambda weights, _: under("_orig_mod.module.", weights.state_dict()),
        lambda weights, _: {"state_dict": under("model.", weights.state_dict()), "epoch": 3},
        lambda weights, other: {
            "model_ema": under("module.", other.state_dict()),
            "model": weights.state_dict(),
            "optimizer": torch.optim.Adam(weights.parameters()).state_dict(),
            "args": Namespace(lr=0.1, out=ROOT),
            "best_auc": np.float64(0.8),
        },
    ],
    ids=["DataParallel", "compiled", "Lightning", "training script"],
)
def test_weights_load_from_a_wrapped_model_or_a_checkpoint(saved, tmp_path):
    source = build(seed=1)
    assert largest_gap(loaded(saved(source, build(seed=2)), tmp_path / "w.pt"), source.state_dict()) == 0


def test_a_file_of_two_models_is_refused_with_their_names(tmp_path):
    with pytest.raises(ConfigError, match="several models that fit, under 'student' and 'teacher'"):
        loaded({"student": build().state_dict(), "teacher": build(seed=1).state_dict()}, tmp_path / "w.pt")


SLIM = {"name": "monai.networks.nets:ResNet", "shape": (1, 16, 16)}


def resnet_of(layers):
    return {"block": "basic", "layers": layers, "block_inplanes": [2, 2, 4, 4]}


def test_weights_of_a_deeper_model_are_refused(tmp_path):
    deeper = build(**SLIM, arguments=resnet_of([1, 2, 1, 1])).state_dict()
    with pytest.raises(ConfigError, match=r"layers that the model lacks, such as layer2\.1\.conv1\.weight"):
        loaded(under("module.", deeper), tmp_path / "w.pt", **SLIM, arguments=resnet_of([1, 1, 1, 1]))


@pytest.mark.parametrize("head", ["classifier.1", "fc", "projection.layers.0"])
def test_a_head_under_another_name_is_no_deeper_model(head, tmp_path):
    body = under("features.", trained(build(seed=1).features))
    found = loaded(body | under(f"{head}.", nn.Linear(1024, 14).state_dict()), tmp_path / "w.pt")
    assert largest_gap(found, build().state_dict() | body) == 0


def test_an_auxiliary_head_with_other_classes_is_replaced_too(tmp_path):
    model = {"name": "awkward_models:Several"}
    source, fresh = trained(build(classes=1000, seed=1, **model)), build(**model).state_dict()
    heads = {name: fresh[name] for name in fresh if name.startswith(("main", "auxiliary.1"))}
    assert largest_gap(loaded(source, tmp_path / "w.pt", **model), source | heads) == 0


def test_weights_for_colour_treat_a_grey_image_as_three_copies_of_it(tmp_path):
    colour, grey, images = build((3, 8, 8), seed=1).eval(), build().eval(), torch.rand(2, 1, 8, 8)
    grey.load_state_dict(loaded(colour.state_dict(), tmp_path / "w.pt"))
    torch.testing.assert_close(grey(images), colour(images.repeat(1, 3, 1, 1)))


def warm_start(tmp_path, model, classes):
    source, path = build(name=model, seed=1), tmp_path / "model.safetensors"
    source.train()(torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0)))
    write_tensors(path, source.state_dict(), {"format": 1, "classes": ["benign", "malignant", "normal"]})
    network = build(name=model)
    load_pretrained(network, ModelSettings(name=model, pretrained=path), (1, 8, 8), classes)
    return source.eval(), network.eval()


@pytest.mark.parametrize("model", ["small_cnn", "user_models:Tied"])
def test_our_own_models_head_is_matched_to_the_classes_by_name(model, tmp_path):
    source, network = warm_start(tmp_path, model, ("normal", "benign", "malignant"))
    images = torch.rand(4, 1, 8, 8)
    torch.testing.assert_close(network(images), source(images)[:, [2, 0, 1]])


def test_our_own_models_head_is_replaced_when_the_names_differ(tmp_path):
    source, network = warm_start(tmp_path, "small_cnn", ("fatty", "scattered", "dense"))
    assert largest_gap(network.features.state_dict(), source.features.state_dict()) == 0
    assert largest_gap(network.classifier.state_dict(), build().classifier.state_dict()) == 0


def test_a_head_that_cannot_be_reordered_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="in the order benign, malignant, normal"):
        warm_start(tmp_path, "awkward_models:TwoHeads", ("normal", "benign", "malignant"))


def test_a_model_of_the_first_release_is_matched_by_name_and_recorded():
    path = ROOT / "tests/formats/v1/comparison/runs/bn_scaffold/seed-0/model.safetensors"
    stored = load_model(path.parent)
    shape, classes = stored.description.image_shape, stored.description.classes
    settings = stored.description.model.model_copy(update={"pretrained": path})
    network, images = (
        build_network(settings, len(classes), shape, seed=1),
        stored.inputs(torch.rand(4, *shape)),
    )
    record = load_pretrained(network, settings, shape, classes[::-1])
    torch.testing.assert_close(network.eval()(images), stored.network(images).flip(1))
    assert record == WeightsFile("model.safetensors", hashlib.sha256(path.read_bytes()).hexdigest())


def test_imagenet_weights_come_from_torchvisions_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    source = torchvision.models.squeezenet1_1().state_dict()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(source, tmp_path / "hub/checkpoints" / name)
    settings = ModelSettings(name="torchvision.models:squeezenet1_1", pretrained="imagenet")
    network = build_network(settings, 2, (1, 32, 32), seed=0)
    assert load_pretrained(network, settings, (1, 32, 32)).name == name
    assert torch.equal(network.features[0].weight, source["features.0.weight"])
