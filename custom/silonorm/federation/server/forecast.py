"""How long a study will take, from a rehearsal's timings, and whether its links can afford lockstep.

    a round   max_i (K_i·s_i + rtt_i + B/down_i + B/up_i)      K steps of s seconds, and B bytes each way

The slowest site sets the pace. The server's step, masks and checkpoints are left out, so this is a floor.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from silonorm.federation.protocol.messages import Trial
from silonorm.methods.base import Method
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.lockstep_low_rank import LowRankLockstep
from silonorm.methods.setup import Setup
from silonorm.study import Study
from silonorm.training.settings import DEFAULT_STEPS
from silonorm.uplink.low_rank import CompressionSettings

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
    trial: Trial
    link: Link
    validation_images: int
    test_images: int


def forecast(study: Study, setup: Setup, paces: Mapping[str, SitePace]) -> dict[str, Any] | None:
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
