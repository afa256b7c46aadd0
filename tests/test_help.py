"""`help()` shows every argument and the result of each public function."""

import inspect
import re
from typing import Any

import pytest

import longspan

FUNCTIONS = {
    f"{module.__name__}.{name}": function
    for module in (longspan, longspan.paged, longspan.parallel)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments_and_result_are_typed_and_described(name):
    signature, text = inspect.signature(FUNCTIONS[name]), inspect.getdoc(FUNCTIONS[name])
    assert signature.return_annotation not in (Any, signature.empty)
    assert signature.return_annotation is None or "Returns:" in text
    assert re.findall(r"^    (\w+): ", text, re.M) == [*signature.parameters]


@pytest.mark.parametrize("name", [name for name in longspan.parallel.__all__ if name != "Sharding"])
def test_a_parallel_function_has_the_arguments_of_its_operator(name):
    def outline(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters if each.name != "sharding"]

    assert outline(longspan.parallel) == outline(longspan)


@pytest.mark.parametrize("name", ["attention", "select_topk", "sparse_mla"])
def test_a_paged_function_has_the_keywords_of_its_operator(name):
    def keywords(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        placing = ("cu_seqlens_q", "cu_seqlens_k", "key_spans")
        return [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name not in placing]

    assert keywords(longspan.paged) == keywords(longspan)
