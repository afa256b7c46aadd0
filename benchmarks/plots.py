"""The docs' plots, from stored result rows."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import headline
from benchmarks.cases import OPERATORS
from benchmarks.cases.models import DEEPSEEK_V4_VOCABULARY, GLM_VOCABULARY, QWEN4_VOCABULARY
from benchmarks.formats import duration, fastest_rival, gain, versioned, vocabulary
from benchmarks.store import Row
from benchmarks.trial import BASELINES, OURS, rivals

TRAINED = {GLM_VOCABULARY: "GLM-5.2", DEEPSEEK_V4_VOCABULARY: "DeepSeek-V4", QWEN4_VOCABULARY: "Qwen4"}
LONGEST_PLOTTED = 131_072


def _bars(axes: Axes, pairs: list[tuple[Row, str]], title: str) -> None:
    for place, (row, rival) in enumerate(pairs):
        bar = axes.barh(place, gain(row, rival) - 1, left=1, color=f"C{list(OPERATORS).index(row['operator'])}")
        axes.bar_label(bar, [f"{gain(row, rival):.2f}x {rival}"], padding=3, fontsize=7)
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


def beside_peers(rows: list[Row]) -> Figure:
    """The operators of the README's table, in each step that has a peer."""
    shown = [row for line in headline.LINES if line.operator != "models" for row in headline.rows_of(line, rows)]
    pairs = [(row, rival) for row in shown if (rival := fastest_rival(row)) and rival not in BASELINES]
    gains = [gain(row, rival) for row, rival in pairs]
    figure = Figure(figsize=(9, 1 + 0.28 * len(pairs)), layout="constrained")
    axes, places = figure.subplots(), range(len(pairs))
    bars = axes.barh(places, [each - 1 for each in gains], left=1, color=["C1" if each < 1 else "C0" for each in gains])
    axes.bar_label(bars, [f"{each:.2f}x" for each in gains], padding=3, fontsize=8)
    axes.set_yticks(places, [f"{row['operator']} {row['case']}, {row['step']}" for row, _ in pairs], fontsize=8)
    peers = [f"{versioned(rival, row['setting'])}: {duration(row['results'][rival]['ms'])}" for row, rival in pairs]
    axes.secondary_yaxis("right").set_yticks(places, peers, fontsize=8)
    axes.set(xlim=(min([1, *gains]) - 0.35, max([1, *gains]) + 0.35), ylim=(len(pairs) - 0.3, -0.7))
    axes.set_xlabel("longspan's speed over the peer's; under 1 is a loss", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle("Each operator beside its fastest peer, on one H100", fontsize=11)
    return figure


def _steps_of(size: int, rows: list[Row]) -> list[Row]:
    """Of the model with this vocabulary, since the last run beside stock: older rows had other kernels."""
    own = [row for row in rows if row["step"] == "training step" and row.get("facts", {}).get("vocabulary") == size]
    since = max((row["run"] for row in own if rivals(row["results"])), default="")
    return [row for row in own if row["run"] >= since and row["tokens"] <= LONGEST_PLOTTED]


def training(rows: list[Row]) -> Figure:
    """A column for each model that has rows."""
    models = {size: own for size in TRAINED if (own := _steps_of(size, rows))}
    figure = Figure(figsize=(9, 5), layout="constrained")
    figure.suptitle("One training step of a reduced model, on one H100", fontsize=11)
    grid = figure.subplots(2, len(models) or 1, squeeze=False, sharex=True)
    measures = [("seconds", "ms", 1e3), ("peak GiB beyond\nweights and optimizer", "temporary_mib", 1024)]
    for column, (size, own) in zip(grid.T, models.items(), strict=False):
        curves = {
            "patch(model, fused_loss=True)": [(row, OURS) for row in own],
            "stock transformers": [(row, stock) for row in own if (stock := fastest_rival(row))],
        }
        for axes, (label, measure, unit) in zip(column, measures, strict=True):
            for legend, points in curves.items():
                values = [row["results"][name][measure] / unit for row, name in points]
                axes.plot([row["tokens"] / 1024 for row, _ in points], values, "o-", markersize=4, label=legend)
            axes.set(ylabel=label if axes in grid[:, 0] else "", ylim=(0, None))
            axes.grid(alpha=0.3)
        column[0].set_title(f"{TRAINED[size]}, vocabulary {size:,}", fontsize=10)
        column[1].set(xlabel="tokens (K)", xlim=(0, 1.04 * LONGEST_PLOTTED / 1024))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
