"""How a subgroup's counts are named in a message, and which subgroups a hidden sum may hold."""

from collections.abc import Collection, Sequence

# The study's name for a characteristic, and one of its values.
Subgroup = tuple[str, str]


def group_name(position: int) -> str:
    """By its place in the message's list, since a value may hold any character."""
    return f"subgroup-{position}"


def summable(by_site: Sequence[Collection[Subgroup]]) -> list[Subgroup]:
    """Those that every site has. The others are the total less these, so they must span every site too."""
    common = sorted(set.intersection(*map(set, by_site)))
    for name in {name for name, _ in common}:
        has_rest = {any(each[0] == name and each not in common for each in own) for own in by_site}
        if len(has_rest) > 1:
            common.remove(max(each for each in common if each[0] == name))
    return common
