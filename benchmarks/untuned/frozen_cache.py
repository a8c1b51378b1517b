"""Run a transformer's frozen blocks once for each image, and not again in every fold and arm.

It changes a result only by rounding, and saves about two thirds of the experiment's time on a CPU.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from timm.models import VisionTransformer

from silonorm.core.files import atomic_path

_AFRESH = VisionTransformer.forward_intermediates


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)

    def forward_intermediates(body, images, depths, **options):
        *early, last = depths
        frozen = body.blocks[: early[-1] + 1]
        if images.requires_grad or any(weight.requires_grad for weight in frozen.parameters()):
            return _AFRESH(body, images, depths, **options)
        *kept, tokens = _frozen_tokens(folder, body, images, early)
        final = body.blocks[early[-1] + 1 : last + 1](tokens)
        grid, patches = body.patch_embed.grid_size, slice(body.num_prefix_tokens, None)
        return [body.norm(each)[:, patches].mT.unflatten(2, grid) for each in (*kept, tokens, final)]

    with patch.object(VisionTransformer, "forward_intermediates", forward_intermediates):
        yield


@torch.no_grad()
def _frozen_tokens(folder, body, images, depths):
    """Depths × images × tokens × features."""
    weights = body.blocks[0].attn.qkv.weight.numpy().tobytes()[:4096]
    paths = [folder / hashlib.blake2s(weights + each.numpy().tobytes()).hexdigest() for each in images]
    if new := [place for place, path in enumerate(paths) if not path.exists()]:
        options = {"stop_early": True, "output_fmt": "NLC", "return_prefix_tokens": True}
        found = _AFRESH(body, images[new], depths, intermediates_only=True, **options)
        tokens = torch.stack([torch.cat([leading, patches], 1) for patches, leading in found], 1)
        for place, own in zip(new, tokens, strict=True):
            with atomic_path(paths[place], durable=False) as scratch:
                save_file({"tokens": own}, scratch)
    return torch.stack([load_file(path)["tokens"] for path in paths], 1)
