"""How the benchmarks choose a learning rate."""

from collections.abc import Callable, Sequence


def search(score: Callable[[float], float], rates: Sequence[float], first: float) -> dict[float, float]:
    """The scores of `first` and its neighbours, and of further `rates` while a best one lies at an edge."""
    tried: dict[float, float] = {}
    best = [first]
    while wanted := {near for rate in best for near in _around(rate, rates)} - tried.keys():
        tried |= {rate: score(rate) for rate in sorted(wanted)}
        best = [rate for rate in tried if tried[rate] == max(tried.values())]
    return dict(sorted(tried.items()))


def _around(rate: float, rates: Sequence[float]) -> Sequence[float]:
    return rates[max(rates.index(rate) - 1, 0) : rates.index(rate) + 2]
