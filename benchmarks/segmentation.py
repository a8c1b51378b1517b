"""Six methods and a plain MONAI loop on two real segmentation tasks. Prints Markdown tables.

    python benchmarks/segmentation.py [hippocampus ultrasound]

Runs are kept in results/segmentation, so the command resumes. docs/results/segmentation.md has the method.
"""

import json
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from grid import search
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import Compose, RandSpatialCropd, SpatialPadd, ToTensord
from monai.utils import set_determinism
from torch.utils.data import DataLoader, RandomSampler

import silonorm
from silonorm.core.files import write_json
from silonorm.core.process import keep_freed_memory
from silonorm.data.dataset import Split
from silonorm.data.simulate.sites import simulate_sites
from silonorm.study import load_study

OUT = Path("results/segmentation")
STUDIES = {name: Path(f"studies/masks/{name}.yaml") for name in ("hippocampus", "ultrasound")}
SEEDS = range(3)
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
LOCAL_STEPS = 10
ADAMW, ADAM = ["server.optimizer=adamw", "server.lr={}"], ["local.optimizer=adam", "local.lr={}"]
# Each with its keys, and the middle of the three rates that are tried first. None takes `centralized`'s best.
ARMS = {
    "plain": ([], 0.03),
    "centralized": ([*ADAMW, "model.norm=batch"], 0.03),
    "lockstep": (ADAMW, 0.03),
    "lockstep with BN": ([*ADAMW, "model.norm=batch"], None),
    "bn_scaffold": (["local.momentum=0.9", "local.lr={}"], 0.1),
    "silobn": (ADAM, 0.01),
    "fedavg": (ADAM, 0.01),
    "local_only": ([*ADAM, "method.one_optimizer=false"], 0.01),
}


def run(name: str, arm: str, rate: float, seed: int) -> dict[str, float]:
    """Dice on `validation`, on `test`, and on each site's test images."""
    kept = OUT / name / f"{arm}-{rate:g}-seed{seed}.json"
    if not kept.exists():
        found = (
            plain(name, rate, seed) if arm == "plain" else ours(name, arm, rate, seed, kept.with_suffix(""))
        )
        write_json(kept, found)
        print(f"{name} {kept.stem}: validation {found['validation']:.3f}", file=sys.stderr)
    return json.loads(kept.read_text())


def ours(name: str, arm: str, rate: float, seed: int, folder: Path) -> dict[str, float]:
    study, method = load_study(STUDIES[name]), arm.split()[0]
    steps = 1 if method == "lockstep" else LOCAL_STEPS
    keys = [f"method={method}", f"seed={seed}", f"rounds={study.rounds // steps}", f"local.steps={steps}"]
    keys += [f"local.warmup_rounds={study.local.warmup_rounds // steps}", "server=null"]
    keys += [f"evaluation.every={study.rounds}", "evaluation.replicates=0", "compute.threads=1"]
    keys += [key.format(rate) for key in ARMS[arm][0]]
    resume = any(folder.glob("checkpoint/*"))
    try:
        silonorm.run(STUDIES[name], overrides=keys, engine="local", out=folder, resume=resume)
    except silonorm.RunError as error:
        if "diverged" not in str(error):
            raise
        return {"validation": 0, "test": 0} | dict.fromkeys(study.simulate.site_names, 0)
    summary = json.loads((folder / "summary.json").read_text())
    parts = {"validation": summary["validation"], "test": summary["metrics"]}
    parts |= {site: each["metrics"] for site, each in summary["sites"].items()}
    return {part: metrics["dice"]["value"] for part, metrics in parts.items()}


def plain(name: str, rate: float, seed: int) -> dict[str, float]:
    """Of silonorm it takes the preprocessed images and their splits, and nothing else."""
    study = load_study(STUDIES[name])
    data = simulate_sites(study.simulate, study.images, study.classes, seed, study.evaluation, study.task)
    classes, size, steps = len(data.pooled.classes), data.pooled.input_spec.shape[1:], study.rounds
    set_determinism(seed)
    channels = [study.model.arguments["width"] << level for level in range(4)]
    network = UNet(len(size), 1, classes, channels, [2, 2, 2], num_res_units=2, norm="batch")
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0)

    def share(step: int, warmup: int = study.local.warmup_rounds) -> float:
        cosine = (1 + math.cos(math.pi * (step + 1 - warmup) / (steps - warmup))) / 2
        return (step + 1) / warmup if step < warmup else 0.01 + 0.99 * cosine

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    keys, samples, batch = ["image", "label"], _samples(data.pooled.train), 3 * study.local.batch_size
    cut = Compose([SpatialPadd(keys, size), RandSpatialCropd(keys, size), ToTensord(keys, track_meta=False)])
    order = RandomSampler(samples, num_samples=steps * batch)
    for drawn in DataLoader(samples, batch, sampler=order, collate_fn=cut if len(size) == 3 else list):
        images, masks = (torch.stack([each[key] for each in drawn]) for key in keys)
        optimizer.zero_grad()
        loss(network(images), masks).backward()
        optimizer.step()
        schedule.step()

    @torch.no_grad()
    def dice(split: Split) -> float:
        metric = DiceMetric(include_background=False, reduction="mean_batch")
        for each in _samples(split):
            logits = sliding_window_inference(each["image"][None], size, 4, network, 0.5, "gaussian")
            metric(one_hot(logits.argmax(1, keepdim=True), classes), one_hot(each["label"][None], classes))
        return float(metric.aggregate().mean())

    network.eval()
    splits = {"validation": data.pooled.validation, "test": data.pooled.test}
    splits |= {site: each.test for site, each in data.sites.items()}
    return {part: dice(split) for part, split in splits.items()}


def _samples(split: Split) -> list[dict[str, Any]]:
    pairs = map(split.batch, np.arange(len(split))[:, None])
    return [{"image": image[0], "label": mask[0].long()} for image, mask in pairs]


def table(name: str) -> Iterator[str]:
    yield "| Run | Test Dice | site-1 | site-2 | site-3 | Validation Dice by rate |\n" + "|---" * 6 + "|"
    best: dict[str, float] = {}
    for arm, (_, first) in ARMS.items():
        if first is None and name != "ultrasound":
            continue
        rates = RATES if first else [best["centralized"]]
        tried = search(lambda rate, arm=arm: run(name, arm, rate, 0)["validation"], rates, first or rates[0])
        best[arm] = max(tried, key=tried.__getitem__)
        runs = list(map(partial(run, name, arm, best[arm]), SEEDS))
        tests = [each["test"] for each in runs]
        cells = ["plain MONAI" if arm == "plain" else arm, f"{fmean(tests):.3f} ± {stdev(tests):.3f}"]
        cells += [f"{fmean(each[f'site-{number}'] for each in runs):.3f}" for number in (1, 2, 3)]
        cells.append(", ".join(f"{rate:g}: {score:.3f}" for rate, score in tried.items()))
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    for wanted in sys.argv[1:] or STUDIES:
        print(f"\n## {wanted}\n")
        for line in table(wanted):
            print(line, flush=True)
