"""The docs' plots, from stored result rows."""

from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import OPERATORS
from benchmarks.trial import OURS


def speed_ups(rows: list[dict[str, Any]]) -> Figure:
    rows = [row for row in rows if not all(name.startswith(OURS) for name in row["results"])]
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
    return figure


def training(rows: list[dict[str, Any]]) -> Figure:
    rows = [row for row in rows if row["operator"] == "models" and row["case"].startswith("glm")]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle("One training step of a reduced GLM-5.2 on one H100", fontsize=11)
    measures = [("seconds", "ms", 1e3), ("peak GiB beyond\nweights and optimizer", "temporary_mib", 1024)]
    for axes, (label, measure, unit) in zip(figure.subplots(1, 2), measures, strict=True):
        for name, legend in ((OURS, "longspan.patch(model)"), ("stock sdpa", "stock transformers, while it fits")):
            own = [row for row in rows if name in row["results"]]
            lengths, values = [row["tokens"] / 1024 for row in own], [row["results"][name][measure] for row in own]
            axes.plot(lengths, [value / unit for value in values], "o-", markersize=4, label=legend)
        axes.set(xlabel="tokens (K)", ylabel=label, xticks=range(0, 129, 16), xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="upper left")
    return figure
