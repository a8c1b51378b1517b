"""Whole jobs, each started as a user would start it: beside the peers, and at more sites."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from measure import Row, interleaved, seconds
from workload import BATCH, RATE, ROUNDS, STEPS, write_images, write_study

PEERS = Path(__file__).parent / "peers"
SILONORM = [sys.executable, "-m", "silonorm"]
# A thread for each site, whichever program runs it.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}


def _start(command: list[object], folder: Path) -> subprocess.Popen[bytes]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with (folder / "log.txt").open("wb") as log:
        words = [str(word) for word in command]
        return subprocess.Popen(words, cwd=folder, env=os.environ | ONE_THREAD, stdout=log, stderr=log)


def _finish(process: subprocess.Popen[bytes], folder: Path) -> None:
    if process.wait():
        sys.exit(f"{process.args!r} failed:\n{(folder / 'log.txt').read_text()[-3000:]}")


def _wall_seconds(command: list[object], folder: Path) -> float:
    return seconds(lambda: _finish(_start(command, folder), folder))


def _round_seconds(folder: Path) -> float:
    """The time in rounds after the first, in which the sites' processes are still warming up."""
    return sum(record["seconds"] for record in _rounds(folder)[1:])


def _rounds(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "out" / "rounds.jsonl").read_text().splitlines()]


def whole_job(scratch: Path, turns: int, flower_python: Path | None) -> Iterator[Row]:
    folder, study = scratch / "job", write_study(scratch, 2)
    work = json.dumps(
        {
            "images": str(write_images(scratch, 2)),
            "rounds": ROUNDS,
            "steps": STEPS,
            "batch": BATCH,
            "rate": RATE,
        }
    )
    in_rounds: dict[str, list[float]] = {"flare": [], "local": []}

    def ours(engine: str, *options: str) -> float:
        wall = _wall_seconds([*SILONORM, "run", study, "--engine", engine, "--out", "out", *options], folder)
        in_rounds[engine].append(_round_seconds(folder))
        return wall

    def peer(python: object, *words: object) -> float:
        wall = _wall_seconds([python, *words, work], folder)
        # FLARE's simulator can exit with 0 after a site has failed, so count what the sites really did.
        if (done := len((folder / "rounds-done.txt").read_text().split())) != 2 * ROUNDS:
            sys.exit(f"{words} finished only {done} of {2 * ROUNDS} site rounds.")
        return wall

    contenders = {
        "silonorm": partial(ours, "flare"),
        # Its sites take turns, so each gets the threads of both.
        "local engine": partial(ours, "local", "--set", "compute.threads=2"),
        "stock SCAFFOLD": partial(peer, sys.executable, PEERS / "stock_flare.py", "scaffold"),
        "stock FedAvg": partial(peer, sys.executable, PEERS / "stock_flare.py", "fedavg"),
    }
    if flower_python:
        contenders["Flower FedAvg"] = partial(peer, flower_python.absolute(), PEERS / "flower.py")
    times = interleaved(contenders, turns)
    for name, target in (("stock SCAFFOLD", 0.6), ("stock FedAvg", 1), ("Flower FedAvg", None)):
        if name in times:
            yield Row("Whole job in the simulator", name, "s", times["silonorm"], times[name], target)
    yield Row(
        "The same, start-up apart", "our local engine", "s", in_rounds["flare"], in_rounds["local"], 1.3
    )


def whole_run(scratch: Path, turns: int) -> Iterator[Row]:
    """All of each round, with the default ten steps."""
    for side, rounds in ((32, 12), (96, 4)):
        keys = {"rounds": rounds, "local": {"batch_size": BATCH, "lr": RATE}}
        studies = {
            name: write_study(scratch, 2, side, method=name, **keys) for name in ("bn_scaffold", "fedavg")
        }
        times = _side_by_side(scratch, studies, turns)
        yield Row(f"BN-SCAFFOLD's whole rounds, {side} × {side}", "our FedAvg", "s", *times, 1.05)


def secure_rounds(scratch: Path, turns: int) -> Iterator[Row]:
    """Five sites take turns in one process, so a round's time is all that they and the server do."""
    lockstep = {"method": "lockstep", "local": {"batch_size": BATCH}}
    forms: list[tuple[str, int, dict[str, Any]]] = [
        ("BN-SCAFFOLD", 32, {"rounds": 3, "local": {"batch_size": BATCH, "lr": RATE}}),
        ("lockstep", 32, lockstep | {"rounds": 8}),
        ("lockstep", 128, lockstep | {"rounds": 4}),
        # Enough rounds for those that are repeated with a wider range to count in proportion.
        ("lockstep at rank 48", 32, lockstep | {"compression": {}, "rounds": 40}),
    ]
    for form, side, keys in forms:
        studies = {
            "secure": write_study(scratch, 5, side, **keys, privacy={"secure": True}),
            "plain": write_study(scratch, 5, side, **keys),
        }
        times, folders = _side_by_side(scratch, studies, turns), [scratch / name for name in studies]
        yield Row(f"Secure rounds, {form}, {side} × {side}", "plain ones", "s", *times, 1.1)
        # Lockstep's 16-bit factors first travel in 32 bits, once each.
        last = (_rounds(folder)[-1]["bytes"] for folder in folders)
        yield Row(
            "The last one's bytes",
            "a plain one's",
            "MB",
            *([sum(each.values()) / 1e6] for each in last),
            1.05,
        )


def _side_by_side(scratch: Path, studies: dict[str, Path], turns: int) -> list[list[float]]:
    """The seconds in each study's rounds. They run at once, on a thread each, so slow spells hit both."""
    times: dict[str, list[float]] = {name: [] for name in studies}
    for _ in range(turns):
        runs = {
            name: [*SILONORM, "run", study, "--engine", "local", "--out", "out"]
            for name, study in studies.items()
        }
        for name, process in {name: _start(run, scratch / name) for name, run in runs.items()}.items():
            _finish(process, scratch / name)
            times[name].append(_round_seconds(scratch / name))
    return list(times.values())


def server_memory(scratch: Path, turns: int) -> Iterator[Row]:
    """Twenty site processes take minutes on a small machine, so there are fewer turns."""

    def peak_megabytes(sites: int) -> float:
        folder = scratch / "memory"
        study = write_study(scratch, sites, rounds=3, local={"steps": 1, "batch_size": 2, "lr": RATE})
        _wall_seconds([*SILONORM, "job", study, "--out", scratch / f"job-{sites}"], folder)
        # The simulator's first child is the server, and that one's children are the sites.
        process = _start(["nvflare", "simulator", scratch / f"job-{sites}"], folder)
        peak = 0.0
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                root = psutil.Process(process.pid)
                peak = max(peak, *(_high_water_mark(each.pid) for each in (root, *root.children())))
            time.sleep(0.2)
        _finish(process, folder)
        return peak

    peaks = interleaved(
        {f"{sites} sites": partial(peak_megabytes, sites) for sites in (20, 2)}, -(-turns // 3)
    )
    yield Row("Server's peak memory, 20 sites", "2 sites", "MB", peaks["20 sites"], peaks["2 sites"], 1.5)


def _high_water_mark(pid: int) -> float:
    """Linux keeps a process's peak, so no spike between two looks is missed."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def many_sites(scratch: Path, turns: int) -> Iterator[Row]:
    folder = scratch / "sites"

    def run_seconds(study: Path) -> float:
        _wall_seconds([*SILONORM, "run", study, "--engine", "local", "--out", "out"], folder)
        return _round_seconds(folder)

    studies = {
        sites: write_study(scratch, sites, side=16, model="small_cnn", rounds=3) for sites in (100, 10)
    }
    times = interleaved({f"{sites} sites": partial(run_seconds, studies[sites]) for sites in studies}, turns)
    yield Row("Local engine's rounds, 100 sites", "10 sites", "s", times["100 sites"], times["10 sites"], 11)
