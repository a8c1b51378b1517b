"""The server's side of `silonorm rehearse`: whether each site could take part, and at what pace."""

import secrets
import time
from pathlib import Path
from typing import Any

from silonorm.artifacts.folders import claim
from silonorm.core.errors import ConfigError
from silonorm.core.files import write_json
from silonorm.core.progress import Say
from silonorm.federation.protocol.messages import (
    MAX_PROBE_BYTES,
    Prepare,
    Probe,
    Probed,
    Ready,
    Rehearse,
    Rehearsed,
    padding,
)
from silonorm.federation.protocol.transport import Transport
from silonorm.federation.server.checkpoint import Ledger
from silonorm.federation.server.forecast import Link, SitePace, forecast
from silonorm.federation.server.requests import Requester, RoundFailed
from silonorm.federation.server.roster import external_sites, require_agreement
from silonorm.reports.console import budget_warnings
from silonorm.study import Study
from silonorm.study.networks import initial_network
from silonorm.version import VERSION

REHEARSAL_FORMAT = 1
ROUND_TRIPS = 5
# A probe grows until it takes this long.
PROBE_SECONDS = 1.0


def rehearse(study: Study, folder: Path, transport: Transport, say: Say) -> dict[str, Any]:
    """Writes rehearsal.json, and returns its content. A site's problem is reported there, not raised."""
    with claim(folder, False, say, "rehearsal"):
        ledger = Ledger(run_id=secrets.token_hex(8), study={})
        sites = Requester(study, ledger, transport, folder, say)
        prepared = sites.inquire(Prepare, Ready, study.site_names)
        ledger.roster = {site: each for site, each in prepared.headers.items() if isinstance(each, Ready)}
        reports: dict[str, dict[str, Any]] = {}
        paces = {}
        for site in study.site_names:
            ready, told, cause = ledger.roster.get(site), None, prepared.causes.get(site)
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
                paces[site] = SitePace(told.trial, link, ready.size("validation"), ready.size("test"))
        content = {"format": REHEARSAL_FORMAT, "silonorm": VERSION, "name": study.name, "sites": reports}
        content |= _verdict(study, ledger, paces)
        write_json(folder / "rehearsal.json", content)
        return content


def _verdict(study: Study, ledger: Ledger, paces: dict[str, SitePace]) -> dict[str, Any]:
    verdict: dict[str, Any] = {"problems": [], "warnings": budget_warnings(study, ledger), "forecast": None}
    if paces:
        first = next(iter(ledger.roster.values()))
        try:
            require_agreement(ledger.roster)
            external_sites(study, ledger.roster)
            study.evaluation.positive_index(first.classes)
            setup = initial_network(study, len(first.classes), tuple(first.image_shape), first.classes).setup
            verdict["forecast"] = forecast(study, setup, paces)
        except ConfigError as error:
            verdict["problems"] = error.problems
    return verdict | {"ok": len(paces) == len(study.site_names) and not verdict["problems"]}


def _time_link(sites: Requester, site: str) -> Link:
    def seconds(down: int = 0, up: int = 0) -> float:
        tensors, start = padding(down), time.perf_counter()
        replies = sites.inquire(Probe, Probed, [site], tensors, reply_bytes=up)
        if replies.causes:
            raise RoundFailed("Timing the link", replies.causes, diverged=False)
        return time.perf_counter() - start

    def speed(direction: str) -> float:
        size = MAX_PROBE_BYTES // 4**3
        while (taken := seconds(**{direction: size}) - round_trip) < PROBE_SECONDS and size < MAX_PROBE_BYTES:
            size *= 4
        return size / max(taken, 1e-3)

    round_trip = min(seconds() for _ in range(ROUND_TRIPS))
    return Link(round_trip, speed("down"), speed("up"))
