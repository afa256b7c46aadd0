"""The docs tell the truth: samples run, signatures and links are real, and tables say what the stored results say.

A block fenced as `python` runs here. One fenced as `py` is a signature, or needs a host or `torchrun`
and runs in the tests of those.
"""

import inspect
import re
from pathlib import Path

import pytest
import torch

import longspan
from benchmarks import compiling, headline, report, store
from benchmarks.cases import EXPENSIVE, OPERATORS
from benchmarks.sweep import shapes, steps, tables, worker

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, fence):
    return re.findall(rf"```{fence}\n(.*?)```", page.read_text(), re.S)


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@named([page for page in PAGES if blocks(page, "python")])
def test_samples_run_and_give_finite_results(page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    tensors = {name: x for name, x in names.items() if torch.is_tensor(x)}
    tensors |= {f"{name}.grad": x.grad for name, x in tensors.items() if x.is_leaf and x.grad is not None}
    assert [name for name, x in tensors.items() if not x.float().isfinite().all()] == []


def test_every_function_is_documented_with_its_signature():
    def outline(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    text = "".join(block for page in PAGES for block in blocks(page, "py"))
    documented = {
        name: outline(eval(f"lambda {parameters}: None"))
        for name, parameters in re.findall(
            r"^longspan\.((?:paged\.)?\w+)\((.*?)\)$", re.sub(r",\n +", ", ", text), re.M
        )
    }
    functions = {name: getattr(longspan, name) for name in longspan.__all__}
    functions |= {f"paged.{name}": getattr(longspan.paged, name) for name in longspan.paged.__all__}
    assert documented == {name: outline(each) for name, each in functions.items() if inspect.isfunction(each)}


@named(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@named(report.PAGES)
def test_generated_tables_are_current(page):
    assert report.page_text(page) == page.read_text()


def test_the_readme_has_every_headline_row():
    header, lines = headline.table(report.published()[1])
    assert len(lines) == len(headline.LINES) and "not measured" not in str(lines)
    assert all(" | ".join(line) in (ROOT / "README.md").read_text() for line in [header, *lines])


def test_the_benchmark_names_only_its_own_cases():
    named_cases = [*headline.STEPS, *compiling.REHEARSED, *EXPENSIVE, *report.TENTHS]
    assert [(operator, case) for operator, case in named_cases if case not in OPERATORS[operator]] == []


def test_a_result_replaces_only_that_of_its_own_series(tmp_path):
    row = {"operator": "swiglu", "case": "256x1280", "tokens": 256, "step": "forward"}
    for name, triton in [("first", "3.6.0"), ("second", "3.9.0"), ("third", "3.6.1"), ("alone", "3.6.0")]:
        store.record(tmp_path / "results.json", {"triton": triton, "alone": name == "alone"}, row | {"run": name})
    runs, rows = store.read(tmp_path / "results.json")
    assert sorted(runs) == sorted(each["run"] for each in rows) == ["alone", "second", "third"]


def test_a_later_lone_timing_replaces_only_a_row_without_other_contenders():
    def row(case, run, *others, **rest):
        results = dict.fromkeys(["longspan", *others])
        return {"operator": "models", "case": case, "tokens": 1, "step": "step", "run": run, "results": results, **rest}

    rows = [row("a", "1"), row("b", "3"), row("c", "1", "stock"), row("d", "1", unfit=["stock"]), row("e", "1")]
    shown = report.with_lone_reruns(rows, [row(case, "2") for case in "abcd"])
    assert [each["run"] for each in shown] == ["2", "3", "1", "1", "1"]


def test_the_sweep_has_steps_for_every_operator_and_reaches_every_listed_dim():
    assert set(worker.STEPS) == set(shapes.DRAWS)
    drawn = [shapes.draw("attention", number) for number in range(shapes.COUNT)]
    assert {shape.options["dims"] for shape in drawn} == set(shapes.HEAD_DIMS)
    assert drawn[7] == shapes.draw("attention", 7)


def test_the_sweep_counts_pairs_and_bounds_as_the_docs_say():
    batch = shapes.Batch("chunk", (3, 2), (5, 2))
    assert [shapes.attention_pairs(batch, mask) for mask in ("full", "causal", 4)] == [19, 15, 14]
    assert steps.bound_ms(3e9) == steps.bound_ms(1, 7e11) == pytest.approx(1.025)
    assert steps.bound_ms(3e9, 7e11, 7.6e9, 6.4e9) == pytest.approx(2.025)


def test_a_swept_shape_counts_as_its_worst_step_against_its_fastest_peer():
    def row(number, step, **ms):
        return {"case": f"attention {number}", "shape": "", "step": step, "bound_ms": 1.0, "ms": ms}

    rows = [row(0, "forward", longspan=4, a=8, b=2), row(0, "backward", longspan=9, a=9), row(1, "forward", longspan=1)]
    assert tables.summary(rows)[1] == [["attention", "2 of 200", "1.50", "2.00", "1"]]
    assert [(line[2], line[4]) for line in tables.worst(rows)[1]] == [
        ("forward", "b: 2.00 ms"),
        ("forward", "bound: 1.00 ms"),
    ]
