"""Modules that return more than logits, size themselves late, or would give wrong scores."""

import torch
from torch import nn
from torch.nn import functional


class Between(nn.Sequential):
    """Takes images of any size."""

    def __init__(self, num_classes, first=None, last=None, tracked=True, channels=1):
        super().__init__(
            LAYERS[first](),
            nn.Conv2d(channels, 4, 3),
            nn.BatchNorm2d(4, track_running_stats=tracked),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16, num_classes),
            LAYERS[last](),
        )


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


def layer(function):
    return lambda: Applies(function)


LAYERS = {
    None: nn.Identity,
    "softmax": lambda: nn.Softmax(1),
    "softmax when scoring": layer(lambda x, training: x if training else x.softmax(1)),
    "softmax written out": layer(lambda x, _: x.exp() / x.exp().sum(1, keepdim=True)),
    "log softmax": lambda: nn.LogSoftmax(1),
    "sigmoid": nn.Sigmoid,
    "sigmoid, reshaped": layer(lambda x, _: x[..., None].sigmoid().mean(2).view(len(x), -1)),
    "soft cap": layer(lambda x, _: 30 * (x / 30).tanh()),
    "batch mean": layer(lambda x, _: x - x.mean(0).detach()),
    "batch maximum": layer(lambda x, _: x / x.max()),
    "own maximum": layer(lambda x, _: x / x.amax((1, 2, 3), keepdim=True)),
    "place in the batch": layer(lambda x, _: x + torch.arange(len(x)).view(-1, 1, 1, 1)),
    "batch mean in training": layer(lambda x, training: x - training * x.mean(0)),
    "lasting dropout": layer(lambda x, _: functional.dropout(x)),
    "lasting dropout, batch mean": layer(lambda x, _: functional.dropout(x - x.mean(0))),
    "one column in training": layer(lambda x, training: x[:, :1] if training else x),
    "error in training": layer(lambda x, training: x.missing if training else x),
    "features only": layer(lambda x, _: {"features": x.repeat(1, 2)}),
}


class Several(nn.Module):
    """The auxiliary head and the embedding run after the main head."""

    def __init__(self, num_classes, form="tuple"):
        super().__init__()
        self.form = form
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        self.main = nn.Linear(144, num_classes)
        self.auxiliary = nn.Sequential(nn.BatchNorm1d(144), nn.Linear(144, num_classes))
        self.embedding = nn.Linear(144, 5)

    def forward(self, x):
        features = self.body(x)
        main, auxiliary, embedding = self.main(features), self.auxiliary(features), self.embedding(features)
        return {
            "tuple": (main, auxiliary) if self.training else main,
            "embedding first": [embedding, main],
            "dict": {"auxiliary": auxiliary, "logits": main},
            "auxiliary first": (auxiliary, main) if self.training else main,
        }[self.form]


class Lazy(nn.Sequential):
    def __init__(self, num_classes, spare=False):
        super().__init__(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(num_classes))
        self[0].spare = nn.LazyLinear(2) if spare else None


class FixedSize(nn.Sequential):
    def __init__(self, side, outputs):
        super().__init__(nn.Flatten(), nn.Linear(side * side, outputs))


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.left, self.right = nn.Linear(64, num_classes), nn.Linear(64, num_classes)

    def forward(self, x):
        return self.left(x.flatten(1)) + self.right(x.flatten(1))
