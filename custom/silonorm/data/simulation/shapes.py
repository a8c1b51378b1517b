"""Made-up data for segmentation: discs on noise, and their masks."""

from functools import cache

import numpy as np

from silonorm.data.dataset import ArrayImages, SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.masks import DEFAULT_CLASSES
from silonorm.data.simulation.settings import DataSettings

IMAGES = 400
SHAPE = (32, 32)


@cache
def make_shapes(settings: DataSettings, images: ImageSettings, classes: tuple[str, ...] | None) -> SiteData:
    """Every eighth image is empty."""
    from monai.data import create_test_image_2d

    shape, random = images.shape or SHAPE, np.random.RandomState(0)
    masks = np.zeros((IMAGES, 1, *shape), np.uint8)
    for row in np.flatnonzero(np.arange(IMAGES) % 8):
        sizes = {"num_objs": 2, "rad_min": max(min(shape) // 12, 1), "rad_max": min(shape) // 5 + 1}
        masks[row, 0] = create_test_image_2d(*shape, **sizes, num_seg_classes=1, random_state=random)[1]
    pixels = (0.35 + 0.25 * masks + random.normal(0, 0.15, masks.shape)).clip(0, 1).astype(np.float32)
    ends = np.cumsum([settings.test, settings.validation]) * IMAGES
    test, validation, train = (
        Split(
            ArrayImages(pixels, 1),
            rows,
            masks[rows].max(axis=(1, 2, 3), initial=0).astype(np.int64),
            rows,
            targets=ArrayImages(masks, 1),
        )
        for rows in np.split(np.arange(IMAGES), ends.round().astype(int))
    )
    return SiteData(train, validation, test, classes or DEFAULT_CLASSES, (1, *shape))
