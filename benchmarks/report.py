"""The docs' tables and plot, made from the stored results."""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks.cases import OPERATORS
from benchmarks.trial import OURS

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PUBLISHED = RESULTS / "nvidia-h100-80gb-hbm3.json"
PAGE, PLOT = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.png"
HEADER = ["Case", "Step", "longspan", "Rate (of ceiling)", "Temporary MiB", "Peers: time (our speed-up), MiB"]

Row = dict[str, Any]


def identity(row: Row) -> tuple[str, str, int, str]:
    return row["operator"], row["case"], row["tokens"], row["step"]


def _time(result: dict[str, float]) -> str:
    scale, unit = (1e3, "us") if result["ms"] < 1 else (1, "ms")
    value = result["ms"] * scale
    digits = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:,.{digits}f} ± {result['spread_ms'] * scale / 2:.{digits}f} {unit}"


def _rate(per_second: float, ceiling: str) -> str:
    return f"{per_second / 1e9:,.0f} GB/s" if ceiling == "copy" else f"{per_second / 1e12:,.0f} TFLOP/s"


def cells(row: Row, run: dict[str, Any]) -> list[str]:
    ours = row["results"][OURS]
    rate = row["work"] / ours["ms"] * 1e3
    peers = [
        f"{name}: {_time(result)} ({result['ms'] / ours['ms']:.2f}x), {result['temporary_mib']:,.0f}"
        for name, result in row["results"].items()
        if name != OURS
    ]
    peers += [row["note"]] if row["note"] else []
    share = f"{_rate(rate, row['ceiling'])} ({rate / run['ceilings'][row['ceiling']]:.0%})"
    return [row["case"], row["step"], _time(ours), share, f"{ours['temporary_mib']:,.0f}", "<br>".join(peers)]


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def published() -> tuple[dict[str, Any], list[Row]]:
    """The runs, and the rows of today's cases at their own token counts."""
    stored = json.loads(PUBLISHED.read_text())
    order = [(operator, case, tokens) for operator, cases in OPERATORS.items() for case, (tokens, _) in cases.items()]
    return stored["runs"], [row for key in order for row in stored["rows"] if identity(row)[:3] == key]


def page_text() -> str:
    """The page with the text between each `<!-- name -->` and `<!-- end -->` regenerated."""
    runs, rows = published()
    tables = {
        operator: _table(HEADER, [cells(row, runs[row["run"]]) for row in rows if row["operator"] == operator])
        for operator in OPERATORS
    }
    machines = [
        [
            ", ".join(dict.fromkeys(row["operator"] for row in rows if row["run"] == name)),
            run["gpu"],
            f"torch {run['torch']}, Triton {run['triton']}, cuDNN {run['cudnn']}",
            ", ".join(f"{ceiling} {_rate(rate, ceiling)}" for ceiling, rate in run["ceilings"].items()),
        ]
        for name, run in runs.items()
        if any(row["run"] == name for row in rows)
    ]
    tables["machine"] = _table(["Operators", "GPU", "Versions", "Ceilings in that run"], machines)
    pattern = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n<!-- end -->", PAGE.read_text(), flags=re.S)


def _plot() -> None:
    from matplotlib.figure import Figure

    rows = [row for row in published()[1] if not all(name.startswith(OURS) for name in row["results"])]
    figure = Figure(figsize=(9, 1 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        times = {name: result["ms"] for name, result in row["results"].items()}
        ours = times.pop(OURS)
        peer = min((name for name in times if not name.startswith(OURS)), key=times.get)
        colour = f"C{list(OPERATORS).index(row['operator'])}"
        bar = axes.barh(place, times[peer] / ours - 1, left=1, color=colour)
        axes.bar_label(bar, [f"{times[peer] / ours:.2f}x {peer}"], padding=3, fontsize=7)
    axes.set_yticks(range(len(rows)), [f"{row['operator']} {row['case']}, {row['step']}" for row in rows], fontsize=7)
    axes.set(xscale="log", xlim=(0.2, 200), ylim=(len(rows), -1))
    axes.set_xlabel("longspan's speed over the fastest peer's, on one H100")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(PLOT, dpi=110)


def write_docs() -> None:
    PAGE.write_text(page_text())
    _plot()
