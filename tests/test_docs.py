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
from benchmarks import report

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
        for name, parameters in re.findall(r"^longspan\.(\w+)\((.*?)\)$", re.sub(r",\n +", ", ", text), re.M)
    }
    functions = {name: getattr(longspan, name) for name in longspan.__all__}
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
