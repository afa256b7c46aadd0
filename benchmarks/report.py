"""The docs' tables and plots, made from the stored results."""

import re
from pathlib import Path

from benchmarks import headline, projection, store
from benchmarks.cases import OPERATORS
from benchmarks.formats import HEADER, Table, cells, markdown, rate
from benchmarks.store import Row, Run
from benchmarks.sweep import tables as sweep
from benchmarks.trial import OURS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/parallel.md"]
# For some cases, the one that has a tenth of their tokens.
TENTHS = {
    ("select_topk", "160K"): "16K",
    ("sparse_mla", "160K"): "16K",
    ("sparse_mla", "160K-local"): "16K-local",
    ("indexer_loss", "sparse-160K"): "sparse-16K",
    ("indexer_loss", "sparse-160K-local"): "sparse-16K-local",
    ("indexer_loss", "dense-160K"): "dense-16K",
    ("attention", "3x128-160K"): "3x128-16K",
    ("attention", "4over1x128-refiner"): "4over1x128-refiner-tenth",
    ("swiglu", "40960x12288"): "4096x12288",
}


def _series(triton: str, alone: bool) -> tuple[dict[str, Run], list[Row]]:
    """Each row has its run's description as its `setting`."""
    runs, rows = store.read(store.PUBLISHED)
    rows = [row | {"setting": runs[row["run"]]} for row in rows]
    return runs, [row for row in rows if store.series(row["setting"]) == (triton, alone)]


def with_lone_reruns(rows: list[Row], alone: list[Row]) -> list[Row]:
    """A row with no other contender was timed alone too, so a later such timing replaces it."""
    reruns = {store.identity(row): row for row in alone}

    def newest(row: Row) -> Row:
        lone = [*row["results"], *row.get("unfit", ()), *row.get("failed", ())] == [OURS]
        return max(row, reruns.get(store.identity(row), row), key=lambda each: each["run"]) if lone else row

    return [newest(row) for row in rows]


def published(triton: str = store.TABLES_TRITON, alone: bool = False) -> tuple[dict[str, Run], list[Row]]:
    """The runs, and one series' rows for today's cases at their own token counts."""
    runs, rows = _series(triton, alone)
    order = [(operator, case, tokens) for operator, cases in OPERATORS.items() for case, (tokens, _) in cases.items()]
    rows = [row for key in order for row in rows if store.identity(row)[:3] == key]
    return runs, with_lone_reruns(rows, _series(triton, alone=True)[1])


def _covered(run: str, rows: list[Row]) -> str:
    """The run's operators, each with its cases if it has fewer than half of the operator's rows."""
    own, names = [row for row in rows if row["run"] == run], []
    for operator in dict.fromkeys(row["operator"] for row in own):
        cases = [row["case"].split()[0] for row in own if row["operator"] == operator]  # without a shape's number
        few = 2 * len(cases) < sum(row["operator"] == operator for row in rows)
        names.append(f"{operator} ({', '.join(dict.fromkeys(cases))})" if few else operator)
    return ", ".join(names)


def _machines(runs: dict[str, Run], rows: list[Row]) -> Table:
    return ["Cases", "GPU", "Versions", "Ceilings in that run"], [
        [
            "Headline rows, alone" if run.get("alone") else _covered(name, rows),
            run["gpu"],
            f"torch {run['torch']}, Triton {run['triton']}, cuDNN {run['cudnn']}"
            + "".join(f", {peer} {version}" for peer, version in run.get("peers", {}).items()),
            ", ".join(f"{ceiling} {rate(value, ceiling)}" for ceiling, value in run["ceilings"].items()),
        ]
        for name, run in runs.items()
        if any(row["run"] == name for row in rows)
    ]


def _growth(rows: list[Row]) -> Table:
    stored, lines = {(row["operator"], row["case"], row["step"]): row for row in rows}, []
    for (operator, case, step), long in stored.items():
        if short := stored.get((operator, TENTHS.get((operator, case)), step)):
            before, after = short["results"][OURS], long["results"][OURS]
            ratios = [f"{long['work'] / short['work']:.1f}x", f"{after['ms'] / before['ms']:.1f}x"]
            memory = f"{before['temporary_mib']:,.0f} to {after['temporary_mib']:,.0f}"
            lines.append([f"{operator} {short['case']} to {case}", step, *ratios, memory])
    return ["Cases", "Step", "Work", "Time", "Temporary MiB"], lines


def page_text(page: Path) -> str:
    """The page with the text between each `<!-- name -->` and `<!-- end -->` regenerated."""
    runs, rows = published()
    tables = {
        operator: (HEADER, [cells(row, row["setting"]) for row in rows if row["operator"] == operator])
        for operator in OPERATORS
    }
    older, newer = (published(triton, alone=True)[1] for triton in (store.TABLES_TRITON, store.OTHER_TRITON))
    tables |= {"headline": headline.table(rows), "growth": _growth(rows), "projection": projection.table(rows)}
    swept = sweep.current(_series(store.TABLES_TRITON, alone=False)[1])
    tables |= {"sweep": sweep.summary(swept), "worst": sweep.worst(swept)}
    tables["machine"] = _machines(runs, rows + older + newer + swept)
    tables["triton"] = headline.versions_table(older, newer)
    pattern = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda m: f"<!-- {m[1]} -->\n{markdown(*tables[m[1]])}\n<!-- end -->", page.read_text(), flags=re.S
    )


def write_docs() -> None:
    from benchmarks import plots

    for page in PAGES:
        page.write_text(page_text(page))
    rows = published()[1]
    plots.speed_ups(rows).savefig(ROOT / "docs/benchmarks.png", dpi=110)
    plots.beside_peers(rows).savefig(ROOT / "docs/peers.png", dpi=110)
    plots.training(rows).savefig(ROOT / "docs/training.png", dpi=110)
