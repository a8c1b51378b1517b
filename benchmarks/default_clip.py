"""Short runs at the default rates, with several values of `local.clip`. It reads no test figure.

python benchmarks/default_clip.py [SET ...] [--clips null,10,5,2] [--methods bn_scaffold] [--data data]
"""

import argparse
import json
import tempfile
from pathlib import Path

import silonorm

SHORT = ["rounds=6", "local.steps=5", "local.batch_size=16", "local.warmup_rounds=1"]


def settings(data: Path, scratch: Path) -> dict[str, list[str]]:
    whole = data / "cbis_whole"
    site = {"images": str(whole / "images.zip"), "labels": str(whole / "labels.csv"), "cache": str(scratch)}
    (scratch / "whole.yaml").write_text(json.dumps(site))
    mammograms = [
        "simulate.partition={kind: column, column: site, groups: [[wfu], [mgh, ismd, unknown]]}",
        "simulate.data.kind=sheet",
        f"simulate.data.path={scratch / 'whole.yaml'}",
        "images={kind: plain, size: [96, 64]}",
    ]
    colour = ["simulate.data={kind: folder, limit: 3000}", f"simulate.data.path={data / 'cifar10'}"]
    return {
        "digits": ["simulate.sites=3"],
        "mammograms": [*SHORT, *mammograms],
        "mammograms-resnet18": [*SHORT, *mammograms, "model=resnet18"],
        "cifar10": [*SHORT, *colour, "rounds=20"],
        "cifar10-resnet18": [*SHORT, *colour, "rounds=20", "model=resnet18"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="by default all")
    parser.add_argument("--clips", default="null,10,5,2")
    parser.add_argument("--methods", default="bn_scaffold")
    parser.add_argument("--data", type=Path, default=Path("data"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        known = settings(options.data.absolute(), scratch)
        for each in options.sets or known:
            for method in options.methods.split(","):
                for clip in options.clips.split(","):
                    keys = [f"method={method}", *known[each], f"local.clip={clip}"]
                    keys += ["evaluation={every: 60, keep: last, replicates: 0}", "compute.threads=1"]
                    print(each, method, f"clip {clip}:", outcome(keys, scratch / "run"), flush=True)


def outcome(keys: list[str], folder: Path) -> str:
    try:
        validation = silonorm.run(overrides=keys, engine="local", out=folder)["validation"]
    except silonorm.RunError as error:
        return str(error)
    losses = [json.loads(line)["loss"] for line in (folder / "rounds.jsonl").read_text().splitlines()]
    return (
        f"training loss first {losses[0]:.2f}, highest {max(losses):.2f}, last {losses[-1]:.2f}; "
        f"validation accuracy {validation['accuracy']['value']:.3f}, AUC {validation['auc']['value']:.3f}"
    )


if __name__ == "__main__":
    main()
