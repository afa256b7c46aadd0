"""The recipe's query chunk, and that the operators do not read it."""

import re

import pytest
import torch

import longspan
from longspan.integrations import recipe

VARIABLE = "INDEXER_TOPK_QUERY_CHUNK_SIZE"


def test_the_default(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert recipe.query_chunk_size() == 8192


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, 2048) for text in ("2048", " 2048 ", "\t2048\n", "+2048", "2_048", "02048")]
    + [(text, None) for text in ("0", " 0 ", "00", "", "  ", "none", "None", " NONE ", "null", "Null")]
    + [("1", 1)],
)
def test_the_variable_sets_or_lifts_the_limit(text, expected, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    assert recipe.query_chunk_size() == expected


@pytest.mark.parametrize("text", ["-1", " -1 ", "1.5", "1e3", "8k", "20 48", "nil", "false", "²"])
def test_anything_else_is_an_error(text, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ValueError, match=f"{VARIABLE} must be a positive integer.*got {re.escape(repr(text))}"):
        recipe.query_chunk_size()


def test_the_selector_does_not_read_it(monkeypatch):
    monkeypatch.setenv(VARIABLE, "wrong")
    ranges = longspan.causal_ranges(torch.tensor([0, 2]), 2)
    ids = longspan.select_topk(torch.ones(2, 1, 4), torch.ones(2, 4), torch.ones(2, 1), *ranges, 2)
    assert ids[:, 0].tolist() == [[0, -1], [0, 1]]
