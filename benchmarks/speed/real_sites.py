"""Lockstep in POC mode, over mutual TLS: its rounds a second, and its time to accuracy on a slow link."""

import csv
import json
import statistics
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jobs import PEERS
from measure import Row, interleaved
from sklearn.datasets import load_digits
from workload import BATCH, RATE

from flare.link import Link, free_port
from silonorm.flare.admin import administer
from silonorm.flare.job import write_job
from silonorm.flare.layout import kept_folder
from silonorm.flare.poc import ADMIN, SERVER, Poc, loopback_project
from silonorm.results.schema import RunFolder
from silonorm.study import Study, resolve

CIFAR10 = Path("data/cifar10/train.zip")
Rounds = list[dict[str, Any]]


@contextmanager
def _system(scratch: Path, sites: Sequence[str], site_configs: Path | None, slow: bool) -> Iterator[Poc]:
    port = free_port()
    links = {site: Link(port, delay=0.05, bits_a_second=100e6) for site in sites if slow}

    def project(sites: Sequence[str], port: int) -> dict[str, Any]:
        content = loopback_project(sites, port)
        for each in content["participants"]:
            if link := links.get(each["name"]):
                each["connect_to"] = {"host": SERVER, "port": link.port}
        return content

    system = Poc(scratch / "poc", partial(print, file=sys.stderr), project)
    system.prepare(sites, port, site_configs)
    for path in system.kits.glob("*/local/authorization.json"):
        # Stock FLARE's job brings its own code.
        path.write_text(path.read_text().replace('"byoc": "none"', '"byoc": "any"'))
    system.start()
    try:
        yield system
    finally:
        system.stop()
    if links:
        carried = sum(link.bytes for link in links.values())
        print(f"  {carried / 1e6:.0f} MB went through the proxies", file=sys.stderr)


def _train(system: Poc, keys: dict[str, Any], enough: Callable[[Rounds], bool] = lambda _: False) -> Rounds:
    """The study's rounds, until there are `enough`."""
    plain = {"local": {"clip": None}, "privacy": {"secure": False}, "compute": {"threads": 1}}
    study = resolve(Study.model_validate({"name": f"run-{time.time_ns()}"} | plain | keys))
    write_job(study, system.job_folder)
    folder = kept_folder(system.kits / SERVER, study.name)
    with administer(system.kits / ADMIN, timeout=120) as admin:
        job_id, stopped = admin.submit(system.job_folder), []

        def stop_if_enough() -> None:
            with suppress(FileNotFoundError):
                if not stopped and enough(RunFolder(folder).rounds):
                    stopped.append(admin.session.abort_job(job_id))

        if admin.wait(job_id, stop_if_enough) != "FINISHED:COMPLETED" and not stopped:
            sys.exit(f"The job failed: {RunFolder(folder).summary.get('error')}")
    return RunFolder(folder).rounds


def round_rate(scratch: Path, turns: int) -> Iterator[Row]:
    """small_cnn on the digits at two sites, one step a round. The first rounds warm up, and do not count."""
    digits, done = load_digits(), scratch / "rounds-done.txt"
    np.savez(scratch / "digits.npz", train_images=digits.images[..., None] * 15, train_labels=digits.target)
    work = {"images": str(scratch / "digits.npz"), "rounds": 12, "steps": 1, "batch": BATCH, "rate": RATE}
    export = [sys.executable, PEERS / "stock_flare.py", "export", json.dumps(work | {"model": "small_cnn"})]
    subprocess.run(export, cwd=scratch, check=True)

    def stock(system: Poc) -> float:
        done.unlink(missing_ok=True)
        with administer(system.kits / ADMIN, timeout=120) as admin:
            status = admin.wait(admin.submit(scratch / "fedavg"))
        ends = sorted(map(float, done.read_text().split()))[1::2]
        if (status, len(ends)) != ("FINISHED:COMPLETED", work["rounds"]):
            sys.exit(f"Stock FedAvg ended as {status} after {len(ends)} rounds.")
        return 1000 * statistics.fmean(later - earlier for earlier, later in pairwise(ends[1:]))

    def ours(system: Poc) -> float:
        keys = {"method": "lockstep", "rounds": 300, "evaluation": {"every": 0, "replicates": 0}}
        return 1000 * statistics.fmean(each["seconds"] for each in _train(system, keys)[2:])

    with _system(scratch, ["site-1", "site-2"], None, slow=False) as system:
        times = interleaved({"lockstep": partial(ours, system), "stock": partial(stock, system)}, turns)
    yield Row("Lockstep's round in POC mode", "stock FedAvg", "ms", times["lockstep"], times["stock"], 1 / 20)


def slow_link(scratch: Path, turns: int) -> Iterator[Row]:
    """small_cnn on CIFAR-10 at five sites of two classes each. Both methods have their default rates."""
    sites, classes = _write_cifar_sites(scratch / "sites")
    ours, theirs = [], []
    with _system(scratch, sites, scratch / "sites", slow=True) as system:
        for seed in range(turns):
            keys = {"sites": sites, "classes": classes, "images": {"size": 32, "channels": 3}, "seed": seed}
            evaluation = {"split": "by_id", "replicates": 0}
            fedavg = _train(system, keys | {"method": "fedavg", "evaluation": evaluation | {"every": 2}})
            goal = fedavg[-1]["validation"]["accuracy"]
            reached = partial(_rounds_to, goal)
            lockstep = _train(
                system, keys | {"method": "lockstep", "evaluation": evaluation | {"every": 5}}, reached
            )
            for name, rounds, times in (("FedAvg", fedavg, theirs), ("lockstep", lockstep, ours)):
                times.append(_training_seconds(rounds, reached(rounds)) if reached(rounds) else float("inf"))
                print(f"  {name}: {goal:.1%} in {reached(rounds)} rounds, {times[-1]:.1f} s", file=sys.stderr)
    yield Row("Lockstep's time to FedAvg's final accuracy, slow link", "our FedAvg", "s", ours, theirs, 0.5)


def _rounds_to(goal: float, rounds: Rounds) -> int:
    """0 if it was never reached."""
    return next(
        (each["round"] for each in rounds if each.get("validation", {}).get("accuracy", 0) >= goal), 0
    )


def _training_seconds(rounds: Rounds, count: int) -> float:
    """The first round, and those that validate, count as the mean of the others."""
    return count * statistics.fmean(each["seconds"] for each in rounds[1:count] if "validation" not in each)


def _write_cifar_sites(folder: Path) -> tuple[list[str], list[str]]:
    names = [name for name in zipfile.ZipFile(CIFAR10).namelist() if not name.endswith("/")]
    classes = sorted({name.partition("/")[0] for name in names})
    sites = {f"site-{number + 1}": classes[2 * number : 2 * number + 2] for number in range(5)}
    folder.mkdir()
    for site, own in sites.items():
        rows = [(name, name, label) for name in names if (label := name.partition("/")[0]) in own]
        with (folder / f"{site}.csv").open("w", newline="") as sheet:
            csv.writer(sheet).writerows([("image", "patient_id", "label"), *rows])
        content = {"images": str(CIFAR10.absolute()), "labels": f"{site}.csv", "skip_unusable": True}
        (folder / f"{site}.yaml").write_text(yaml.safe_dump(content | {"cache": f"cache-{site}"}))
    return list(sites), classes
