"""The results file: runs, each with its versions and ceilings, and the rows that they measured."""

import json
import re
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results"
PUBLISHED = RESULTS / "nvidia-h100-80gb-hbm3.json"
TABLES_TRITON, OTHER_TRITON = "3.6", "3.9"

Row = dict[str, Any]
Run = dict[str, Any]


def identity(row: Row) -> tuple[str, str, int, str]:
    return row["operator"], row["case"], row["tokens"], row["step"]


def release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def series(run: Run) -> tuple[str, bool]:
    """Triton's release, and whether longspan was timed without peers. Rows of different series are all kept."""
    return release(run["triton"]), run.get("alone", False)


def read(path: Path) -> tuple[dict[str, Run], list[Row]]:
    stored = json.loads(path.read_text())
    return stored["runs"], stored["rows"]


def path_for(run: Run) -> Path:
    return RESULTS / (re.sub(r"\W+", "-", run["gpu"]).lower() + ".json")


def record(path: Path, run: Run, *new: Row) -> None:
    """Replace the same measurements of the same series, if they are stored, and keep all others. A row is a line."""
    runs, rows = read(path) if path.exists() else ({}, [])
    runs |= {row["run"]: run for row in new}
    rows = [*{(identity(each), series(runs[each["run"]])): each for each in [*rows, *new]}.values()]
    runs, lines = {each["run"]: runs[each["run"]] for each in rows}, ",\n".join(map(json.dumps, rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{"runs": {json.dumps(runs, indent=1)},\n"rows": [\n{lines}\n]}}\n')
    partial.replace(path)
