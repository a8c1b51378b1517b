"""The short runs on which the default `local.clip` was chosen. They report no test figure."""

import json
from functools import partial
from pathlib import Path

from benchmarks import runner
from benchmarks.runner import Bench, Keys, Rows

STUDY = Path(__file__).with_name("study.yaml")
CLIPS = {"None": "null", "10": 10, "5": 5, "2": 2}


def mammograms(bench: Bench, model: str) -> Rows:
    source, site_file = bench.data / "cbis_whole", bench.out / "site.yaml"
    runner.write(site_file, {"images": str(source / "images.zip"), "labels": str(source / "labels.csv")})
    keys = {
        "rounds": 6,
        "simulate.partition": "{kind: column, column: site, groups: [[wfu], [mgh, ismd, unknown]]}",
        "simulate.data.kind": "sheet",
        "simulate.data.path": site_file,
        "simulate.data.limit": "null",
        "images": "{kind: plain, size: [96, 64]}",
    }
    return measure(bench, model, keys)


def measure(bench: Bench, model: str, keys: Keys) -> Rows:
    clips = bench.sized(CLIPS, {"5": 5})
    arms = {name: keys | {"model": model, "local.clip": clip} for name, clip in clips.items()}
    rows = {}
    for name, (run,) in bench.repeat(STUDY, arms, [{}]).items():
        losses = [
            json.loads(line)["loss"] for line in (run["folder"] / "rounds.jsonl").read_text().splitlines()
        ]
        rows[name] = {
            "highest_loss": round(max(losses), 2),
            "last_loss": round(losses[-1], 2),
            "validation_accuracy": round(100 * runner.values([run], view="validation")[0], 1),
        }
    return rows


PARTS = {
    "mammograms": partial(mammograms, model="small_cnn"),
    "mammograms_resnet18": partial(mammograms, model="resnet18"),
    "cifar10": partial(measure, model="small_cnn", keys={}),
    "cifar10_resnet18": partial(measure, model="resnet18", keys={}),
}

if __name__ == "__main__":
    runner.main(__file__, __doc__, PARTS, {"model": "small_cnn"})
