"""The geometry of a report's charts; templates/charts.html draws them.

Every run ends with a report, and a comparison holds hundreds of runs. Plain SVG and HTML take milliseconds
where matplotlib takes seconds, and the browser lays out names of any length or script.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

MAX_POINTS = 300
# Paul Tol's bright and muted colours, which most colour-blind readers can tell apart.
_COLOURS = (
    *("#4477aa", "#ee6677", "#228833", "#ccbb44", "#aa3377"),
    *("#66ccee", "#ee7733", "#332288", "#44aa99", "#999999"),
)
_DASHES = ("", "7 4", "2 3")
INK = "#1c2733"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def style(index: int) -> tuple[str, str]:
    """A colour, and dashes once the colours have run out."""
    return colour(index), _DASHES[index // len(_COLOURS) % len(_DASHES)]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        value = math.log10(value) if self.logarithmic else value
        return (value - self.low) / (self.high - self.low)


def linear_axis(title: str, values: Iterable[float], *, scale: float = 1, whole: bool = False) -> Axis:
    """About five round ticks around the values. Labels show `scale` times the value, as for per cent."""
    scaled = [scale * value for value in values] or [0.0]
    low, high = min(scaled), max(scaled)
    if high - low < 1e-6 * max(abs(high), 1):
        margin = max(abs(high), 1) / 20
        low, high = low - margin * (low != 0), high + margin * (high not in (scale, 1) or low == 0)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 6)
    step = max(step, 1) if whole else step
    first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
    ticks = [(count * step / scale, f"{count * step:,.8g}") for count in range(first, last + 1)]
    return Axis(title, ticks[0][0], ticks[-1][0], ticks)


def log_axis(title: str, values: Sequence[float], units: Sequence[str] = ()) -> Axis:
    """Powers of ten around positive values. `units` name the powers of a thousand."""
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)
    ticks = []
    for power in range(low, high + 1, math.ceil((high - low) / 6)):
        has_unit = 0 <= power < 3 * len(units)
        ticks.append(
            (10.0**power, f"{10 ** (power % 3)} {units[power // 3]}" if has_unit else f"{10.0**power:g}")
        )
    return Axis(title, low, high, ticks, logarithmic=True)


@dataclass
class Line:
    label: str
    points: list[tuple[float, float]]
    colour: str = _COLOURS[0]
    dashes: str = ""
    width: float = 2
    dots: bool = False

    def __post_init__(self) -> None:
        stride = math.ceil(len(self.points) / MAX_POINTS)
        if stride > 1:
            self.points = [*self.points[:-1:stride], self.points[-1]]


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    # A vertical rule, and what it marks.
    rule: tuple[float, str] | None = None


Fit = Callable[[Sequence[float]], Axis]


def plot(
    title: str, lines: Sequence[Line], x: Fit, y: Fit, rule: tuple[float, str] | None = None
) -> Plot | None:
    """The lines that have points, on axes fitted to them."""
    if not (drawn := [line for line in lines if line.points]):
        return None
    across, up = zip(*(point for line in drawn for point in line.points), strict=True)
    return Plot(title, x(across), y(up), drawn, rule)


@dataclass(frozen=True)
class ForestRow:
    label: str
    text: str
    value: float | None = None
    interval: Sequence[float] | None = None
    colour: str = _COLOURS[0]
    # The seeds' own values.
    marks: Sequence[float] = ()
    note: str = ""
    strong: bool = False


@dataclass
class Forest:
    title: str
    rows: list[ForestRow]
    scale: float
    rule: float | None = None
    axis: Axis = field(init=False)
    notes: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.notes = list(dict.fromkeys(row.note for row in self.rows if row.note))
        values = [
            self.rule,
            *(v for row in self.rows for v in (row.value, *(row.interval or ()), *row.marks)),
        ]
        self.axis = linear_axis("", [value for value in values if value is not None], scale=self.scale)
