"""The peers' local training: plain PyTorch on the same network, memory format, batches and steps as ours."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models.resnet import BasicBlock, ResNet


class Net(ResNet):
    def __init__(self) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2], num_classes=10)


def site_network() -> Net:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Net().to(device, memory_format=torch.channels_last)


def site_data(work: dict[str, Any], site: int) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(work["images"]) as arrays:
        images, labels = (
            torch.from_numpy(arrays[key]).chunk(2)[site] for key in ("train_images", "train_labels")
        )
    return images.permute(0, 3, 1, 2) / 255, labels


def train(
    network: Net,
    data: tuple[torch.Tensor, torch.Tensor],
    work: dict[str, Any],
    after_step: Callable[[], None] = lambda: None,
) -> None:
    optimizer = torch.optim.SGD(network.parameters(), lr=work["rate"])
    network.train()
    for rows in torch.randperm(len(data[1])).split(work["batch"])[: work["steps"]]:
        images, labels = (tensor[rows].to(network.fc.weight.device) for tensor in data)
        optimizer.zero_grad()
        logits = network(images.contiguous(memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        after_step()
    with Path(work["done"]).open("a") as file:
        file.write("done\n")
