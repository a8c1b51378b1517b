"""silonorm's speed beside its peers', on the same work in the same run. Prints a Markdown table.

    python benchmarks/speed [--only steps,traffic,...] [--turns N] [--flower-python PATH]

Run it on an idle Linux machine. It exits with 1 if a target is missed. docs/results/speed.md has the method.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

# The slow link is the tests' own.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import torch
from jobs import many_sites, secure_rounds, server_memory, whole_job, whole_run
from masks import segmentation_steps
from real_sites import round_rate, slow_link
from steps import cached_epoch, local_steps, lockstep_step
from traffic import traffic


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        help="some of: steps, lockstep, masks, cache, traffic, job, run, secure, poc, link, memory, sites",
    )
    parser.add_argument(
        "--turns", type=int, default=3, help="of each job; steps and epochs get three times as many"
    )
    parser.add_argument("--flower-python", type=Path, help="the Python of an environment that has Flower")
    arguments = parser.parse_args()
    parts = {
        "steps": local_steps,
        "lockstep": lockstep_step,
        "masks": segmentation_steps,
        "cache": cached_epoch,
        "traffic": traffic,
        "job": partial(whole_job, flower_python=arguments.flower_python),
        "run": whole_run,
        "secure": secure_rounds,
        "poc": round_rate,
        "link": slow_link,
        "memory": server_memory,
        "sites": many_sites,
    }
    chosen = arguments.only.split(",") if arguments.only else list(parts)
    if arguments.turns < 1 or not set(chosen) <= set(parts):
        parser.error(f"--turns must be positive, and --only takes {', '.join(parts)}")
    print("| Measure | Beside | Medians | Ratio (spread) | Target |\n|---|---|---|---|---|")
    missed = False
    for name in chosen:
        print(name, file=sys.stderr)
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory(prefix="silonorm-speed-") as scratch:
            for row in parts[name](Path(scratch), arguments.turns):
                print(f"| {' | '.join(row.cells())} |", flush=True)
                missed |= row.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
