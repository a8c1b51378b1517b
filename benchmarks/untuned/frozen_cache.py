"""Run DINOv2's untrained blocks once for each image, and not again in every fold and arm.

It changes a result only by rounding, and saves over half of the experiment's time on a CPU.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from timm.models import VisionTransformer
from torch import Tensor

from silonorm.core.files import atomic_path
from silonorm.nn.models import backbone
from silonorm.study.recipe import TRANSFORMER

_AFRESH = VisionTransformer.forward_intermediates
# The blocks that the head reads. With few images, the default study's frozen layers end at one of them.
_DEPTHS = [5, 8, 11]


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    published = load_file(backbone.from_hub(TRANSFORMER, backbone.WEIGHTS_FILE))

    def is_untrained(body: VisionTransformer, block: int) -> bool:
        weight = body.blocks[block].mlp.fc2.weight
        is_learning = weight.requires_grad and torch.is_grad_enabled()
        return not is_learning and torch.equal(weight, published[f"blocks.{block}.mlp.fc2.weight"])

    def forward_intermediates(body: VisionTransformer, images: Tensor, depths: list[int], **options: bool):
        if depths != _DEPTHS or images.requires_grad or not is_untrained(body, depths[0]):
            return _AFRESH(body, images, depths, **options)
        names = [hashlib.sha256(each.numpy().tobytes()).hexdigest() for each in images]
        stages = [partial(_early_tokens, body), *(body.blocks[a + 1 : b + 1] for a, b in pairwise(depths))]
        tokens, maps = images, []
        for depth, stage in zip(depths, stages, strict=True):
            paths = [folder / f"{depth}-{name}" for name in names]
            tokens = _remembered(paths, stage, tokens) if is_untrained(body, depth) else stage(tokens)
            maps.append(body.norm(tokens)[:, 1:].mT.unflatten(2, body.patch_embed.grid_size))
        return maps

    with patch.object(VisionTransformer, "forward_intermediates", forward_intermediates):
        yield


def _early_tokens(body: VisionTransformer, images: Tensor) -> Tensor:
    options = {"stop_early": True, "output_fmt": "NLC", "return_prefix_tokens": True}
    [(patches, leading)] = _AFRESH(body, images, _DEPTHS[:1], intermediates_only=True, **options)
    return torch.cat([leading, patches], 1)


@torch.no_grad()
def _remembered(paths: list[Path], compute: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if new := [place for place, path in enumerate(paths) if not path.exists()]:
        for place, values in zip(new, compute(inputs[new]), strict=True):
            with atomic_path(paths[place], durable=False) as scratch:
                save_file({"values": values.contiguous()}, scratch)
    return torch.stack([load_file(path)["values"] for path in paths])
