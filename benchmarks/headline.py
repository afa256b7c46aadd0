"""The headline rows: the README's table, and the same figures under another release of Triton."""

from typing import NamedTuple

from benchmarks.formats import Table, duration, vocabulary
from benchmarks.store import OTHER_TRITON, TABLES_TRITON, Row
from benchmarks.trial import BASELINES, OURS, rivals


class Line(NamedTuple):
    title: str  # may name the row's {length}
    operator: str
    cases: tuple[str, ...]  # of several, the last that has a rival's time is shown
    steps: tuple[str, ...]


BOTH, STEP = ("forward", "backward"), ("training step",)
LINES = [
    Line("Attention with a sink (peers have none), 24 x 128, {length}", "attention", ("24x128-full",), BOTH),
    Line("The same with a softcap", "attention", ("24x128-softcap",), BOTH),
    Line("Exact top 2,048, causal, {length}", "select_topk", ("128K",), ("bf16", "fp8")),
    Line("Sparse MLA, 64 heads, {length}", "sparse_mla", ("16K",), BOTH),
    Line("The same at {length}", "sparse_mla", ("160K",), BOTH),
    Line("SwiGLU7, 32,768 x 12,288", "swiglu", ("32768x12288",), ("forward",)),
    Line("Reduced GLM-5.2, {length}", "models", ("glm-8K", "glm-10K", "glm-11K", "glm-12K"), STEP),
    Line("Reduced GLM-5.2, {length}", "models", ("glm-128K",), STEP),
    Line("Reduced GPT-OSS, {length}", "models", ("gpt-oss-8K",), STEP),
    Line("8-layer Llama, {length}", "models", ("llama-16K",), STEP),
]
STEPS = {(line.operator, case): line.steps for line in LINES for case in line.cases}


def _rows_of(line: Line, rows: list[Row]) -> list[Row]:
    own = [row for row in rows if row["operator"] == line.operator and row["step"] in line.steps]
    found = [each for case in line.cases if (each := [row for row in own if row["case"] == case])]
    return ([each for each in found if rivals(each[0]["results"])] or found or [[]])[-1]


def _stock_limit(row: Row, rows: list[Row]) -> str:
    """The shortest length at which no stock path fitted this row's model."""
    lengths = [
        each["tokens"]
        for each in rows
        if each.get("unfit") and not rivals(each["results"]) and vocabulary(each) == vocabulary(row)
    ]
    return f"Stock runs out of memory from {min(lengths) // 1024}K" if vocabulary(row) and lengths else ""


def _beside(own: list[Row]) -> str:
    """The rival that is fastest over the steps that have any."""
    contested = [row for row in own if rivals(row["results"])]
    names = [name for name in rivals(own[0]["results"]) if all(name in row["results"] for row in contested)]
    if not names:
        return ""
    name = min(names, key=lambda name: sum(row["results"][name]["ms"] for row in contested))
    times = [row["results"][name]["ms"] for row in contested]
    gains = " / ".join(f"{ms / row['results'][OURS]['ms']:.2f}x" for ms, row in zip(times, contested, strict=True))
    label = name + " (a plain-PyTorch baseline)" * (name in BASELINES)
    steps = "" if contested == own else ", " + " / ".join(row["step"] for row in contested)
    return f"{label}{steps}: {duration(*times)} ({gains})"


def _ours(own: list[Row]) -> str:
    text, first = duration(*(row["results"][OURS]["ms"] for row in own)), own[0]
    if "resident_mib" in first.get("facts", {}):
        text += f", in {(first['facts']['resident_mib'] + first['results'][OURS]['temporary_mib']) / 1024:.0f} GiB"
    return text


def table(rows: list[Row]) -> Table:
    lines = []
    for line in LINES:
        if own := _rows_of(line, rows):
            title = line.title.format(length=f"{own[0]['tokens'] // 1024}K tokens") + vocabulary(own[0])
            steps = " / ".join(row["step"] for row in own)
            lines.append([f"{title}: {steps}", _ours(own), _beside(own) or _stock_limit(own[0], rows)])
    return ["Work", "longspan", "Fastest other in the benchmark (our speed-up)"], lines


def versions_table(rows: list[Row], other_rows: list[Row]) -> Table:
    others = {(row["operator"], row["case"], row["step"]): row["results"][OURS]["ms"] for row in other_rows}
    lines = []
    for row in (row for line in LINES for row in _rows_of(line, rows)):
        ms, other = row["results"][OURS]["ms"], others.get((row["operator"], row["case"], row["step"]))
        compared = ["not measured", ""] if other is None else [duration(other), f"{other / ms:.3f}"]
        lines.append([f"{row['operator']} {row['case']}{vocabulary(row)}", row["step"], duration(ms), *compared])
    return ["Case", "Step", f"Triton {TABLES_TRITON}", f"Triton {OTHER_TRITON}", "Ratio of times"], lines
