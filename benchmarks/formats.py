"""A result row in words."""

from benchmarks.peers import library_of
from benchmarks.store import Row, Run, release
from benchmarks.trial import BASELINES, OURS, rivals

Table = tuple[list[str], list[list[str]]]  # the header and the lines
HEADER = ["Case", "Step", "longspan", "Rate (of ceiling)", "Temporary MiB", "Others: time (our speed-up), MiB"]


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def _digits(value: float) -> int:
    return 2 if value < 10 else 1 if value < 100 else 0


def duration(*times_ms: float) -> str:
    """Times in one unit, with slashes between."""
    scale, unit = (1e3, "us") if max(times_ms) < 1 else (1e-3, "s") if min(times_ms) >= 1e3 else (1, "ms")
    return " / ".join(f"{ms * scale:,.{_digits(ms * scale)}f}" for ms in times_ms) + f" {unit}"


def _time(result: dict[str, float]) -> str:
    scale, unit = (1e3, "us") if result["ms"] < 1 else (1, "ms")
    value = result["ms"] * scale
    spread = f" ± {result['spread_ms'] * scale / 2:.{_digits(value)}f}" if result["repeats"] > 1 else ""
    return f"{value:,.{_digits(value)}f}{spread} {unit}"


def rate(per_second: float, ceiling: str) -> str:
    return f"{per_second / 1e9:,.0f} GB/s" if ceiling == "copy" else f"{per_second / 1e12:,.0f} TFLOP/s"


def vocabulary(row: Row) -> str:
    """A clause to follow the name of a model's row. Other rows have none."""
    return f", vocabulary {row['facts']['vocabulary']:,}" if "vocabulary" in row.get("facts", {}) else ""


def fastest_rival(row: Row) -> str | None:
    return min(rivals(row["results"]), key=lambda name: row["results"][name]["ms"], default=None)


def gain(row: Row, rival: str) -> float:
    return row["results"][rival]["ms"] / row["results"][OURS]["ms"]


def versioned(rival: str, run: Run) -> str:
    """A rival's name with the version that this run had."""
    library = library_of(rival)
    if library in run.get("peers", {}):
        return rival.replace(library, f"{library} {run['peers'][library]}")
    if rival in BASELINES:
        return f"{rival} (a plain-PyTorch baseline)"
    if rival == "cuDNN":
        return f"cuDNN {run['cudnn'] // 10_000}.{run['cudnn'] // 100 % 100} SDPA"
    return rival if rival.startswith("stock") else f"{rival} (torch {release(run['torch'])})"


def cells(row: Row, run: Run) -> list[str]:
    ours = row["results"][OURS]
    per_second = row["work"] / ours["ms"] * 1e3
    others = [
        f"{name}: {_time(result)} ({result['ms'] / ours['ms']:.2f}x), {result['temporary_mib']:,.0f}"
        for name, result in row["results"].items()
        if name != OURS
    ]
    others += [f"{name} runs out of memory" for name in row.get("unfit", ())]
    others += [f"{name} failed" for name in row.get("failed", ())]
    others += [row["note"]] if row["note"] else []
    share = f"{rate(per_second, row['ceiling'])} ({per_second / run['ceilings'][row['ceiling']]:.0%})"
    memory = f"{ours['temporary_mib']:,.0f}"
    return [row["case"] + vocabulary(row), row["step"], _time(ours), share, memory, "<br>".join(others)]
