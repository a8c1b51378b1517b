import pytest
import torch

from silonorm.core.errors import ConfigError
from silonorm.training.augment import augment_with_masks


def augment(images, kind, generator):
    return augment_with_masks(images, images[:, :0], kind, generator)[0]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("kind", ["shift", "natural", "medical"])
def test_each_sample_changes_in_its_own_way_from_the_generator_alone(kind):
    batch = torch.rand(1, 3, 24, 16, generator=seeded()).repeat(16, 1, 1, 1)
    before, global_state = batch.clone(), torch.get_rng_state()
    result = augment(batch, kind, seeded())
    assert result.shape == batch.shape and result.min() >= 0 and result.max() <= 1
    assert len(result.unique(dim=0)) > 8
    assert torch.equal(result, augment(batch, kind, seeded()))
    assert not torch.equal(result, augment(batch, kind, seeded(1)))
    assert torch.equal(batch, before) and torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("kind", ["shift", "natural"])
def test_shifts_are_crops_of_the_padded_image_and_only_natural_mirrors(kind):
    image = torch.rand(2, 16, 8, generator=seeded())
    padded = torch.nn.functional.pad(image, (1, 1, 2, 2))
    crops = [padded[:, top : top + 16, left : left + 8] for top in range(5) for left in range(3)]
    crops += [crop.flip(2) for crop in crops] if kind == "natural" else []
    result = augment(image.repeat(400, 1, 1, 1), kind, seeded())
    assert torch.equal(result.unique(dim=0), torch.stack(crops).unique(dim=0))


def test_medical_keeps_a_disc_round_in_a_tall_image():
    y, x = torch.meshgrid(torch.arange(128.0) - 63.5, torch.arange(48.0) - 23.5, indexing="ij")
    disc = (torch.hypot(y, x) < 14).float().repeat(20, 1, 1, 1)
    for image in augment(disc, "medical", seeded()):
        short, long = torch.linalg.eigvalsh((image[0] > 0.5).nonzero().float().T.cov())
        assert long / short < 1.08


def test_volumes_pass_unchanged_or_are_refused():
    volumes = torch.ones(2, 1, 4, 4, 4)
    assert augment(volumes, "none", seeded()) is volumes
    with pytest.raises(ConfigError, match=r"3-D\. Use `medical`"):
        augment(volumes, "natural", seeded())
