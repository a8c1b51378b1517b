"""A loss, an augmentation, a data set and methods, as another package would hold them."""

import json
from dataclasses import replace

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from silonorm.extend import Kind, Method, Plan, Records, Sent, ServerState, Steps, Update, tensors


class Scaled(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, logits, labels):
        return self.factor * functional.cross_entropy(logits, labels)


def invert(image):
    return 1 - image


def digits(root, split, inverted=False):
    """`root`, if given, is a file that lists the site's classes."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    wanted = json.loads(root.read_text()) if root else range(10)
    start, end = {"train": (0, 120), "validation": (120, 150), "test": (150, 200)}[split]
    images = pixels.view(-1, 1, 8, 8) / 16
    images = 1 - images if inverted and split == "train" else images
    return [
        (images[row], labels[row], f"SECRET-{row // 2}") for row in range(start, end) if labels[row] in wanted
    ]


def faulty(root, split, fault):
    good = (torch.rand(1, 8, 8), 0, split)
    bad = {
        "label": (good[0], "SECRET"),
        "bytes": (good[0].byte(), 1),
        "shape": (torch.rand(1, 9, 9), 1),
        "patient": (good[0], 1, "SECRET"),
    }
    return [good, bad[fault]]


class _Server(ServerState):
    brightness: dict = tensors()


class _Up(Update):
    brightness: dict = tensors()


class Brightness(Method):
    """FedAvg, with a server that also learns the mean pixel."""

    declared: bool = True
    records = Records(server=_Server, up=_Up)

    def plan(self):
        sent = Sent("its mean pixel", Kind.MEAN, lambda setup: {"mean": torch.zeros(())})
        return Plan(sends={"brightness": sent} if self.declared else {})

    def site_step(self, site, state, down):
        site.load(down.model)
        self.train(site, Steps())
        mean = torch.cat([batch.inputs for batch in site.batches("train")]).mean()
        site.send(_Up(model_change=site.change_from(down.model), brightness={"mean": mean}))
        return state

    def server_step(self, current, state, total):
        return replace(super().server_step(current, state, total), brightness=total.mean.brightness)

    def details(self, setup, state):
        return {"brightness": float(state.brightness["mean"])}
