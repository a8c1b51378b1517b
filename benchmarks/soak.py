"""Take a study at three provisioned sites through random faults, with no hand on it.

Each site reaches the server by mutual TLS through a proxy of its own. The faults fall in the first two thirds
of the rounds, so that the last third shows whether one long job grows. It exits with 1 unless the study ends
with the uninterrupted model, and with memory and disk flat.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from flare.real_system import ADMIN, HOSPITALS, SERVER, RealSystem, rounds_of
from flare.unattended import Unattended
from silonorm import rehearse
from silonorm.study import Study, resolve, write_study

STUDIES: dict[str, dict[str, Any]] = {
    "lockstep": {
        "method": "lockstep",
        "rounds": 3000,
        "privacy": {"secure": True},
        "evaluation": {"keep": "last"},
    },
    "bn_scaffold": {"method": "bn_scaffold", "rounds": 1500, "evaluation": {"every": 30, "keep": "last"}},
}
LINK = {"delay": 0.01, "bits_a_second": 100e6}
# They are drawn in turn from shuffled decks, so that each kind occurs.
DECK = [
    *[("power_cut", "site")] * 3,
    *[("power_cut", "server")] * 2,
    ("cut_link", "site"),
    ("half_cut_link", "site"),
    ("silence_link", "site"),
    ("reboot", "site"),
    ("reboot", "server"),
]
# The share of faults that strike while the study still recovers from the one before.
OVERLAPPING = 0.2
MEMORY_GROWTH, STATE_GROWTH = 1.1, 1.1
# What gains a line for each round, by design.
LOGS = (
    "rounds.jsonl",
    "sent.jsonl",
    "audit.log",
    "events.out",
    "progress.txt",
    "console",
    "log.",
    "log_",
    "_log.",
)


def strike(run: Unattended, faults: int, chance: random.Random) -> None:
    deck = [card for _ in range(-(-faults // len(DECK))) for card in chance.sample(DECK, len(DECK))]
    rounds = sorted(chance.sample(range(1, 2 * run.study.rounds // 3), faults))
    for number, (target, (kind, where)) in enumerate(zip(rounds, deck, strict=False), 1):
        if number > 1 and chance.random() < OVERLAPPING:
            time.sleep(chance.uniform(0, 20))
        else:
            run.wait_for_round(target)
        name, seconds = SERVER if where == "server" else chance.choice(HOSPITALS), chance.uniform(1, 25)
        print(f"{number:2}. round {run.rounds}: {kind} of {name}, {seconds:.0f} s", flush=True)
        getattr(run, kind)(name, seconds)


def memory(run: Unattended) -> dict[str, float]:
    """Resident megabytes."""
    found = {"the command": psutil.Process(run.command.pid).memory_info().rss / 1e6}
    for name in (SERVER, *HOSPITALS):
        service, *jobs = (each.memory_info().rss / 1e6 for each in run.system.processes(name))
        found |= {f"{name}'s service": service, f"{name}'s job": sum(jobs)}
    return found


def peak_memory(run: Unattended, start: int, end: int) -> Counter[str]:
    """Over those rounds, for a single reading depends on when garbage was last collected."""
    peak: Counter[str] = Counter()
    for number in range(start, end + 1):
        run.wait_for_round(number)
        peak |= memory(run)
    return peak


def disk(system: RealSystem) -> Counter[str]:
    """Bytes in all kits: of the study's state, of logs, and of what FLARE keeps of each job."""
    sizes: Counter[str] = Counter()
    for name in (SERVER, *HOSPITALS):
        for folder, _, files in os.walk(system.kit(name)):
            top = Path(folder).relative_to(system.kit(name)).parts[:1]
            for file in files:
                kind = "state" if top == ("silonorm",) else "jobs"
                with suppress(FileNotFoundError):
                    size = Path(folder, file).stat().st_size
                    sizes["logs" if any(part in file for part in LOGS) else kind] += size
    return sizes


def least_state(system: RealSystem) -> Counter[str]:
    """A checkpoint and its successor exist together for a moment."""
    return min((time.sleep(0.1) or disk(system) for _ in range(10)), key=lambda sizes: sizes["state"])


def soak(system: RealSystem, study: Study, faults: int, outage: float, seed: int) -> bool:
    write_study(study, system.folder / "study.yaml")
    found = rehearse(system.folder / "study.yaml", kit=system.kit(ADMIN), out=system.folder / "rehearsal")
    before = disk(system)
    with closing(Unattended(system, study)) as run:
        strike(run, faults, random.Random(seed))
        if outage:
            run.wait_for_round(2 * study.rounds // 3)
            print(f"Round {run.rounds}: the link of {HOSPITALS[1]} is cut for {outage:.0f} s", flush=True)
            jobs = run.printed.count("Submitted job")
            run.cut_link(HOSPITALS[1], outage)
        first, last, span = (int(share * study.rounds) for share in (0.77, 0.97, 0.05))
        early_memory, early_disk = peak_memory(run, first - span, first), least_state(system)
        late_memory, late_disk = peak_memory(run, last - span, last), least_state(system)
        if run.finish():
            sys.exit(run.printed)
    resumptions = run.printed.count("Submitted job") - 1
    print(f"{study.rounds:,} rounds, {faults} faults, {resumptions} resumptions")
    print(f"Services that ended by themselves and were started again: {system.restarts}")
    if outage:
        print(f"Resumptions after the long outage began: {resumptions + 1 - jobs}")
    for name, size in early_memory.items():
        print(
            f"  memory of {name}: {size:.0f} MB by round {first}, {late_memory[name]:.0f} MB by round {last}"
        )
    print(f"  state: {early_disk['state'] / 1e6:.2f} MB, then {late_disk['state'] / 1e6:.2f} MB")
    print(
        f"  logs: {(late_disk['logs'] - early_disk['logs']) / (last - first) / 1e3:.1f} kB a round, all kits"
    )
    print(f"  jobs: {(late_disk['jobs'] - before['jobs']) / (resumptions + 1) / 1e3:.0f} kB each, all kits")
    quiet = [each["seconds"] for each in rounds_of(run.results)[first:last] if "validation" not in each]
    taken, forecast = 1000 * sum(quiet) / len(quiet), 1000 * found["forecast"]["round_seconds"]
    print(f"  a round: {taken:.0f} ms, where the rehearsal said at least {forecast:.0f} ms")
    gap = system.gap_from_local(study, run.results)
    print(f"The largest difference from the uninterrupted model is {gap}")
    has_grown = any(late_memory[name] > MEMORY_GROWTH * size for name, size in early_memory.items())
    return gap == 0 and not has_grown and late_disk["state"] <= STATE_GROWTH * early_disk["state"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--outage", type=float, default=0, help="then one more cut link, of so many seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the kits and their logs")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    keys = STUDIES[arguments.study] | ({"rounds": arguments.rounds} if arguments.rounds else {})
    study = resolve(
        Study.model_validate(keys | {"sites": HOSPITALS, "seed": arguments.seed, "compute": {"threads": 1}})
    )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        with closing(RealSystem(folder, **LINK)) as system:
            system.give_digits()
            system.start(SERVER, *HOSPITALS)
            is_met = soak(system, study, arguments.faults, arguments.outage, arguments.seed)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
