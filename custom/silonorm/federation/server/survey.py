"""Before a study that leaves choices open: ask the sites what they hold and can afford, and time links."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from silonorm.federation import messages
from silonorm.federation.messages import MAX_PROBE_BYTES
from silonorm.federation.server.sites import RoundFailed, Sites
from silonorm.study import ResolvedStudy
from silonorm.study.recipe import Report
from silonorm.study.resolve import settle

LINK_BYTES = MAX_PROBE_BYTES // 4
# The question, two empty messages, and one of `LINK_BYTES` each way.
SURVEY_TRIPS = 5
# A message grows until it takes this long.
_TIMED_SECONDS = 1.0


class Link(NamedTuple):
    round_trip_seconds: float
    down_bytes_a_second: float
    up_bytes_a_second: float

    def seconds(self, down: float, up: float) -> float:
        return self.round_trip_seconds + down / self.down_bytes_a_second + up / self.up_bytes_a_second


def surveyed(sites: Sites, needs_all: bool = True) -> ResolvedStudy:
    """The sites' study, with the choices that they can inform. `sites` then asks for that study."""
    study = sites.study
    if not study.awaits_reports:
        return study
    sites.say("Asking the sites about their images, machines and links")
    replies = sites.inquire(messages.Survey, messages.Surveyed, study.training_sites)
    if replies.causes and needs_all:
        raise RoundFailed("Surveying the sites", replies.causes, refused=bool(replies.refused))
    reports = []
    for site, told in replies.headers.items():
        # A simulation's links say nothing of a real study's, and its choices are to follow from its file.
        link = {} if study.simulate else _link_costs(time_link(sites, site, [LINK_BYTES], tries=2))
        reports.append(Report(told.data, told.costs.model_copy(update=link)))
    sites.adopt(settle(study, reports) if reports else study)
    return sites.study


def _link_costs(link: Link) -> dict[str, float]:
    seconds_a_byte = (link.seconds(1, 1) - link.round_trip_seconds) / 2
    return {"round_trip_seconds": link.round_trip_seconds, "seconds_a_byte": seconds_a_byte}


def time_link(sites: Sites, site: str, sizes: Sequence[int], tries: int) -> Link:
    """By the quickest of some empty messages, and each way by the first of `sizes` that takes long enough."""

    def seconds(down: int = 0, up: int = 0) -> float:
        tensors, start = messages.padding(down), time.perf_counter()
        replies = sites.inquire(messages.Ping, messages.Pinged, [site], tensors, reply_bytes=up)
        if replies.causes:
            raise RoundFailed("Timing the link", replies.causes)
        return time.perf_counter() - start

    def speed(direction: str) -> float:
        for size in sizes:
            if (taken := seconds(**{direction: size}) - round_trip) >= _TIMED_SECONDS:
                break
        return size / max(taken, 1e-3)

    round_trip = min(seconds() for _ in range(tries))
    return Link(round_trip, speed("down"), speed("up"))
