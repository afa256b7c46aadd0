"""The sweep's rows as ratios, and the docs' tables of them."""

import statistics

from benchmarks.formats import Table, duration
from benchmarks.store import Row
from benchmarks.sweep.shapes import COUNT, DRAWS, draw
from benchmarks.trial import OURS, rivals

MARK, WORST = 1.5, 5


def yardstick(row: Row) -> tuple[float, str]:
    """The time and name of the fastest peer, or of the bound if there is no peer."""
    return min(((row["ms"][name], name) for name in rivals(row["ms"])), default=(row["bound_ms"], "bound"))


def ratio(row: Row) -> float:
    return row["ms"][OURS] / yardstick(row)[0]


def _identify(row: Row) -> tuple[str, int]:
    operator, number = row["case"].split()
    return operator, int(number)


def current(rows: list[Row]) -> list[Row]:
    """The sweep's rows, without those of shapes that are no longer drawn."""
    return [row for row in rows if row["operator"] == "sweep" and row["shape"] == str(draw(*_identify(row)))]


def _ranked(rows: list[Row]) -> dict[str, list[Row]]:
    """Each operator's shapes, the worst first. A shape counts as its worst step."""
    shapes = {row["case"]: row for row in sorted(rows, key=ratio)}.values()
    ranked = sorted(shapes, key=ratio, reverse=True)
    return {name: own for name in DRAWS if (own := [row for row in ranked if _identify(row)[0] == name])}


def summary(rows: list[Row]) -> Table:
    lines = []
    for operator, own in _ranked(rows).items():
        ratios = [ratio(row) for row in own]
        figures = [f"{statistics.median(ratios):.2f}", f"{ratios[0]:.2f}", str(sum(each > MARK for each in ratios))]
        lines.append([operator, f"{len(own)} of {COUNT}", *figures])
    return ["Operator", "Shapes timed", "Median ratio", "Worst", f"Above {MARK}"], lines


def worst(rows: list[Row]) -> Table:
    lines = []
    for row in (row for own in _ranked(rows).values() for row in own[:WORST]):
        ms, name = yardstick(row)
        times = [duration(row["ms"][OURS]), f"{name}: {duration(ms)}", f"{ratio(row):.2f}"]
        lines.append([row["case"], row["shape"], row["step"], *times])
    return ["Number", "Shape", "Step", "longspan", "Beside it", "Ratio"], lines
