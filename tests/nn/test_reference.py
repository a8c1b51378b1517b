"""Reference BN on real architectures, and pretrained weights by name."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torchvision.models import resnet18

import silonorm
from silonorm.cli.main import main
from silonorm.core.errors import ConfigError
from silonorm.nn.inputs import InputSpec
from silonorm.study import load_study
from silonorm.study.networks import initial_network, new_network
from support import make_study, need

HUB_NAME = "timm/resnet18.a1_in1k"


def lockstep(**model):
    return make_study(method="lockstep", model=model, local={})


def in_training(network, setup, inputs):
    with setup.normaliser(network).over(network.train()):
        return network(inputs)


@pytest.mark.parametrize("shape", [(3, 20, 12), (1, 50), (2, 4, 5, 6), (7, 1, 1), (7,)])
def test_the_images_follow_from_the_seed_for_any_shape(shape):
    images = InputSpec.of(shape).references(8, 1)
    assert images.shape == (8, *shape) and 0 <= images.min() < images.max() <= 1
    assert torch.equal(images, InputSpec.of(shape).references(8, 1))
    assert not torch.equal(images, InputSpec.of(shape).references(8, 2))


@pytest.mark.parametrize(("side", "count"), [(32, 32), (128, 16), (384, 2)])
def test_small_maps_get_more_images(side, count):
    network, setup = new_network(lockstep(name="resnet18"), 2, InputSpec(1, (side, side)))
    assert len(setup.reference_inputs(network)) == count


@pytest.mark.parametrize(
    "model",
    [
        {"name": "toys:Smooth", "arguments": {"dropout": 0.0}},
        {"name": "small_cnn", "freeze": ["features.0", "features.1"]},
        # Its BN layers have a fused activation.
        {
            "name": "timm:create_model",
            "arguments": {"model_name": "test_efficientnet"},
            "standardisation": "none",
        },
    ],
    ids=["dense", "partly frozen", "fused"],
)
def test_weights_start_with_their_function_and_no_image_sees_its_batch(model, tmp_path):
    side = 8 if model["name"] == "toys:Smooth" else 32
    trained = new_network(make_study(model=model), 10, InputSpec(1, (side, side)))[0].double()
    images = torch.rand(16, 1, side, side, dtype=torch.float64) ** 3
    for _ in range(20):
        trained.train()(images)
    save_file(trained.state_dict(), tmp_path / "w.safetensors")
    study = lockstep(**model, pretrained=tmp_path / "w.safetensors")
    network, setup, _, _ = initial_network(study, 10, InputSpec(1, (side, side)))
    expected, network = trained.eval()(images), network.double()
    torch.testing.assert_close(in_training(network, setup, images), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        in_training(network, setup, images[:1]), in_training(network, setup, images)[:1]
    )
    setup.finalise(network)
    torch.testing.assert_close(network.eval()(images), in_training(network, setup, images))


def test_dropout_does_not_reach_the_statistics():
    network, setup = new_network(
        lockstep(name="toys:Smooth", arguments={"dropout": 0.5}), 10, InputSpec(1, (8, 8))
    )
    setup.finalise(network)
    first = network.layers[6].running_var.clone()
    setup.finalise(network)
    assert torch.equal(network.layers[6].running_var, first) and network.layers[4].training


def test_such_a_model_is_not_adapted_to_real_images(tmp_path, capsys):
    silonorm.run(
        overrides=["method=lockstep", "rounds=1", "evaluation.replicates=0"], engine="local", out=tmp_path
    )
    assert main(["predict", str(tmp_path), str(tmp_path), "--adapt", str(tmp_path)]) == 2
    assert "--adapt would spoil" in capsys.readouterr().err


@pytest.fixture(scope="module")
def from_the_hub():
    try:
        return load_file(hf_hub_download(HUB_NAME, "model.safetensors"))
    except Exception as error:
        need(False, f"needs {HUB_NAME} from Hugging Face: {error}")


@pytest.mark.parametrize("method", ["lockstep", "bn_scaffold"])
@torch.no_grad()
def test_weights_from_the_hub_keep_their_function_and_are_fitted_for_sgd(method, from_the_hub):
    (original := resnet18()).load_state_dict(from_the_hub)
    study = load_study(None, [f"method={method}", "model=resnet18", f"model.pretrained={HUB_NAME}"])
    with torch.enable_grad():
        network, setup, record, _ = initial_network(study, 1000, InputSpec(3, (64, 64)))
    images = 4 * InputSpec.of((3, 64, 64)).references(4, 7) - 2
    logits = in_training(network, setup, images) if method == "lockstep" else network.eval()(images)
    torch.testing.assert_close(logits, original.eval()(images), atol=2e-3, rtol=1e-3)
    expected = original.layer4[1].conv2.weight.norm() if method == "lockstep" else (2 * 512) ** 0.5
    assert network.layer4[1].conv2.weight.norm() == pytest.approx(float(expected), rel=1e-3)
    assert (record.name, len(record.sha256)) == (HUB_NAME, 64)


def test_a_file_is_never_taken_for_a_name_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "bare").touch()
    for typed in ("weights/bare", "weights/absent.pth", "pretrained/bare", "./timm/resnet18"):
        (tmp_path / "study.yaml").write_text(f"model: {{pretrained: {typed}}}")
        assert load_study(tmp_path / "study.yaml").model.pretrained == tmp_path / typed
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="weights/typo is no file, and Hugging Face"):
        initial_network(lockstep(pretrained="weights/typo"), 10, InputSpec(1, (8, 8)))
