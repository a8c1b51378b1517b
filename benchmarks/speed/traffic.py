"""Bytes as FLARE serialises them, and a model of a round's time over a slow link."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from link import BITS_PER_SECOND, LATENCY_SECONDS
from measure import Row
from nvflare.fuel.utils import fobs
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize
from workload import write_study

from silonorm.federation.local import LocalTransport
from silonorm.federation.messages import Inbox, Message
from silonorm.federation.server.run import Run
from silonorm.flare.wire import to_shareable
from silonorm.study import Study, load_study

SITES = 2
# The first round that sends variates.
ROUND = 2


class _Metered(LocalTransport):
    def __init__(self, study: Study, folder: Path) -> None:
        super().__init__(study, folder)
        self.bytes: Counter[str] = Counter()

    def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
        for name, request in requests.items():
            reply = self.sites[name].handle(request)
            if request.header.kind in ("train", "answer") and request.header.round == ROUND:
                for way, message in (("down", request), ("up", reply)):
                    self.bytes[way] += len(fobs.dumps(to_shareable(message)))
            inbox.accept(name, reply)


@dataclass(frozen=True)
class _Round:
    """For one site."""

    megabytes: dict[str, float]
    exchanges: int

    @property
    def link_seconds(self) -> float:
        return self.exchanges * 2 * LATENCY_SECONDS + 8e6 * sum(self.megabytes.values()) / BITS_PER_SECOND


def _count(scratch: Path, method: str) -> _Round:
    study = load_study(write_study(scratch, SITES, method=method, rounds=ROUND, local={"steps": 1}))
    folder = scratch / f"traffic-{method}"
    transport = _Metered(study, folder)
    Run(study, folder, transport).run()
    record = json.loads((folder / "rounds.jsonl").read_text().splitlines()[ROUND - 1])
    return _Round({way: size / SITES / 1e6 for way, size in transport.bytes.items()}, record["exchanges"])


def traffic(scratch: Path, turns: int) -> Iterator[Row]:
    """Counts do not vary, so there is one turn."""
    nvflare_fobs_initialize()
    fedavg, ours, fedtan = (_count(scratch, method) for method in ("fedavg", "bn_scaffold", "fedtan"))
    for way in ("up", "down"):
        measure = f"Bytes {way}, for a site and round"
        yield Row(measure, "our FedAvg", "MB", [ours.megabytes[way]], [fedavg.megabytes[way]], 1.02)
    yield Row(
        f"Modelled, not measured: a round's time on the link ({ours.exchanges} exchange)",
        f"FedTAN ({fedtan.exchanges} exchanges)",
        "s",
        [ours.link_seconds],
        [fedtan.link_seconds],
    )
