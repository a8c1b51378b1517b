"""Run contenders in turns, and state one's cost as a ratio of another's."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    measure: str
    beside: str
    unit: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None

    @property
    def ratios(self) -> list[float]:
        """Turn by turn, so that a slow spell of the machine hits both sides of each ratio."""
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def missed(self) -> bool:
        return self.target is not None and statistics.median(self.ratios) > self.target

    def cells(self) -> list[str]:
        ratios = sorted(self.ratios)
        # The middle half where there are enough turns for one, and otherwise the range.
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        spread = f" ({low:.3f} to {high:.3f})" if len(ratios) > 1 else ""
        verdict = "" if self.target is None else f"{self.target:g}, {'**missed**' if self.missed else 'met'}"
        return [
            self.measure,
            self.beside,
            f"{statistics.median(self.ours):.4g} / {statistics.median(self.theirs):.4g} {self.unit}",
            f"{statistics.median(ratios):.3f}{spread}",
            verdict,
        ]


def interleaved(contenders: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """Each contender returns its own measurement. Who goes first changes with every turn."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(contenders[name]())
            print(f"  turn {turn + 1}/{turns}, {name}: {results[name][-1]:.4g}", file=sys.stderr)
    return results


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
