"""Add up the counts that the sites hold back.

The same images cannot be drawn anew, so sums over two cohorts would show the counts of the site between them.
Each split therefore has one cohort for the whole run.
"""

from collections.abc import Mapping
from typing import Any

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors, as_group, in_group, layout_problem
from silonorm.federation.protocol.messages import Collect, Message, Scored
from silonorm.federation.protocol.subgroups import Subgroup, group_name, summable
from silonorm.federation.server.requests import RoundFailed
from silonorm.federation.server.roll import Roll, masked_layout, read_sum
from silonorm.methods.server_round import ServerRound
from silonorm.methods.setup import Setup
from silonorm.uplink.fixed_point import Wrapped

MAX_BYTES = 1 << 29
_ABSENT = "it is absent, and a second sum without it would show its counts. Resume when it is back."


class CountsWithheld(RoundFailed):
    """The sites have scored a model, but their counts cannot be added up."""


def require_room(setup: Setup, replicates: int, groups: int) -> None:
    size = groups * sum(each.nbytes for each in setup.task.summand_layout(setup.classes, replicates).values())
    if size > MAX_BYTES:
        raise ConfigError(
            f"Hidden test counts would take {size / 1e6:,.0f} MB a site. Lower evaluation.replicates"
            f"{', or list fewer subgroups' * (groups > 1)}."
        )


def collect(
    roll: Roll,
    current: ServerRound,
    split: Any,
    replicates: int,
    scored: Mapping[str, Scored],
    state_ids: Mapping[str, str],
) -> tuple[list[str], Tensors, dict[Subgroup, Tensors]]:
    """The sites in the sum, the sum, and that of each subgroup which all of them have."""
    task, classes, number = current.setup.task, current.setup.classes, current.number

    def stop_for(causes: Mapping[str, str]) -> None:
        if causes:
            raise CountsWithheld(f"Adding up the {split} counts of round {number}", causes, diverged=False)

    fixed = next((header.counted_with for header in scored.values() if header.counted_with), None)
    sites = fixed or [site for site in scored if roll.ledger.roster[site].size(split)]
    stop_for(dict.fromkeys(set(sites) - scored.keys(), _ABSENT))
    stop_for(roll.call(sites, number, len(sites), split))
    subgroups = summable([roll.present[site].offer.subgroups for site in sites]) if split == "test" else []
    groups, one = ["own", *map(group_name, range(len(subgroups)))], task.summand_layout(classes, replicates)
    layout = {name: each for group in groups for name, each in as_group(one, group).items()}
    cohort = roll.cohort(sites, state_ids)
    expected = masked_layout(layout, {})
    requests = {
        site: Message(Collect(**roll.common(site, number), split=split, cohort=cohort)) for site in sites
    }
    replies = roll.ask(requests, lambda reply: layout_problem(reply.tensors, expected), len(sites), split)
    stop_for(replies.causes)
    try:
        total = read_sum(replies, layout, {})
        counts = [task.from_sum(in_group(total, group), classes) for group in groups]
        problem = next(
            filter(None, (task.counts_problem(each, classes, replicates) for each in counts)), None
        )
    except Wrapped:
        problem = "it fails its check"
    stop_for({"server": f"the sum cannot be used: {problem}."} if problem else {})
    return sites, counts[0], dict(zip(subgroups, counts[1:], strict=True))
