"""The jobs that put questions to the sites, and train nothing."""

import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from silonorm.core.errors import ConfigError
from silonorm.core.files import write_json
from silonorm.core.process import Say
from silonorm.federation.messages import (
    MAX_PROBE_BYTES,
    Describe,
    Described,
    Prepare,
    Probe,
    Probed,
    Ready,
    Rehearse,
    Rehearsed,
    StepTimings,
    Transport,
    padding,
)
from silonorm.federation.server.checkpoint import RunRecord
from silonorm.federation.server.progress import budget_warnings
from silonorm.federation.server.sites import RoundFailed, Sites
from silonorm.methods.base import Method
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.low_rank import CompressionSettings, LowRankLockstep
from silonorm.methods.setup import Setup
from silonorm.reports import cohort
from silonorm.reports.pages import write_report
from silonorm.results.folders import claim
from silonorm.study import ResolvedStudy, resolve
from silonorm.study.networks import initial_network
from silonorm.study.preflight import facts_problems, require_agreement
from silonorm.training.settings import DEFAULT_STEPS
from silonorm.version import VERSION

# The server's side of `silonorm cohort`: one request to each site, and the table of their answers.


def survey(study: ResolvedStudy, folder: Path, transport: Transport, say: Say) -> dict[str, Any]:
    """Writes cohort.json, cohort.csv and report.html, and returns the content of the first."""
    with claim(folder, False, say, "cohort"):
        say(f"Asking {len(study.site_names)} sites to describe their patients")
        record = RunRecord(run_id=secrets.token_hex(8), study={})
        replies = Sites(study, record, transport, folder, say).inquire(Describe, Described, study.site_names)
        if replies.causes:
            raise RoundFailed("Describing the cohort", replies.causes)
        columns = {site: header.cohort for site, header in replies.headers.items()}
        if len({tuple(column.classes) for column in columns.values()}) > 1:
            raise ConfigError(
                "The sites differ in their classes. List the classes in the study, and map to them in each "
                "site file."
            )
        content = {
            "format": cohort.FORMAT,
            "silonorm": VERSION,
            "name": study.name,
            "characteristics": list(study.evaluation.subgroups),
            "sites": {site: column.model_dump(mode="json") for site, column in columns.items()},
        }
        content["warnings"] = cohort.warnings(content)
        cohort.write_cohort(folder, content)
        write_report(folder)
        return content


# How long a study will take, from a rehearsal's timings, and whether its links can afford lockstep.
#
#     a round   max_i (K_i·s_i + rtt_i + B/down_i + B/up_i)      K steps of s seconds, and B bytes each way
#
# The slowest site sets the pace. The server's step, masks and checkpoints are left out, so this is a floor.


# Lockstep is advised if it takes no longer than this, or than so many times as long as local steps.
AFFORDABLE_SECONDS = 24 * 3600
AFFORDABLE_RATIO = 2


class Link(NamedTuple):
    round_trip_seconds: float
    down_bytes_a_second: float
    up_bytes_a_second: float

    def seconds(self, down: float, up: float) -> float:
        return self.round_trip_seconds + down / self.down_bytes_a_second + up / self.up_bytes_a_second


class SitePace(NamedTuple):
    trial: StepTimings
    link: Link
    validation_images: int
    test_images: int


def forecast(study: ResolvedStudy, setup: Setup, paces: Mapping[str, SitePace]) -> dict[str, Any] | None:
    """None if no site that trains has been timed."""
    if not (trainers := {site: pace for site, pace in paces.items() if pace.trial.steps_a_round}):
        return None
    method, every = study.loaded_method, study.evaluation.every
    model_bytes = sum(tensor.nbytes for tensor in setup.roles.layout.values())

    def scoring(each: Iterable[tuple[SitePace, int]]) -> float:
        return max(
            pace.link.seconds(model_bytes, 0) + n * pace.trial.seconds_to_score_an_image for pace, n in each
        )

    def rounds(of: Method, steps: int | None = None) -> dict[str, float]:
        size = _update_bytes(of, setup)
        return {
            site: (steps or trial.steps_a_round) * trial.step_seconds + link.seconds(size, size)
            for site, (trial, link, *_) in trainers.items()
        }

    validations = -(-study.rounds // every) if every else 0
    evaluation = validations * scoring((pace, pace.validation_images) for pace in trainers.values())
    evaluation += scoring((pace, pace.test_images) for pace in paces.values())
    own = rounds(method)
    slowest = max(own, key=own.__getitem__)
    # The alternatives take as many steps as the study does.
    steps = study.rounds * max(pace.trial.steps_a_round for pace in trainers.values())
    local_steps = study.local.steps if (study.local.steps or 0) > 1 else DEFAULT_STEPS
    rank = (study.compression or CompressionSettings()).rank
    ways = {
        "lockstep": (Lockstep(), 1),
        "compressed_lockstep": (LowRankLockstep.of_rank(rank), 1),
        "local_steps": (BNScaffold(), local_steps or 1),
    }
    seconds = {way: steps / k * max(rounds(of, k).values()) + evaluation for way, (of, k) in ways.items()}
    affordable = max(AFFORDABLE_SECONDS, AFFORDABLE_RATIO * seconds["local_steps"])
    return {
        "seconds": study.rounds * own[slowest] + evaluation,
        "round_seconds": own[slowest],
        "round_timeout": study.federation.round_timeout,
        "slowest_site": slowest,
        "update_bytes": _update_bytes(method, setup),
        "leaves_out_exchanges": bool(method.plan().besides),
        "steps": steps,
        "local_steps": local_steps,
        "rank": rank,
        "alternatives": seconds,
        "advice": next(way for way in ways if seconds[way] <= affordable),
    }


def _update_bytes(method: Method, setup: Setup) -> float:
    """The mean of two rounds, since a compressed update takes turns between two factors."""
    layouts = (method.plan().update_layout(setup, number) for number in (1, 2))
    return sum(tensor.nbytes for layout in layouts for tensor in layout.values()) / 2


# The server's side of `silonorm rehearse`: whether each site could take part, and at what pace.


REHEARSAL_FORMAT = 1
ROUND_TRIPS = 5
# A probe grows until it takes this long.
PROBE_SECONDS = 1.0


def rehearse(study: ResolvedStudy, folder: Path, transport: Transport, say: Say) -> dict[str, Any]:
    """Writes rehearsal.json, and returns its content. A site's problem is reported there, not raised."""
    with claim(folder, False, say, "rehearsal"):
        record = RunRecord(run_id=secrets.token_hex(8), study={})
        sites = Sites(study, record, transport, folder, say)
        prepared = sites.inquire(Prepare, Ready, study.site_names)
        record.sites = prepared.headers
        reports: dict[str, dict[str, Any]] = {}
        paces = {}
        for site in study.site_names:
            ready, told, cause = record.sites.get(site), None, prepared.causes.get(site)
            # One at a time, so that sites that share a machine or a link do not slow each other.
            if ready or site in prepared.refused:
                replies = sites.inquire(Rehearse, Rehearsed, [site], is_prepared=bool(ready))
                told, cause = replies.headers.get(site), cause or replies.causes.get(site)
            report = reports.setdefault(site, {"problem": cause})
            if not isinstance(told, Rehearsed):
                continue
            report |= told.model_dump(exclude={"kind", "request_id", "round", "trial_problem"})
            report["problem"] = cause or told.trial_problem
            if ready:
                report |= {"images": ready.sizes, "patients": ready.patients}
            try:
                link = _time_link(sites, site)
            except RoundFailed as error:
                report["problem"] = report["problem"] or str(error)
                continue
            report["link"] = link._asdict()
            if ready and told.trial:
                paces[site] = SitePace(told.trial, link, ready.sizes["validation"], ready.sizes["test"])
        content = {"format": REHEARSAL_FORMAT, "silonorm": VERSION, "name": study.name, "sites": reports}
        content |= _verdict(study, record, paces)
        write_json(folder / "rehearsal.json", content)
        return content


def _verdict(study: ResolvedStudy, record: RunRecord, paces: dict[str, SitePace]) -> dict[str, Any]:
    verdict: dict[str, Any] = {"problems": [], "warnings": budget_warnings(study, record), "forecast": None}
    if paces:
        first = next(iter(record.sites.values()))
        try:
            require_agreement(record.sites)
            if problems := facts_problems(resolve(study, record.sites), record.sites):
                raise ConfigError(problems)
            setup = initial_network(study, len(first.classes), first.input_spec, first.classes).setup
            verdict["forecast"] = forecast(study, setup, paces)
        except ConfigError as error:
            verdict["problems"] = error.problems
    return verdict | {"ok": len(paces) == len(study.site_names) and not verdict["problems"]}


def _time_link(sites: Sites, site: str) -> Link:
    def seconds(down: int = 0, up: int = 0) -> float:
        tensors, start = padding(down), time.perf_counter()
        replies = sites.inquire(Probe, Probed, [site], tensors, reply_bytes=up)
        if replies.causes:
            raise RoundFailed("Timing the link", replies.causes)
        return time.perf_counter() - start

    def speed(direction: str) -> float:
        size = MAX_PROBE_BYTES // 4**3
        while (taken := seconds(**{direction: size}) - round_trip) < PROBE_SECONDS and size < MAX_PROBE_BYTES:
            size *= 4
        return size / max(taken, 1e-3)

    round_trip = min(seconds() for _ in range(ROUND_TRIPS))
    return Link(round_trip, speed("down"), speed("up"))


# The jobs that put questions to the sites, and train nothing.


INQUIRIES = {"cohort": survey, "rehearsal": rehearse}
