"""Starting weights, as people save them."""

import hashlib
import json
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import nn

import user_models
from silonorm.core.errors import ConfigError
from silonorm.core.files import write_tensors
from silonorm.federation.local import run_locally
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.pretrained import WeightsFile, load_weights
from silonorm.nn.models.zoo import Architecture
from silonorm.nn.settings import ModelSettings
from silonorm.results.model import load_model
from silonorm.study.file import evaluating
from silonorm.study.networks import initial_network, new_network
from support import ROOT, largest_gap, make_study, need


def architecture(shape=(1, 8, 8), classes=3, **settings):
    return Architecture(ModelSettings(**settings), classes, InputSpec.of(shape))


def build(shape=(1, 8, 8), seed=0, **settings):
    return architecture(shape, **settings).build(seed)


def trained(network):
    for tensor in network.state_dict().values():
        tensor += 1
    return network.state_dict()


def loaded(source, path, shape=(1, 8, 8), **settings):
    (save_file if path.suffix == ".safetensors" else torch.save)(source, path)
    network = build(shape, **settings)
    load_weights(network, architecture(shape, pretrained=path, **settings))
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
    load_weights(network, architecture(name=model, pretrained=path), classes)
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
    again = Architecture(settings, len(classes), InputSpec.of(shape))
    network, images = again.build(seed=1), stored.inputs(torch.rand(4, *shape))
    record = load_weights(network, again, classes[::-1])
    torch.testing.assert_close(network.eval()(images), stored.network(images).flip(1))
    assert record == WeightsFile("model.safetensors", hashlib.sha256(path.read_bytes()).hexdigest())


def test_imagenet_weights_come_from_torchvisions_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    source = torchvision.models.squeezenet1_1().state_dict()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(source, tmp_path / "hub/checkpoints" / name)
    squeezenet = architecture((1, 32, 32), name="torchvision.models:squeezenet1_1", pretrained="imagenet")
    assert load_weights(network := squeezenet.build(seed=0), squeezenet).name == name
    assert torch.equal(network.features[0].weight, source["features.0.weight"])


def test_one_channel_weights_see_the_grey_of_three_channels(tmp_path):
    source = torchvision.models.resnet18(num_classes=3).eval()
    source.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    network, images = build(name="resnet18").eval(), torch.randn(2, 3, 32, 32)
    network.load_state_dict(loaded(source.state_dict(), tmp_path / "w.safetensors", name="resnet18"))
    torch.testing.assert_close(network(images), source(images.mean(dim=1, keepdim=True)), atol=1e-4, rtol=0)


def test_every_kernel_that_sees_the_image_is_adapted(tmp_path):
    grey, colour = build(name="unet", seed=1).eval(), build((3, 8, 8), name="unet").eval()
    colour.load_state_dict(loaded(grey.state_dict(), tmp_path / "w.pt", (3, 8, 8), name="unet"))
    images = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(colour(images.repeat(1, 3, 1, 1)), grey(images))


def of_timm(model_name, **arguments):
    return {"name": "timm:create_model", "arguments": {"model_name": model_name, **arguments}}


@pytest.mark.parametrize(
    ("name", "arguments", "sides"),
    [
        ("vit_tiny_patch16_224", {"depth": 1}, (32, 80)),
        ("vit_small_patch14_reg4_dinov2", {"depth": 1}, (28, 28)),
        ("deit_tiny_distilled_patch16_224", {"depth": 1}, (96, 96)),
        ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24}, (96, 96)),
    ],
)
def test_a_transformer_at_another_size_gets_the_weights_that_timm_gives_it(name, arguments, sides, tmp_path):
    source = timm.create_model(name, img_size=64, num_classes=3, **arguments).state_dict()
    source, path = {key: torch.randn_like(each) for key, each in source.items()}, tmp_path / "w.safetensors"
    found = loaded(source, path, (3, *sides), **of_timm(name, img_size=sides, **arguments))
    overlay = {"file": str(path), "num_classes": 3}
    theirs = timm.create_model(
        name, True, pretrained_cfg_overlay=overlay, img_size=sides, num_classes=3, **arguments
    )
    assert largest_gap(found, theirs.state_dict()) < 1e-6


def test_torchvisions_transformer_takes_its_published_names_at_another_size(tmp_path):
    sizes = {"patch_size": 8, "num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 8}
    source = torchvision.models.VisionTransformer(32, **sizes).state_dict()
    source["encoder.pos_embedding"][0, 1:] = torch.arange(4.0).repeat_interleave(4)[:, None]
    published = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): each
        for name, each in source.items()
    }
    model = {"name": "torchvision.models:VisionTransformer", "arguments": sizes | {"image_size": 48}}
    positions = loaded(published, tmp_path / "w.pt", (3, 48, 48), **model)["encoder.pos_embedding"][0]
    assert torch.equal(positions[0], source["encoder.pos_embedding"][0, 0])
    rows = positions[1:, 0].view(6, 6)
    assert (rows.diff(dim=0) > 0).all() and rows.diff(dim=1).abs().max() < 1e-6


SMALL_VIT = of_timm("vit_tiny_patch16_224", img_size=8, patch_size=4, depth=1, embed_dim=12)
ONE_ROUND = {"method": "fedavg", "rounds": 1, "simulate": {"sites": 2, "data": {"limit": 40}}}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def scaling_of(study, shape=(3, 8, 8)):
    """The mean and the deviation by which the study's network gets its pixels."""
    network, setup = new_network(study, 10, InputSpec.of(shape))
    images = torch.stack([torch.zeros(shape), torch.ones(shape)])
    black, white = setup.architecture.inputs(network, images)[:, :, 0, 0]
    std = 1 / (white - black)
    return {"mean": pytest.approx((-black * std).tolist()), "std": pytest.approx(std.tolist())}


def test_a_pretrained_timm_model_keeps_its_own_scaling_from_training_to_the_next_study(tmp_path):
    model = of_timm("test_resnet", pretrained_cfg_overlay=IMAGENET)
    source = timm.create_model(num_classes=10, **model["arguments"]).eval()
    save_file(source.state_dict(), weights := tmp_path / "w.safetensors")
    model |= {"pretrained": weights, "norm": "frozen"}
    study = make_study(model=model, local={"lr": 1e-12}, **ONE_ROUND)
    run_locally(study, tmp_path / "run")
    images = torch.rand(4, 1, 8, 8)
    mean, std = torch.tensor([*IMAGENET.values()])[..., None, None]
    stored = load_model(tmp_path / "run")
    torch.testing.assert_close(
        stored.network(stored.inputs(images)), source((images - mean) / std), atol=1e-4, rtol=0
    )
    again = make_study(model=of_timm("test_resnet") | {"pretrained": tmp_path / "run/model.safetensors"})
    assert scaling_of(again) == IMAGENET == scaling_of(evaluating(study, tmp_path / "run"))


def test_a_timm_model_that_was_stored_without_a_scaling_keeps_raw_pixels(tmp_path):
    header = {"format": 1, "model": SMALL_VIT | {"pretrained": None}}
    write_tensors(weights := tmp_path / "model.safetensors", build(**SMALL_VIT).state_dict(), header)
    raw = {"mean": [0, 0, 0], "std": [1, 1, 1]}
    assert scaling_of(make_study(model=SMALL_VIT | {"pretrained": weights})) == raw
    assert scaling_of(make_study(model=SMALL_VIT)) == raw


def test_a_site_learns_the_scaling_from_the_hubs_name_and_the_server_checks_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: tmp_path / name)
    by_name = make_study(
        model=SMALL_VIT | {"pretrained": "timm/vit_base_patch16_224.mae@main"}, method="fedavg"
    )
    other = make_study(model=SMALL_VIT | {"pretrained": "lab/encoder"}, method="fedavg")
    assert scaling_of(by_name) == IMAGENET
    assert scaling_of(other) == {"mean": [0.5] * 3, "std": [0.5] * 3}
    digests = {
        new_network(each, 10, InputSpec(3, (8, 8)))[1].roles.layout_digest for each in (by_name, other)
    }
    assert len(digests) == 2

    save_file(build((3, 8, 8), **SMALL_VIT).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": IMAGENET}))
    assert (
        scaling_of(make_study(model=SMALL_VIT | {"pretrained": tmp_path / "model.safetensors"})) == IMAGENET
    )
    initial_network(by_name, 10, InputSpec(3, (8, 8)))
    with pytest.raises(ConfigError, match=r"Set model.standardisation: \{mean: \[0.485, 0.456, 0.406\]"):
        initial_network(other, 10, InputSpec(3, (8, 8)))


def test_the_same_weights_by_revision_by_path_and_through_timm_give_one_start(tmp_path):
    try:
        cached = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except Exception as error:
        need(False, f"needs timm/resnet18.a1_in1k from Hugging Face: {error}")
    pinned = f"timm/resnet18.a1_in1k@{cached.parent.name}"
    models = [
        of_timm("resnet18") | {"pretrained": pinned},
        of_timm("resnet18") | {"pretrained": shutil.copy(cached, tmp_path / "copy.safetensors")},
        of_timm("resnet18", pretrained=True),
    ]
    first, *others = (initial_network(make_study(model=model), 2, InputSpec(1, (32, 32))) for model in models)
    assert first.pretrained.name == pinned
    for other in others:
        assert largest_gap(first.network.state_dict(), other.network.state_dict()) == 0
        assert other.setup.model.standardisation == first.setup.model.standardisation


def test_the_hub_is_asked_for_the_revision(monkeypatch):
    def refuse(repository, name, revision):
        raise OSError(f"no {revision} in {repository}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(ConfigError, match="no refs/pr/1 in lab/encoder"):
        initial_network(make_study(model={"pretrained": "lab/encoder@refs/pr/1"}), 2, InputSpec(1, (8, 8)))


def test_only_the_server_lets_a_library_fetch_weights_and_only_if_asked(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr("torch.utils.model_zoo.load_url", offline)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    efficient = {"name": "monai.networks.nets:EfficientNetBN", "arguments": {"model_name": "efficientnet-b0"}}
    build((1, 32, 32), **efficient)
    build((1, 32, 32), name="torchvision.models.segmentation:lraspp_mobilenet_v3_large")
    efficient["arguments"]["pretrained"] = True
    with pytest.raises(ConfigError, match="EfficientNetBN for weights, and it gave none: no network"):
        load_weights(build((1, 32, 32), **efficient), architecture((1, 32, 32), **efficient))

    model = {"name": "torchvision.models:squeezenet1_1", "arguments": {"weights": "DEFAULT"}}
    network, source = build((1, 32, 32), **model), trained(torchvision.models.squeezenet1_1())
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **options: source)
    load_weights(network, architecture((1, 32, 32), **model))
    assert torch.equal(network.features[0].weight, source["features.0.weight"])
