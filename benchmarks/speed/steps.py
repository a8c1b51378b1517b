"""A local step beside plain PyTorch's, and an epoch from the image cache beside one from memory."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from measure import Row, interleaved, seconds
from PIL import Image
from torch.nn import functional
from workload import BATCH, RATE, write_study

from silonorm.core.tensors import pick
from silonorm.data.dataset import ArrayImages
from silonorm.data.images.settings import MAMMOGRAM_SHAPE
from silonorm.data.site_file import SiteFile
from silonorm.federation.local import LocalTransport
from silonorm.federation.messages import Inbox, Message
from silonorm.federation.server.run import Run
from silonorm.federation.site.resources import SharedResources, gather_resources
from silonorm.federation.site.train import Kept, SiteStep
from silonorm.methods.bn_scaffold import BNScaffold, Down, Site
from silonorm.methods.low_rank import CompressionSettings
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.roles import Role, copy_tensors
from silonorm.study import Study, load_study, resolve

# A GPU's steps are so short that more are needed to time them.
STEPS = 12 if torch.cuda.is_available() else 4
FORMS = {"renormalised": 1.05, "additive": 1.25, "pooled": None}


def local_steps(scratch: Path, turns: int) -> Iterator[Row]:
    for model in ("resnet18", "densenet121"):
        for momentum in (0.0, 0.9):
            local = {"steps": STEPS, "batch_size": BATCH, "lr": RATE / 100, "momentum": momentum}
            study = load_study(write_study(scratch, 1, model=model, local=local))
            resources = gather_resources(study, "site-1", None, True, SharedResources(study))
            with resources.workbench(2) as bench:
                contenders = {"plain": _plain_step(bench)} | {form: _our_step(bench, form) for form in FORMS}
                interleaved(contenders, 1)
                times = interleaved(contenders, 3 * turns)
            for form, target in FORMS.items():
                measure = f"Local step, {model}, momentum {momentum:g}, {form}"
                yield Row(measure, "plain PyTorch SGD", "ms", times[form], times["plain"], target)


def _now(bench: Workbench) -> float:
    if bench.machine.device.type == "cuda":
        torch.cuda.synchronize(bench.machine.device)
    return perf_counter()


def _step_milliseconds(starts: list[float]) -> float:
    """From one step's start to the next one's, without the first, which allocates the optimiser's state."""
    return 1000 * mean(later - earlier for earlier, later in pairwise(starts[1:]))


def _plain_step(bench: Workbench) -> Any:
    network, local = copy.deepcopy(bench.network).train(), bench.setup.local
    batch = next(bench.batches("train"))
    optimizer = torch.optim.SGD(network.parameters(), lr=local.lr, momentum=local.momentum)

    def run() -> float:
        starts = []
        for _ in range(STEPS):
            starts.append(_now(bench))
            optimizer.zero_grad()
            functional.cross_entropy(network(batch.inputs), batch.labels).backward()
            optimizer.step()
        return _step_milliseconds(starts)

    return run


def _our_step(bench: Workbench, form: str) -> Any:
    """The real site step of a later round, with every variate in play. Its batches are made on the clock."""
    method, model = BNScaffold(correction=form), copy_tensors(bench.network)

    def step(state: Site, down: Down) -> Site:
        return SiteStep(method, bench, None, Kept(state, {}), down).take().state

    first = step(Site(), Down(model=model))
    state = replace(first, gradient_variate=pick(model, bench.setup.roles.trainable))
    affine = pick(model, bench.setup.roles.names(Role.BN_AFFINE) if form == "pooled" else ())
    down = Down(
        model=model,
        gradient_variate=state.gradient_variate,
        statistic_variate=state.statistic_variate,
        affine_gradients={name: tensor / 1000 for name, tensor in affine.items()},
    )

    def run() -> float:
        starts: list[float] = []
        with bench.network.register_forward_pre_hook(lambda *_: starts.append(_now(bench))):
            step(state, down)
        return _step_milliseconds(starts)

    return run


def lockstep_step(scratch: Path, turns: int) -> Iterator[Row]:
    """All that a site does with a request, on both cores: ResNet-18 at a mammogram's size."""
    torch.set_num_threads(2)
    images = np.random.default_rng(0).integers(256, size=(2 * BATCH, *MAMMOGRAM_SHAPE), dtype=np.uint8)
    np.savez(scratch / "large.npz", train_images=images, train_labels=np.arange(len(images)) % 2)
    data = {"kind": "npz", "path": scratch / "large.npz", "validation": 0}
    simulate = {"data": data, "sites": 1, "partition": {"kind": "iid"}, "checkpoint_seconds": 1e9}
    keys = {"method": "lockstep", "model": "resnet18", "simulate": simulate, "compute": {"threads": 2}}
    study = resolve(
        Study.model_validate(
            keys | {"rounds": turns + 2, "local": {"clip": None}, "evaluation": {"every": 0}}
        )
    )
    with gather_resources(study, "site-1", None, True, SharedResources(study)).workbench(1) as bench:
        network, batch = bench.network.train(), next(bench.batches("train"))
    optimizer = torch.optim.AdamW(network.parameters())

    def plain() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(network(batch.inputs), batch.labels).backward()
        optimizer.step()
        _now(bench)

    class Timed(LocalTransport):
        def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
            taken = seconds(partial(super().ask, requests, inbox, timeout))
            if requests["site-1"].header.kind == "train":
                times.append((taken, seconds(plain)))

    for title, compression in (("", None), (", rank 48", CompressionSettings())):
        times: list[tuple[float, float]] = []
        form, folder = study.model_copy(update={"compression": compression}), scratch / f"run{len(title)}"
        Run(form, folder, Timed(form, folder)).run()
        # The first round warms up, and the last is saved.
        ours, theirs = map(list, zip(*times[1:-1], strict=True))
        yield Row(f"Lockstep's site step, 512 × 320{title}", "plain PyTorch AdamW", "s", ours, theirs, 1.2)


def cached_epoch(scratch: Path, turns: int) -> Iterator[Row]:
    """With the small network, whose short steps hide the least of the reading."""
    folder, random = scratch / "pictures", np.random.default_rng(0)
    folder.mkdir()
    rows = ["image,patient_id,label"]
    for number in range(64):
        Image.fromarray(random.integers(65536, size=MAMMOGRAM_SHAPE, dtype=np.uint16)).save(
            folder / f"{number}.png"
        )
        rows.append(f"{number}.png,{number // 2},{'ab'[number % 2]}")
    (scratch / "labels.csv").write_text("\n".join(rows))
    site_file = SiteFile(images=folder, labels=(scratch / "labels.csv",), cache=scratch / "cache")
    study = resolve(
        Study.model_validate(
            {"sites": ["a"], "local": {"epochs": 1, "batch_size": 8, "lr": RATE, "clip": None}}
        )
    )
    with gather_resources(study, "a", site_file, True, SharedResources(study)).workbench(1) as cached:
        split = cached.training_split
        in_memory = replace(split, images=ArrayImages(split.images.take(split.rows).numpy(), 1))
        held = replace(cached, training_split=replace(in_memory, rows=np.arange(len(split))))
        contenders = {
            name: partial(seconds, partial(bench.train, Steps()))
            for name, bench in (("cache", cached), ("memory", held))
        }
        interleaved(contenders, 1)
        times = interleaved(contenders, 3 * turns)
    size = " × ".join(map(str, MAMMOGRAM_SHAPE))
    yield Row(f"Epoch from the cache, {size}", "tensors in memory", "s", times["cache"], times["memory"], 1.1)
