"""The check on `centralized`: a plain PyTorch loop with a run's settings, scored by scikit-learn."""

import json
import math
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize

from silonorm.core.files import write_json
from silonorm.data.simulate.sites import simulate_sites
from silonorm.nn.models.pretrained import rescale_convolutions
from silonorm.study import Study, load_study
from silonorm.training.augment import augment


def plain_auc(run: Path) -> float:
    if not (kept := run / "plain.json").exists():
        write_json(kept, {"within_site_auc": _trained_and_scored(load_study(run / "study.yaml"))})
    return json.loads(kept.read_text())["within_site_auc"]


def _trained_and_scored(study: Study) -> float:
    """Of silonorm it takes the images, their splits and augmentation, and for SGD the rescaled weights."""
    torch.set_num_threads(1)
    generator = torch.manual_seed(study.seed)
    data = simulate_sites(study.simulate, study.images, study.classes, study.seed, study.evaluation)
    recipe = study.local.recipe
    network = resnet18()
    network.load_state_dict(load_file(hf_hub_download(study.model.pretrained, "model.safetensors")))
    network.fc = torch.nn.Linear(512, 2)
    for name in study.model.freeze:
        network.get_submodule(name).requires_grad_(False)
    if recipe.kind == "sgd":
        rescale_convolutions(network, torch.rand(2, 3, 64, 64))
        optimizer = torch.optim.SGD(network.parameters(), recipe.lr, recipe.momentum)
    else:
        optimizer = torch.optim.AdamW(network.parameters(), recipe.lr, weight_decay=0, fused=True)
    steps, warmup = (study.local.steps * rounds for rounds in (study.rounds, study.local.warmup_rounds))

    def share(step: int) -> float:
        cosine = (1 + math.cos(math.pi * (step + 1 - warmup) / (steps - warmup))) / 2
        return (step + 1) / warmup if step < warmup else 0.01 + 0.99 * cosine

    def logits(images: torch.Tensor) -> torch.Tensor:
        inputs = normalize(images.expand(-1, 3, -1, -1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return network(inputs.contiguous(memory_format=torch.channels_last))

    schedule, train = torch.optim.lr_scheduler.LambdaLR(optimizer, share), data.pooled.train
    batch = len(data.sites) * study.local.batch_size
    network.train()
    for positions in np.reshape(
        list(torch.utils.data.RandomSampler(train, num_samples=steps * batch)), (steps, -1)
    ):
        images, labels = train.batch(positions)
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=study.compute.precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(
                logits(augment(images, study.local.augment, generator)), labels
            )
        loss.backward()
        if study.local.clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), study.local.clip)
        optimizer.step()
        schedule.step()

    network.eval()
    areas, pairs = [], []
    for site in data.sites.values():
        images, labels = site.test.batch(np.arange(len(site.test)))
        with torch.no_grad():
            areas.append(roc_auc_score(labels, logits(images).diff(dim=1)[:, 0]))
        pairs.append(int(labels.bincount().prod()))
    return float(np.average(areas, weights=pairs))
