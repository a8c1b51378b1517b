"""Pictures of what the model sees."""

from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from silonorm.core.files import atomic_path
from silonorm.core.seeds import random_stream
from silonorm.data.checks.inspection import Inspection
from silonorm.data.spelling import printable

MOST_TILES = 48
_COLUMNS = 8
_TILE = 224
_GAP = 6
_LINE = 14


def as_image(shades: np.ndarray) -> Image.Image:
    """From C × H × W in [0, 1] to 8 bits, which every viewer shows."""
    pixels = np.rint(shades * 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def save_png(image: Image.Image, path: Path) -> None:
    with atomic_path(path) as scratch:
        image.save(scratch, "PNG")


def contact_sheet(inspection: Inspection) -> Image.Image:
    images = inspection.images
    assert images is not None
    rows = _choose(inspection)
    scale = _TILE / images.shape[2] if images.shape[1] <= 2 * images.shape[2] else 2 * _TILE / images.shape[1]
    size = (max(1, round(images.shape[2] * scale)), max(1, round(images.shape[1] * scale)))
    across, down = _TILE + _GAP, size[1] + 2 * _LINE + 2 * _GAP
    extent = (min(len(rows), _COLUMNS) * across + _GAP, -(-len(rows) // _COLUMNS) * down + _GAP)
    sheet = Image.new("RGB", extent, "#303030")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for place, row in enumerate(rows):
        left, top = _GAP + place % _COLUMNS * across, _GAP + place // _COLUMNS * down
        resampling = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS
        sheet.paste(as_image(images.image(row)).resize(size, resampling), (left, top))
        sample, flaws = inspection.samples[row], images.entries[row].flaws
        flaw = ", poor shades" if flaws.shades else ", no clear breast" if flaws.breast_missed else ""
        facts = f"{inspection.classes[sample.label]}, {sample.split}{flaw}"
        for line, text in enumerate([sample.name, facts]):
            text = printable(text[-80:])
            while font.getlength(text) > _TILE:
                text = "…" + text[2:]
            draw.text((left, top + size[1] + 2 + line * _LINE), text, "orange" if flaw else "white", font)
    return sheet


def _choose(inspection: Inspection) -> list[int]:
    """Every class in turn, and images with flaws as one more, each drawn from all over the export."""
    assert inspection.images is not None
    groups: dict[int, list[int]] = defaultdict(list)
    for row, (sample, entry) in enumerate(zip(inspection.samples, inspection.images.entries, strict=True)):
        groups[-1 if any(entry.flaws) else sample.label].append(row)
    spread = [random_stream("preview").permutation(rows).tolist() for rows in groups.values()]
    chosen = set([row for row in chain.from_iterable(zip_longest(*spread)) if row is not None][:MOST_TILES])
    return [row for group in sorted(groups) for row in groups[group] if row in chosen]
