"""The two mechanisms and the accountant, against hand-derived numbers, plain PyTorch and Opacus."""

import math

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp
from scipy import special, stats
from torch import nn
from torch.nn.functional import cross_entropy

from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.zoo import Architecture
from silonorm.nn.norm.normaliser import Frozen, Reference
from silonorm.nn.per_sample import per_sample_gradients
from silonorm.nn.settings import ModelSettings
from silonorm.privacy import noise
from silonorm.privacy.accounting import Charge, epsilon, quick_epsilon
from silonorm.privacy.noise import Yardstick, poisson_sample, protect_update, with_noise
from silonorm.privacy.policy import PrivacySettings

# The noise has no seed, so every statistical bound here is one that chance breaks less than once in 10⁸ runs.


def test_noise_is_normal_and_ignores_every_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(with_noise(torch.full((100_000,), 3.0), 2.0))
    assert not torch.equal(*draws)
    assert stats.kstest(draws[0].numpy(), "norm", (3, 2)).pvalue > 1e-9


def test_poisson_samples_vary_in_size_around_the_rate():
    sizes = [len(poisson_sample(np.arange(1000), 0.1)) for _ in range(100)]
    assert len(set(sizes)) > 5
    assert sum(sizes) == pytest.approx(10_000, abs=600)


def test_a_patient_is_drawn_with_all_their_images_or_none():
    patients = np.tile(np.arange(100), 3)
    drawn = patients[poisson_sample(patients, 0.5)]
    assert 0 < len(drawn) < 300
    assert drawn.tolist() == np.repeat(np.unique(drawn), 3).tolist()


@pytest.mark.parametrize(("clip", "expected"), [(1, (0.6, 0.8)), (10, (3, 4))])
def test_an_update_is_clipped_as_one_vector(clip, expected):
    released = protect_update(
        {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])},
        {},
        PrivacySettings(noise_multiplier=0, clip=clip),
    )
    assert (float(released["a"]), float(released["b"])) == pytest.approx(expected)


def test_statistics_are_clipped_apart_from_the_weights_and_relative_to_their_spread():
    zero, four = torch.zeros(1), torch.full((1,), 4.0)
    released = protect_update(
        {"w": torch.tensor([0.5]), "mean": torch.tensor([6.0]), "var": torch.tensor([16.0])},
        {"mean": Yardstick(zero, four, False), "var": Yardstick(zero, four, True)},
        PrivacySettings(noise_multiplier=0, statistics_clip=1 / math.sqrt(2)),
    )
    # Relative changes (6/2, 16/4) have norm 5 and the bound is 1, so both shrink to a fifth.
    assert [float(each) for each in released.values()] == pytest.approx([0.5, 1.2, 3.2])


def test_noise_is_the_multiplier_times_the_sensitivity_of_all_parts():
    size, settings = 40_000, PrivacySettings(noise_multiplier=0.001, clip=3, statistics_clip=0.1)
    zeros = torch.zeros(size)
    alone = protect_update({"w": zeros}, {}, settings)
    both = protect_update({"w": zeros, "mean": zeros}, {"mean": Yardstick(zeros, zeros + 9, False)}, settings)
    assert float(alone["w"].std()) == pytest.approx(0.001 * 2 * 3, rel=0.03)
    assert float(both["w"].std()) == pytest.approx(0.001 * 2 * 3 * math.sqrt(2), rel=0.03)
    # The bound is 0.1·√40,000 = 20, in units of σ = 3.
    assert float(both["mean"].std()) == pytest.approx(0.001 * 2 * 20 * math.sqrt(2) * 3, rel=0.03)


def test_a_variance_stays_positive_under_any_noise():
    variance = torch.logspace(-4, 4, 1000)
    yardstick = Yardstick(torch.zeros(1000), variance, True)
    released = protect_update({"var": -variance}, {"var": yardstick}, PrivacySettings(noise_multiplier=100))
    assert ((variance + released["var"]) / variance).min() > 0.09


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_update_that_is_not_finite_counts_as_zero(value):
    released = protect_update({"w": torch.tensor([value, 1.0])}, {}, PrivacySettings(noise_multiplier=0))
    assert released["w"].tolist() == [0, 0]


def group_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(64, 3)
    )


def flat(gradient):
    return torch.cat([each.flatten() for each in gradient])


@pytest.mark.parametrize("units", [[0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 2]], ids=["images", "patients"])
def test_dp_sgd_clips_each_unit_as_a_plain_loop_does(units):
    network, images, labels = group_network(), torch.rand(6, 1, 6, 6), torch.tensor([0, 1, 2, 0, 1, 1])
    units = torch.tensor(units)
    losses = cross_entropy(network(images), labels, reduction="none")
    each = [
        flat(torch.autograd.grad(losses[units == unit].sum(), network.parameters(), retain_graph=True))
        for unit in units.unique()
    ]
    clip = float(torch.stack(each).norm(dim=1).median())
    expected = sum(gradient * min(1, clip / gradient.norm()) for gradient in each) / 8
    # The second patient spans three pieces.
    pieces = [noise.Piece(images[part], labels[part], units[part]) for part in ([0, 1], [2, 3], [4, 5])]
    # An image that is not finite adds nothing.
    pieces.append(noise.Piece(images[:1] * math.nan, labels[:1], torch.tensor([9])))
    found = noise.private_gradient(network, None, pieces, cross_entropy, noise.Mechanism(clip, 0, 8))
    torch.testing.assert_close(flat(found.values()), expected)


@pytest.mark.parametrize("norm", ["reference", "frozen"])
def test_unclipped_dp_sgd_with_bn_has_the_gradient_of_one_backward_pass(norm):
    network = (
        Architecture(ModelSettings(name="resnet18"), 3, InputSpec(3, (32, 32))).build(seed=0).double().train()
    )
    reference, images = torch.rand(2, 4, 3, 32, 32, generator=torch.Generator().manual_seed(0)).double()
    normaliser, labels = Reference(reference) if norm == "reference" else Frozen(), torch.tensor([0, 1, 2, 0])
    with normaliser.over(network):
        expected = torch.autograd.grad(cross_entropy(network(images), labels), network.parameters())
    pieces, mechanism = [noise.Piece(images, labels, torch.arange(4))], noise.Mechanism(1e30, 0, 4)
    found = noise.private_gradient(network, normaliser, pieces, cross_entropy, mechanism)
    torch.testing.assert_close(flat(found.values()), flat(expected))


@pytest.mark.parametrize(
    ("model", "shape"),
    [("small_cnn", (1, 8, 8)), ("densenet121", (3, 32, 32)), ("user_models:Tied", (1, 8, 8))],
)
def test_per_image_gradients_are_a_plain_loops_in_one_pass(model, shape):
    network = Architecture(ModelSettings(name=model, norm="group"), 3, InputSpec.of(shape)).build(seed=0)
    network.to(torch.float64, memory_format=torch.channels_last)
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    images, labels = images.to(torch.float64, memory_format=torch.channels_last), torch.tensor([2, 0])
    passes = []
    with network.register_forward_pre_hook(lambda *_: passes.append(1)):
        found = per_sample_gradients(network.train(), images, labels, cross_entropy)
    assert len(passes) == 1
    for j in range(2):
        expected = torch.autograd.grad(cross_entropy(network(images[[j]]), labels[[j]]), network.parameters())
        torch.testing.assert_close(flat(each[j] for each in found.values()), flat(expected))


def test_each_image_has_its_own_dropout():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 2))
    found = per_sample_gradients(network, torch.ones(2, 64), torch.tensor([0, 0]), cross_entropy)
    assert not torch.equal(*(found["1.weight"] == 0))


def test_dp_sgd_adds_noise_to_an_empty_sample():
    found = noise.private_gradient(nn.Linear(200, 200), None, [], cross_entropy, noise.Mechanism(3, 6, 12))
    assert float(found["weight"].std()) == pytest.approx(2 * 3 / 12, rel=0.03)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 1, 6, 6), persistent=False)

    def forward(self, images):
        change = images - self.last
        self.last.copy_(images)
        return change


class NeedsPairs(nn.Module):
    def forward(self, images):
        return images.view(2, 1, 6, 6)


@pytest.mark.parametrize(
    ("layer", "problem"),
    [
        (nn.Dropout(0.5), None),
        (nn.BatchNorm2d(1), "BN layer 0 mixes the images"),
        (nn.InstanceNorm2d(1, track_running_stats=True), "buffer 0.running_mean"),
        (Remembers(), "depends on the other images"),
        (NeedsPairs(), "no gradient for a single image"),
        (nn.PReLU(), None),
    ],
)
def test_dp_sgd_refuses_networks_that_void_it(layer, problem):
    found = noise.dp_sgd_problem(nn.Sequential(layer, *group_network()), torch.rand(3, 1, 6, 6))
    assert found is None if problem is None else problem in found


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_epsilon_is_that_of_opacus_across_different_mechanisms():
    whole = Charge(unit="site", noise_multiplier=8, sample_rate=1, steps=3)
    sampled = Charge(unit="image", noise_multiplier=1.1, sample_rate=0.02, steps=500)
    renyi, tight = RDPAccountant(), PRVAccountant()
    renyi.history = tight.history = [(8, 1, 3), (1.1, 0.02, 500)]
    assert quick_epsilon([whole, sampled], 1e-5) == pytest.approx(renyi.get_epsilon(1e-5))
    assert epsilon([whole, sampled], 1e-5) == pytest.approx(tight.get_epsilon(1e-5))
    assert tight.get_epsilon(1e-5) < 0.95 * renyi.get_epsilon(1e-5)
    assert epsilon([whole], 1e-5, "site") == epsilon([whole], 1e-5, "image")
    assert epsilon([whole, sampled], 1e-5, "site") == epsilon([sampled], 1e-5, "patient") == math.inf


def test_epsilon_of_one_gaussian_is_just_above_the_exact_one():
    """δ(ε) = Φ(1/2z − εz) − e^ε·Φ(−1/2z − εz), from Balle and Wang 2018."""

    def delta(eps, z=2):
        return stats.norm.cdf(0.5 / z - eps * z) - math.exp(eps) * stats.norm.cdf(-0.5 / z - eps * z)

    found = epsilon([Charge(unit="site", noise_multiplier=4, sample_rate=1, steps=4)], 1e-5)
    assert delta(found) <= 1e-5 < delta(found - 0.03)


def test_for_an_image_a_patients_charge_counts_as_a_replacement():
    charge = Charge(unit="patient", noise_multiplier=3, sample_rate=1, steps=10)
    # Ten steps at 2/3 of a deviation are one Gaussian mechanism, whose δ(ε) is known exactly.
    found, mu = epsilon([charge], 1e-5, "image"), 10**0.5 * 2 / 3
    exact = stats.norm.cdf(mu / 2 - found / mu) - math.exp(found) * stats.norm.cdf(-mu / 2 - found / mu)
    assert 0.9e-5 < exact <= 1e-5
    assert epsilon([charge], 1e-5) == epsilon([charge], 1e-5, "patient") < found / 2


@pytest.mark.parametrize(("multiplier", "rate"), [(1, 0.01), (2, 0.1), (3, 0.5), (8, 0.9)])
def test_that_holds_for_a_sampled_patient_whose_gradient_is_reversed(multiplier, rate):
    points, orders = np.linspace(-200, 200, 400_001), np.array([2, 4, 8, 16])
    with_it, without = (
        np.logaddexp(
            math.log1p(-rate) + stats.norm.logpdf(points, 0, multiplier),
            math.log(rate) + stats.norm.logpdf(points, sign, multiplier),
        )
        for sign in (1, -1)
    )
    true = [special.logsumexp(a * with_it + (1 - a) * without, b=1e-3) / (a - 1) for a in orders]
    counted = Charge(unit="patient", noise_multiplier=multiplier, sample_rate=rate, steps=1).for_unit("image")
    assert (
        compute_rdp(q=rate, noise_multiplier=counted.noise_multiplier, steps=1, orders=orders) >= true
    ).all()
