"""A user's own models, which let a test stop a real site at a chosen point of a round."""

import os
import threading
import time
from pathlib import Path

from nvflare.apis.filter import Filter
from torch import nn


class TwoLayers(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.first(images)
        if self.training and features.requires_grad:
            self.between_the_layers()
        return self.head(self.second(features))

    def between_the_layers(self):
        pass


class Gated(TwoLayers):
    """Waits while the file $GATE exists and names another file that exists."""

    def between_the_layers(self):
        gate = os.environ.get("GATE")
        while gate and _is_closed(Path(gate)):
            Path(f"{gate}.reached").touch()
            time.sleep(0.1)


class Wide(TwoLayers):
    """So large that FLARE streams its weights, and that sites need slots."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.head = nn.Sequential(nn.Linear(64, 30_000), nn.Linear(30_000, num_classes))


class BrokenAtSite2(TwoLayers):
    def between_the_layers(self):
        # A simulated site works in a folder of its name, and has logged its description before round 1.
        if Path.cwd().name == "site-2" and any(Path.cwd().glob("../../results/*/sites/site-2/sent.jsonl")):
            raise ZeroDivisionError("the scanner caught fire")


class Witness(Filter):
    """A site's own filter, which notes each update that it sees. FLARE runs tasks on the main thread."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def process(self, shareable, fl_ctx):
        if shareable["DXO"]["kind"] == "WEIGHT_DIFF" and "silonorm" in shareable["DXO"]["meta"]:
            with Path(self.path).open("a") as notes:
                print("task" if threading.current_thread() is threading.main_thread() else "call", file=notes)
        return shareable


def _is_closed(gate):
    try:
        return Path(gate.read_text()).exists()
    except FileNotFoundError:
        return False
