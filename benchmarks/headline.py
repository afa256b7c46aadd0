"""The headline rows: the README's table, and the same figures under another release of Triton."""

import itertools
from typing import NamedTuple

from benchmarks.cases import OPERATORS
from benchmarks.formats import Table, duration, fastest_rival, gain, versioned, vocabulary
from benchmarks.store import OTHER_TRITON, TABLES_TRITON, Row
from benchmarks.trial import OURS, rivals


class Line(NamedTuple):
    title: str  # may name the row's {length}
    operator: str
    cases: tuple[str, ...]  # of several, the last that has a rival's time is shown
    steps: tuple[str, ...]


BOTH, STEP = ("forward", "backward"), ("training step",)
LINES = [
    Line("Attention with a sink, 24 x 128, {length}", "attention", ("24x128-full",), BOTH),
    Line("The same with a softcap", "attention", ("24x128-softcap",), BOTH),
    Line("Causal attention with a sink, 64/8 x 64, {length}", "attention", ("64over8x64-causal",), BOTH),
    Line("Exact top 2,048, causal, {length}", "select_topk", ("128K",), ("bf16", "fp8")),
    Line("Sparse MLA, 64 heads, {length}", "sparse_mla", ("16K",), BOTH),
    Line("The same at {length}", "sparse_mla", ("160K",), BOTH),
    Line("Sparse indexer loss, {length}", "indexer_loss", ("sparse-16K",), ("forward + backward",)),
    Line("SwiGLU7, 32,768 x 12,288", "swiglu", ("32768x12288",), ("forward",)),
    Line("Reduced GLM-5.2, {length}", "models", ("glm-8K", "glm-10K", "glm-11K", "glm-12K"), STEP),
    Line("Reduced GLM-5.2, {length}", "models", ("glm-128K",), STEP),
    Line("Reduced DeepSeek-V4, {length}", "models", tuple(f"deepseek-v4-{n}K" for n in (4, 6, 8, 10)), STEP),
    Line("Reduced DeepSeek-V4, {length}", "models", ("deepseek-v4-128K",), STEP),
    Line("Reduced Qwen4, {length}", "models", tuple(f"qwen4-{n}K" for n in (8, 16, 20, 22, 24)), STEP),
    Line("Reduced Qwen4, {length}", "models", ("qwen4-128K",), STEP),
    Line("Reduced GPT-OSS, {length}", "models", ("gpt-oss-8K",), STEP),
    Line("8-layer Llama, {length}", "models", ("llama-16K",), STEP),
]
STEPS = {(line.operator, case): line.steps for line in LINES for case in line.cases}


def rows_of(line: Line, rows: list[Row]) -> list[Row]:
    own = [row for row in rows if row["operator"] == line.operator and row["step"] in line.steps]
    found = [each for case in line.cases if (each := [row for row in own if row["case"] == case])]
    return ([each for each in found if rivals(each[0]["results"])] or found or [[]])[-1]


def _stock_limit(row: Row, rows: list[Row]) -> str:
    """The shortest length at which no stock path fitted this row's model."""
    lengths = [
        each["tokens"]
        for each in rows
        if (each["step"], vocabulary(each)) == (row["step"], vocabulary(row))
        and each.get("unfit")
        and not rivals(each["results"])
    ]
    return f"Stock runs out of memory from {min(lengths) // 1024}K" if vocabulary(row) and lengths else ""


def _beside(own: list[Row]) -> str:
    """Each step's fastest rival, whether it wins or loses. Steps that have the same one share a line."""
    contests = [(versioned(name, row["setting"]), name, row) for row in own if (name := fastest_rival(row))]
    lines = []
    for label, group in itertools.groupby(contests, key=lambda contest: contest[0]):
        _, names, shared = zip(*group, strict=True)
        times = duration(*(row["results"][names[0]]["ms"] for row in shared))
        gains = " / ".join(f"{gain(row, names[0]):.2f}x" for row in shared)
        steps = "" if len(shared) == len(own) else ", " + " / ".join(row["step"] for row in shared)
        lines.append(f"{label}{steps}: {times} ({gains})")
    return "<br>".join(lines)


def _ours(own: list[Row]) -> str:
    text, first = duration(*(row["results"][OURS]["ms"] for row in own)), own[0]
    if "resident_mib" in first.get("facts", {}):
        text += f", in {(first['facts']['resident_mib'] + first['results'][OURS]['temporary_mib']) / 1024:.0f} GiB"
    return text


def table(rows: list[Row]) -> Table:
    lines = []
    for line in LINES:
        if own := rows_of(line, rows):
            title = line.title.format(length=f"{own[0]['tokens'] // 1024}K tokens") + vocabulary(own[0])
            steps = " / ".join(row["step"] for row in own)
            lines.append([f"{title}: {steps}", _ours(own), _beside(own) or _stock_limit(own[0], rows)])
        else:
            length = f"{OPERATORS[line.operator][line.cases[0]][0] // 1024}K tokens"
            lines.append([f"{line.title.format(length=length)}: {' / '.join(line.steps)}", "not measured", ""])
    return ["Work", "longspan", "Fastest peer (our speed-up; under 1 is a loss)"], lines


def versions_table(rows: list[Row], other_rows: list[Row]) -> Table:
    others = {(row["operator"], row["case"], row["step"]): row["results"][OURS]["ms"] for row in other_rows}
    lines = []
    for row in (row for line in LINES for row in rows_of(line, rows)):
        ms, other = row["results"][OURS]["ms"], others.get((row["operator"], row["case"], row["step"]))
        compared = ["not measured", ""] if other is None else [duration(other), f"{other / ms:.3f}"]
        lines.append([f"{row['operator']} {row['case']}{vocabulary(row)}", row["step"], duration(ms), *compared])
    return ["Case", "Step", f"Triton {TABLES_TRITON}", f"Triton {OTHER_TRITON}", "Ratio of times"], lines
