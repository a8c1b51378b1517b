"""Lockstep in POC mode, over mutual TLS: the time of a round, and the time to an accuracy on a slow link."""

import json
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
from benchmarks import runner
from benchmarks.runner import Bench, Keys, Rows
from benchmarks.speed.measure import ADAMW, BATCH, PEERS, RATE, interleaved, rounds_of, row
from sklearn.datasets import load_digits

from silonorm.flare.admin import administer
from silonorm.flare.layout import kept_folder
from silonorm.flare.poc import ADMIN, SERVER, Poc, loopback_project
from silonorm.study import load_study

# The slow link is the tests' own.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from flare.link import Link, free_port

COMPLETED = "FINISHED:COMPLETED"
EVERY_JOB: Keys = runner.EVERY_RUN | {"local.clip": "null", "privacy.secure": False}


def round_rate(bench: Bench, polling: bool = False) -> Rows:
    """small_cnn on the digits at two sites, one step a round. The first two rounds warm up, and do not count.

    A stock client asks for a task every two seconds. With `polling`, it asks as often as ours.
    """
    digits, done, job = load_digits(), bench.out / "rounds-done.txt", bench.out / "fedavg"
    np.savez(
        images := bench.out / "digits.npz",
        train_images=digits.images[..., None] * 15,
        train_labels=digits.target,
    )
    work = {
        "images": str(images),
        "model": "small_cnn",
        "rounds": 12,
        "steps": 1,
        "batch": BATCH,
        "rate": RATE,
    }
    shutil.rmtree(job, ignore_errors=True)
    subprocess.run(
        [sys.executable, PEERS / "stock_flare.py", "export", json.dumps(work)], cwd=bench.out, check=True
    )
    if polling:
        (path,) = job.glob("*/config/config_fed_server.json")
        runner.write(path, runner.read(path) | {"server": {"task_request_interval": 0.001}})

    def stock(system: Poc) -> float:
        done.unlink(missing_ok=True)
        with administer(system.kits / ADMIN, timeout=120) as admin:
            status = admin.wait(admin.session.submit_job(str(job)))
        ends = sorted(map(float, done.read_text().split()))[1::2]
        if (status, len(ends)) != (COMPLETED, work["rounds"]):
            sys.exit(f"Stock FedAvg ended as {status} after {len(ends)} rounds.")
        return 1000 * fmean(later - earlier for earlier, later in pairwise(ends[1:]))

    def ours(system: Poc) -> float:
        keys = {"method": "lockstep", "rounds": bench.sized(300, 10), "evaluation.every": 0}
        rounds = train(system, keys | ADAMW)
        return 1000 * fmean(each["seconds"] for each in rounds[2:])

    with running(bench, ["site-1", "site-2"], None, slow=False) as system:
        times = interleaved(
            {"ours": partial(ours, system), "stock": partial(stock, system)}, bench.options.turns
        )
    name = "The round, if both poll alike" if polling else "Lockstep's round in POC mode"
    return {name: row("stock FedAvg", "ms", times["ours"], times["stock"])}


def slow_link(bench: Bench) -> Rows:
    """small_cnn on CIFAR-10 at five sites of two classes each. Both methods have their default rates."""
    sites, classes = write_cifar_sites(bench.data / "cifar10/train.zip", bench.out / "sites")
    keys = {
        "sites": sites,
        "model": "small_cnn",
        "classes": classes,
        "images": {"size": 32, "channels": 3},
        "evaluation.split": "by_id",
    }
    keys |= bench.sized({}, {"rounds": 10})
    ours, theirs = [], []
    with running(bench, sites, bench.out / "sites", slow=True) as system:
        for seed in range(bench.options.turns):
            fedavg = train(system, keys | {"method": "fedavg", "seed": seed, "evaluation.every": 2})
            lockstep = train(
                system, keys | ADAMW | {"method": "lockstep", "seed": seed, "evaluation.every": 5}
            )
            goal = fedavg[-1]["validation"]["accuracy"]
            ours.append(seconds_to(goal, lockstep))
            theirs.append(seconds_to(goal, fedavg))
    return {"Lockstep's time to accuracy": row("our FedAvg", "s", ours, theirs)}


def seconds_to(goal: float, rounds: list[Keys]) -> float:
    """The first round, and those that validate, count as the mean of the others."""
    reached = [each["round"] for each in rounds if each.get("validation", {}).get("accuracy", -1) >= goal]
    if not reached:
        sys.exit(f"Lockstep never reached FedAvg's validation accuracy of {goal:.1%}.")
    return reached[0] * fmean(
        each["seconds"] for each in rounds[1 : max(reached[0], 3)] if "validation" not in each
    )


@contextmanager
def running(bench: Bench, sites: Sequence[str], site_configs: Path | None, slow: bool) -> Iterator[Poc]:
    port = free_port()
    links = {site: Link(port, delay=0.05, bits_a_second=100e6) for site in sites if slow}

    def project(sites: Sequence[str], port: int) -> Keys:
        content = loopback_project(sites, port)
        for each in content["participants"]:
            if link := links.get(each["name"]):
                each["connect_to"] = {"host": SERVER, "port": link.port}
        return content

    shutil.rmtree(bench.out / "poc", ignore_errors=True)
    system = Poc(bench.out / "poc", partial(print, file=sys.stderr), project)
    system.prepare(sites, port, site_configs)
    for path in system.kits.glob("*/local/authorization.json"):
        # Stock FLARE's job brings its own code.
        path.write_text(path.read_text().replace('"byoc": "none"', '"byoc": "any"'))
    system.start()
    try:
        yield system
    finally:
        system.stop()


def train(system: Poc, keys: Keys) -> list[Keys]:
    """The records of the study's rounds."""
    study = load_study(None, runner.assignments(EVERY_JOB | keys | {"name": f"run-{time.time_ns()}"}))
    folder = kept_folder(system.kits / SERVER, study.name)
    with administer(system.kits / ADMIN, timeout=120) as admin:
        if admin.wait(admin.submit_study(study)) != COMPLETED:
            sys.exit(f"The job failed: {runner.read(folder / 'summary.json').get('error')}")
    return rounds_of(folder)


def write_cifar_sites(images: Path, folder: Path) -> tuple[list[str], list[str]]:
    with zipfile.ZipFile(images) as archive:
        labels = {name: name.partition("/")[0] for name in archive.namelist() if not name.endswith("/")}
    classes = sorted(set(labels.values()))
    sites = {f"site-{number + 1}": classes[2 * number : 2 * number + 2] for number in range(5)}
    folder.mkdir(exist_ok=True)
    for site, own in sites.items():
        rows = [
            {"image": name, "patient_id": name, "label": label}
            for name, label in labels.items()
            if label in own
        ]
        runner.write_site(folder / f"{site}.yaml", images, rows, skip_unusable=True, cache=f"cache-{site}")
    return list(sites), classes
