"""Six methods and a plain MONAI loop on two real segmentation tasks."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from benchmarks import runner
from benchmarks.runner import Arm, Axis, Bench, Keys, Rows, Search, Summary
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import Compose, RandSpatialCropd, SpatialPadd, ToTensord
from monai.utils import set_determinism
from torch.utils.data import DataLoader, RandomSampler

from silonorm.data.dataset import Split
from silonorm.data.simulation import simulate_sites
from silonorm.study import load_study

SITES = ("site-1", "site-2", "site-3")
AT_SERVER = [Search({"server.optimizer": "adamw"}, [Axis("server.lr", 0.03)])]
AT_SITES = [Search({"local.optimizer": "adam"}, [Axis("local.lr", 0.01)])]
# Control variates take no other optimiser.
SGD = [Search({"local.momentum": 0.9}, [Axis("local.lr", 0.1)])]
# On both tasks, this gave the plain loop a better validation Dice than 0.003, 0.03 and 0.1.
PLAIN_RATE = 0.01


def hippocampus(bench: Bench) -> Rows:
    return measure(bench, "hippocampus", {"classes": ["background", "anterior", "posterior"]})


def ultrasound(bench: Bench) -> Rows:
    # Four pairs of identical images lie under two patients.
    return measure(bench, "breast_ultrasound", {"classes": ["background", "lesion"], "skip_unusable": True})


def measure(bench: Bench, data_set: str, site: Keys) -> Rows:
    study, source = bench.folder / f"{bench.part}.yaml", bench.data / data_set
    files = {"images": str(source / "images.zip"), "labels": str(source / "labels.csv")}
    runner.write(site_file := bench.out / "site.yaml", files | {"columns": {"mask": "mask"}} | site)
    data = {"simulate.data.path": site_file}

    def in_rounds(method: str) -> Keys:
        return runner.in_rounds(study, method) | data

    arms = {
        "Pooled training": Arm(in_rounds("centralized") | {"model.norm": "batch"}, AT_SERVER),
        "Lockstep": Arm({"method": "lockstep"} | data, AT_SERVER),
        "BN-SCAFFOLD": Arm(in_rounds("bn_scaffold"), SGD),
        "SiloBN": Arm(in_rounds("silobn"), AT_SITES),
        "FedAvg": Arm(in_rounds("fedavg"), AT_SITES),
        "Each site alone": Arm(in_rounds("local_only") | {"method.one_optimizer": False}, AT_SITES),
    }
    runs = bench.repeat(study, bench.tune(study, arms, "dice", quick_arms=1))
    seeds = [bench.overrides(study, data | seed) for seed in bench.sized(runner.SEEDS, runner.SEEDS[:1])]
    scores = {"Plain MONAI loop": bench.map(partial(plain_loop, study), seeds)}
    scores |= {name: [dice_of(run) for run in own] for name, own in runs.items()}
    return {
        name: {"dice": runner.spread([each["all"] for each in own], scale=1, digits=3)}
        | {site: round(fmean(each[site] for each in own), 3) for site in SITES}
        for name, own in scores.items()
    }


def dice_of(run: Summary) -> dict[str, float]:
    """On all test images, and on each site's own."""
    if run.get("diverged"):
        return dict.fromkeys(["all", *SITES], 0)
    return {name: each["metrics"]["dice"]["value"] for name, each in ({"all": run} | run["sites"]).items()}


def plain_loop(path: Path, overrides: list[str]) -> dict[str, float]:
    """As `dice_of`. Of silonorm it takes the preprocessed images and their splits, and nothing else."""
    study = load_study(path, overrides)
    data = simulate_sites(study.simulate, study.data_spec(), study.seed)
    classes, size = len(data.pooled.classes), data.pooled.input_spec.shape[1:]
    steps, warmup, batch = study.rounds, study.local.warmup_rounds, len(SITES) * study.local.batch_size
    torch.set_num_threads(1)
    set_determinism(study.seed)
    channels = [study.model.arguments["width"] << level for level in range(4)]
    network = UNet(len(size), 1, classes, channels, [2, 2, 2], num_res_units=2, norm="batch")
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(network.parameters(), PLAIN_RATE, weight_decay=0)

    def share_of_rate(step: int) -> float:
        cosine = (1 + math.cos(math.pi * (step + 1 - warmup) / (steps - warmup))) / 2
        return (step + 1) / warmup if step < warmup else 0.01 + 0.99 * cosine

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)
    keys, samples = ["image", "label"], samples_of(data.pooled.train)
    cut = Compose([SpatialPadd(keys, size), RandSpatialCropd(keys, size), ToTensord(keys, track_meta=False)])
    order = RandomSampler(samples, num_samples=steps * batch)
    for drawn in DataLoader(samples, batch, sampler=order, collate_fn=cut if len(size) == 3 else list):
        images, masks = (torch.stack([each[key] for each in drawn]) for key in keys)
        optimizer.zero_grad()
        loss(network(images), masks).backward()
        optimizer.step()
        schedule.step()
    set_determinism(None)

    @torch.no_grad()
    def dice(split: Split) -> float:
        metric = DiceMetric(include_background=False, reduction="mean_batch")
        for each in samples_of(split):
            logits = sliding_window_inference(each["image"][None], size, 4, network, 0.5, "gaussian")
            metric(one_hot(logits.argmax(1, keepdim=True), classes), one_hot(each["label"][None], classes))
        return float(metric.aggregate().mean())

    network.eval()
    return {name: dice(each.test) for name, each in ({"all": data.pooled} | data.sites).items()}


def samples_of(split: Split) -> list[dict[str, torch.Tensor]]:
    pairs = map(split.batch, np.arange(len(split))[:, None])
    return [{"image": image[0], "label": mask[0].long()} for image, mask in pairs]


if __name__ == "__main__":
    runner.main(__file__, __doc__, {"hippocampus": hippocampus, "ultrasound": ultrasound})
