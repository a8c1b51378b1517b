import pytest
import torch
from torch.nn import functional

from silonorm.nn import per_sample
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.zoo import Architecture
from silonorm.nn.settings import ModelSettings


def one_sample_at_a_time(network, images, labels):
    totals = {name: torch.zeros_like(p) for name, p in network.named_parameters() if p.requires_grad}
    for image, label in zip(images, labels, strict=True):
        network.eval().zero_grad()
        functional.cross_entropy(network(image[None]), label[None]).backward()
        for name, total in totals.items():
            if (gradient := network.get_parameter(name).grad) is not None:
                total += gradient**2 / len(labels)
    return totals


@pytest.mark.parametrize(
    ("settings", "shape", "samples", "vectorised"),
    [
        ({}, (1, 8, 8), 20, True),
        ({"norm": "group", "freeze": "features.0"}, (1, 8, 8), 5, True),
        ({"norm": "mix", "alpha": "learn"}, (1, 8, 8), 5, True),
        ({"norm": "mix", "alpha": (0, 1)}, (1, 8, 8), 12, True),
        ({"name": "resnet18"}, (3, 32, 32), 3, True),
        ({"name": "user_models:Signal"}, (1, 12), 5, True),
        ({"name": "user_models:Tied"}, (1, 8, 8), 5, True),
        ({"name": "user_models:Thrifty"}, (1, 8, 8), 5, False),
        ({"name": "user_models:Choosy"}, (1, 8, 8), 12, False),
    ],
)
def test_it_equals_a_loop_over_the_samples(settings, shape, samples, vectorised, monkeypatch):
    network = Architecture(ModelSettings(**settings), 3, InputSpec.of(shape)).build(seed=0).double()
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(samples, *shape, generator=generator).double()
    labels = torch.arange(samples) % 3
    network.train()(images)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    passes = []
    network.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(per_sample, "MEMORY_BUDGET", 400 << 20)

    found = per_sample.diagonal_fisher(network.train(), zip(images.split(7), labels.split(7), strict=True))

    # One pass measures the memory.
    assert (len(passes) - 1 < samples) == vectorised
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)
    torch.testing.assert_close(found, one_sample_at_a_time(network, images, labels), rtol=1e-9, atol=1e-14)


def test_it_is_that_of_the_loss_it_is_given():
    # The loss (w·x − y)² has the gradient −2xy at w = 0: here −6 and −8.
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    batch = torch.tensor([[3.0], [1.0]]), torch.tensor([[1.0], [4.0]])
    assert per_sample.diagonal_fisher(network, [batch], functional.mse_loss)["weight"].item() == (36 + 64) / 2


def test_it_is_not_the_square_of_the_mean_gradient():
    # At zero weights p = (1/2, 1/2), so the two labels' gradients are ±x/2 and cancel.
    network = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.zeros_(network.weight)
    found = per_sample.diagonal_fisher(network, [(torch.full((2, 1), 3.0), torch.tensor([0, 1]))])
    assert found["weight"].tolist() == [[1.5**2], [1.5**2]]
