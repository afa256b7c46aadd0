"""The docs' plots, from stored result rows."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import OPERATORS
from benchmarks.cases.models import GLM_VOCABULARY
from benchmarks.formats import vocabulary
from benchmarks.store import Row
from benchmarks.trial import BASELINES, OURS, rivals


def _bars(axes: Axes, pairs: list[tuple[Row, str]], title: str) -> None:
    for place, (row, rival) in enumerate(pairs):
        gain = row["results"][rival]["ms"] / row["results"][OURS]["ms"]
        bar = axes.barh(place, gain - 1, left=1, color=f"C{list(OPERATORS).index(row['operator'])}")
        axes.bar_label(bar, [f"{gain:.2f}x {rival}"], padding=3, fontsize=7)
    labels = [f"{row['operator']} {row['case']}{vocabulary(row)}, {row['step']}" for row, _ in pairs]
    axes.set_yticks(range(len(pairs)), labels, fontsize=7)
    axes.set(xscale="log", xlim=(0.2, 200), ylim=(len(pairs), -1))
    axes.set_title(title, fontsize=10)
    axes.axvline(1, color="black", linewidth=0.8)


def speed_ups(rows: list[Row]) -> Figure:
    against_peers, against_baselines = [], []
    for row in rows:
        if row["operator"] == "eager":  # its SDPA is a yardstick, and does other work
            continue
        names = sorted(rivals(row["results"]), key=lambda name: row["results"][name]["ms"])
        if peers := [name for name in names if name not in BASELINES]:
            against_peers.append((row, peers[0]))
        elif names:
            against_baselines.append((row, names[0]))
    heights = [len(against_peers) + 1, len(against_baselines) + 1]
    figure = Figure(figsize=(9, 1.5 + 0.24 * sum(heights)), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=heights)
    _bars(upper, against_peers, "Against the fastest peer in this benchmark")
    _bars(lower, against_baselines, "Against a plain-PyTorch baseline (no peer was timed)")
    lower.set_xlabel("longspan's speed over the other's, on one H100")
    return figure


def training(rows: list[Row]) -> Figure:
    rows = [row for row in rows if row.get("facts", {}).get("vocabulary") == GLM_VOCABULARY]
    rows = [row for row in rows if row["step"] == "training step" and row["run"] == rows[0]["run"]]  # of one run
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"One training step of a reduced GLM-5.2, vocabulary {GLM_VOCABULARY:,}, on one H100", fontsize=11)
    measures = [("seconds", "ms", 1e3), ("peak GiB beyond\nweights and optimizer", "temporary_mib", 1024)]
    for axes, (label, measure, unit) in zip(figure.subplots(1, 2), measures, strict=True):
        for name, legend in (
            (OURS, "patch(model, fused_loss=True)"),
            ("stock sdpa", "stock transformers, while it fits"),
        ):
            own = [row for row in rows if name in row["results"]]
            lengths, values = [row["tokens"] / 1024 for row in own], [row["results"][name][measure] for row in own]
            axes.plot(lengths, [value / unit for value in values], "o-", markersize=4, label=legend)
        axes.set(xlabel="tokens (K)", ylabel=label, xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="upper left")
    return figure
