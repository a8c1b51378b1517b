"""All that a site does with a segmentation's request, beside the steps of a plain MONAI loop."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from measure import Row, seconds
from monai.losses import DiceCELoss

from silonorm.federation.local import LocalTransport
from silonorm.federation.messages import Inbox, Message
from silonorm.federation.server.run import Run
from silonorm.federation.site.resources import SharedResources, gather_resources
from silonorm.study import Study, resolve

SGD = {"optimizer": "sgd", "lr": 0.01, "clip": None}
STEPS = {"lockstep": 1, "bn_scaffold": 4}


def segmentation_steps(scratch: Path, turns: int) -> Iterator[Row]:
    torch.set_num_threads(2)
    sizes = {
        "8 × 224²": ({"size": 224}, 8, {"kind": "shapes", "limit": 32}),
        "2 × 64³": ({"kind": "volume", "size": 64}, 2, {"kind": "sheet", "path": _volumes(scratch)}),
    }
    for title, (images, batch, data) in sizes.items():
        for method, steps in STEPS.items():
            keys = {"task": "segmentation", "method": method, "model": "unet", "images": images}
            keys |= {"rounds": 5 * turns + 2, "local": {"steps": steps, "batch_size": batch} | SGD}
            keys |= {"compute": {"threads": 2}, "evaluation": {"every": 0, "replicates": 0}}
            keys["simulate"] = {"data": data, "sites": 1, "checkpoint_seconds": 1e9}
            ours, theirs = _times(resolve(Study.model_validate(keys)), scratch / f"{method}{batch}")
            yield Row(f"U-Net, {title}, `{method}`", "plain MONAI, the same BN", "s", ours, theirs, 1.1)


def _times(study: Study, folder: Path) -> tuple[list[float], list[float]]:
    """The plain loop has its batch in memory, while the site reads and cuts its own."""
    with gather_resources(study, "site-1", None, True, SharedResources(study)).workbench(1) as bench:
        network, batch = bench.network.train(), next(bench.batches("train"))
        normaliser = bench.setup.normaliser(network)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    optimizer = torch.optim.SGD(network.parameters(), study.local.lr)
    times: list[tuple[float, float]] = []

    def plain() -> None:
        with normaliser.over(network) if normaliser else nullcontext():
            for _ in range(study.local.steps):
                optimizer.zero_grad()
                mean = loss(network(batch.inputs), batch.labels)
                mean.backward()
                optimizer.step()
        mean.item()

    class Timed(LocalTransport):
        def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
            taken = seconds(partial(super().ask, requests, inbox, timeout))
            if requests["site-1"].header.kind == "train":
                times.append((taken / study.local.steps, seconds(plain) / study.local.steps))

    Run(study, folder, Timed(study, folder)).run()
    # The first round warms up, and the last is saved.
    return [ours for ours, _ in times[1:-1]], [theirs for _, theirs in times[1:-1]]


def _volumes(scratch: Path) -> Path:
    random, rows, folder = np.random.default_rng(0), ["image,patient_id,mask"], scratch / "volumes"
    folder.mkdir()
    for number in range(10):
        voxels, mask = random.integers(256, size=(96, 96, 96), dtype=np.uint8), np.zeros((96,) * 3, np.uint8)
        mask[30:60, 30:60, 30 + number : 60] = 1
        for name, values in (("image", voxels), ("mask", mask)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{name}{number}.nii")
        rows.append(f"image{number}.nii,{number},mask{number}.nii")
    (scratch / "labels.csv").write_text("\n".join(rows))
    (scratch / "site.yaml").write_text("{images: volumes, labels: labels.csv, cache: cache}")
    return scratch / "site.yaml"
