"""A name on Hugging Face, or a folder, is enough."""

import json
import runpy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import hubs
import silonorm
from silonorm.federation.site.policy import require_permission
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models import backbone
from silonorm.privacy.policy import SitePolicy
from silonorm.study import load_study
from silonorm.study.file import load_job_study
from silonorm.study.networks import initial_network
from support import ROOT, need


def study_with(folder, model, **keys):
    return load_study(hubs.write_study(folder / "study.yaml", sites=["a", "b"], model=model, **keys))


def offline(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)


def test_dinov2_in_either_format_gives_timms_own_maps_at_another_size(tmp_path):
    import timm

    try:
        theirs = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=(42, 28))
        backbone.from_hub("facebook/dinov2-small", "model.safetensors")
    except (OSError, silonorm.ConfigError) as error:
        need(False, f"needs DINOv2 from Hugging Face: {error}")
    study, grey = study_with(tmp_path, "facebook/dinov2-small"), torch.rand(2, 1, 42, 28)
    start, features = initial_network(study, 2, InputSpec(1, (42, 28))), []
    start.network.head.register_forward_pre_hook(lambda layer, inputs: features.append(inputs[0]))
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        start.network.eval()(start.setup.architecture.inputs(start.network, grey))
        maps = theirs.eval().get_intermediate_layers((grey - mean) / std, [5, 8, 11], norm=True)
    pools = torch.mean, torch.amax, partial(torch.std, correction=0), torch.amin
    expected = torch.cat([pool(tokens, 1) for tokens in maps for pool in pools], 1)
    torch.testing.assert_close(features[0], expected, atol=1e-3, rtol=1e-3)
    assert start.pretrained.name == "facebook/dinov2-small"

    # The experiment's cache changes nothing, whether it is being filled or read, with or without training.
    inputs = start.setup.architecture.inputs(start.network, grey)
    start.network.body.blocks[:6].requires_grad_(False)
    with runpy.run_path(str(ROOT / "benchmarks/untuned/frozen_cache.py"))["kept_in"](tmp_path / "cache"):
        for learns in (False, False, True):
            with torch.set_grad_enabled(learns):
                start.network(inputs)
            torch.testing.assert_close(features[-1], features[0], atol=1e-4, rtol=1e-4)
    assert len([*(tmp_path / "cache").iterdir()]) == 6


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet", "test_convnext"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 70, 45)])
def test_a_folder_gives_the_architecture_weights_and_scaling_at_any_size(tmp_path, architecture, shape):
    source = load_file(hubs.published(tmp_path / "weights", architecture, mean=0.3) / "model.safetensors")
    study = study_with(tmp_path, "weights")
    start = initial_network(study, 2, InputSpec.of(shape))
    assert (study.model.name, start.setup.model.standardisation.mean) == (f"timm/{architecture}", (0.3,))
    loaded = start.network.body.state_dict()
    assert all(torch.equal(each, source[name]) for name, each in loaded.items() if name != "pos_embed")


def test_weights_of_another_architecture_are_refused(tmp_path, resnet):
    study = study_with(tmp_path, {"name": "timm/test_vit", "pretrained": f"{resnet}/model.safetensors"})
    with pytest.raises(silonorm.ConfigError, match="does not fit test_vit"):
        initial_network(study, 2, InputSpec(1, (32, 32)))


def test_another_owners_name_is_looked_up_by_the_coordinator_and_never_by_a_site(
    tmp_path, resnet, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: f"{resnet}/{name}")
    model = study_with(tmp_path, "someone/tuned").model
    assert (model.name, model.pretrained) == ("timm/test_resnet", "someone/tuned")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    for name in ("someone/tuned", resnet):
        with pytest.raises(silonorm.ConfigError, match="unknown model"):
            load_job_study(hubs.write_study(tmp_path / "job.yaml", sites=["a"], model=name))


def test_a_site_needs_no_line_of_policy_and_may_still_refuse(tmp_path):
    study = study_with(tmp_path, "timm/resnet50.a1_in1k@main")
    assert (study.model.name, study.model.pretrained) == (
        "timm/resnet50.a1_in1k",
        "timm/resnet50.a1_in1k@main",
    )
    require_permission(study, SitePolicy(), "a", simulated=False)
    with pytest.raises(silonorm.ConfigError, match=r"policy\.models"):
        require_permission(study, SitePolicy(models=("resnet18",)), "a", simulated=False)


def test_the_rate_follows_the_family(tmp_path):
    by_arguments = {"name": "timm:create_model", "arguments": {"model_name": "vit_small_patch14_dinov2"}}
    by_arguments["pretrained"] = "timm/vit_small_patch14_dinov2.lvd142m"
    models = "facebook/dinov2-small", by_arguments, "timm/resnet50.a1_in1k"
    named, built, convolutional = (study_with(tmp_path, each, method="lockstep").local.lr for each in models)
    assert named == built < convolutional / 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "has no config.json that can be read"),
        (
            {"model_type": "bert", "auto_map": {"AutoModel": "code.Model"}},
            "neither in timm's format nor a DINOv2",
        ),
        ({"architecture": "hf-hub:someone/code"}, "unknown model"),
    ],
)
def test_a_folder_that_names_no_known_architecture_is_refused(tmp_path, config, cause):
    (tmp_path / "weights").mkdir()
    if config:
        (tmp_path / "weights/config.json").write_text(json.dumps(config))
    with pytest.raises(silonorm.ConfigError, match=cause):
        study_with(tmp_path, "weights")


def test_a_misspelt_architecture_gets_the_nearest_name(tmp_path):
    with pytest.raises(silonorm.ConfigError, match="Did you mean 'resnet50'"):
        initial_network(study_with(tmp_path, "timm/resnt50.a1_in1k"), 2, InputSpec(1, (32, 32)))


def test_an_offline_server_is_told_which_files_to_bring(tmp_path, sites, monkeypatch):
    offline(monkeypatch)
    monkeypatch.setattr("silonorm.study.recipe.TRANSFORMER", "timm/test_vit.r160_in1k")
    bring = r"bring model.safetensors and config.json from https://huggingface.co/timm/test_vit.r160_in1k/"
    with pytest.raises(silonorm.ConfigError, match=bring):
        hubs.run(tmp_path, sites, sites=["a"], images={"size": 32})


@pytest.mark.parametrize(
    ("architecture", "share", "last"),
    [
        ("vit_small_patch14_dinov2", 1 / 2, "body.blocks.5"),
        ("vit_small_patch14_dinov2", 1 / 3, "body.blocks.3"),
        ("resnet18", 1 / 2, "body.layer1"),
        ("resnet18", 1 / 3, "body.bn1"),
    ],
)
def test_the_early_parts_are_whole_stages(architecture, share, last):
    assert backbone.early_parts(architecture, share)[-1] == last


@pytest.mark.parametrize(
    ("architecture", "features"), [("resnet18", 4 * (128 + 256 + 512)), ("resnet50", 2 * (512 + 1024 + 2048))]
)
def test_a_wide_body_is_pooled_in_fewer_ways_so_that_the_probe_still_fits(architecture, features):
    with torch.device("meta"):
        assert backbone.Backbone(architecture, 2, (64, 64)).head.in_features == features


def test_a_map_of_one_cell_has_a_finite_gradient():
    network = backbone.Backbone("test_resnet", 2, (32, 32))
    network(torch.rand(2, 1, 32, 32)).sum().backward()
    assert all(each.grad.isfinite().all() for each in network.parameters() if each.grad is not None)
