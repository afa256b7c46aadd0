"""The README's example runs, and the benchmark page says what the stored results say."""

import re
from pathlib import Path

import torch

from benchmarks import report

ROOT = Path(__file__).parents[1]


def test_the_readme_example_trains():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], names)
    assert names["ids"].shape == (1024, 1, 64)
    assert torch.isfinite(names["sink"].grad).all()


def test_the_benchmark_tables_are_current():
    assert report.page_text() == report.PAGE.read_text()
