"""Modules as users write them, for studies to name as `user_models:Class`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Signal(nn.Module):
    """1-D. The head is defined first, and is not called `fc`."""

    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.decide = nn.Linear(8, num_classes)
        self.filters = nn.Conv1d(in_channels, 8, 3)
        self.steady = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.2)
        self.mixer = nn.Linear(8, 8)
        self.again = nn.BatchNorm1d(8, momentum=None)

    def forward(self, x):
        maps = self.steady(self.filters(x)).relu()
        return self.decide(self.again(self.mixer(self.dropout(maps).mean(dim=2))))


class Volume(nn.Module):
    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(in_channels, 4, 3), nn.BatchNorm3d(4, affine=False), nn.ReLU(), nn.Conv3d(4, 6, 1)
        )
        self.out = nn.Linear(6, num_classes)

    def forward(self, x):
        return self.out(self.body(x).mean(dim=(2, 3, 4)))


class Branching(nn.Module):
    """In float64, with two BN layers side by side and one that is used twice."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh())
        self.left = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        self.right = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False))
        self.out = nn.Linear(4 * 6 * 6, num_classes)
        self.double()

    def forward(self, x):
        x = self.stem(x)
        return self.out((self.left(self.left(x)) + self.right(x)).flatten(1))


class Thrifty(Branching):
    """Runs a block again in the backward pass, to save memory."""

    def forward(self, x):
        return self.out(checkpoint(self.left, self.stem(x), use_reentrant=False).flatten(1))


class Moody(nn.Module):
    """Skips a BN layer at random, so sites ask about different layers, and not equally often."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))
        self.sometimes = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.out = nn.Sequential(
            nn.Flatten(), nn.Linear(144, 8), nn.BatchNorm1d(8), nn.Linear(8, num_classes)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.out(x if self.training and torch.rand(()) < 0.5 else x + self.sometimes(x))


class Tied(nn.Module):
    """One block under two names, and a head that is no module."""

    def __init__(self, num_classes):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(8, num_classes))
        self.position = nn.Parameter(torch.zeros(1, 8))
        self.embed = nn.Linear(64, 8)
        self.first = self.second = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.scores = nn.BatchNorm1d(num_classes)

    def forward(self, x):
        x = self.embed(x.flatten(1)) + self.position
        return self.scores(self.second(self.first(x)) @ self.prototypes).to(self.embed.weight.dtype)


class Choosy(nn.Module):
    """Branches on its input's values, which vmap cannot follow."""

    def __init__(self, num_classes):
        super().__init__()
        self.dark, self.bright = nn.Linear(64, num_classes), nn.Linear(64, num_classes)

    def forward(self, x):
        return (self.bright if x.mean() > 0.5 else self.dark)(x.flatten(1))


class Shortcut(nn.Module):
    """The images go round the first layer. There is no BN."""

    def __init__(self, num_classes):
        super().__init__()
        self.convolution = nn.Conv2d(1, 1, 3, padding=1)
        self.out = nn.Linear(64, num_classes)

    def forward(self, x):
        return self.out((self.convolution(x) + x).flatten(1))


class BatchNormReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Fused(nn.Sequential):
    """`kind` is ours, timm's, or the same function in two plain layers."""

    def __init__(self, num_classes, kind="subclass"):
        if kind == "timm":
            from timm.layers import BatchNormAct2d
        norm = {"subclass": BatchNormReLU, "apart": nn.BatchNorm2d, "by hand": HandWritten}.get(
            kind
        ) or BatchNormAct2d
        then = nn.ReLU() if kind == "apart" else nn.Identity()
        super().__init__(nn.Conv2d(1, 2, 3), norm(2), then, nn.Flatten(), nn.Linear(72, num_classes))
        self.double()


class HandWritten(nn.BatchNorm2d):
    def forward(self, x):
        return (x - self.running_mean[:, None, None]) * self.weight[:, None, None]
