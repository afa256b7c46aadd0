"""One small call per operator, for the rules that every operator keeps."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import longspan
from longspan.ops.attention.plan import Schedule
from tests.support.compare import results_and_gradients


class Example(NamedTuple):
    name: str
    inputs: Callable  # (site, tokens, dtype) -> tensors by name
    run: Callable  # (backend, **inputs) -> a tuple of tensors
    differentiable: bool = True

    def everything(self, backend, inputs, run=None):
        """Results and gradients by name."""
        run = run or self.run
        if not self.differentiable:
            return dict(enumerate(run(backend, **inputs)))
        floats = {name: x for name, x in inputs.items() if x.is_floating_point()}
        return results_and_gradients(lambda **leaves: run(backend, **inputs | leaves), floats, None)


def _offsets(site, tokens):
    return site.ints([0, tokens // 3, tokens])


def _indexer_inputs(site, tokens, dtype):
    return {
        "index_q": site.randn(tokens, 2, 32, dtype=dtype),
        "index_k": site.randn(tokens, 32, dtype=dtype),
        "weights": site.randn(tokens, 2),
    }


def _indexer_loss(backend, index_q, index_k, weights, offsets=None, **keys):
    """Attention's operands get no gradient, so they are made from the inputs that do."""
    if offsets is not None:
        keys["starts"], keys["ends"] = longspan.causal_ranges(offsets, index_q.shape[0])
    operands = (index_q, index_k, weights, -index_q, index_k[:, None])
    return (longspan.indexer_loss(*operands, **keys, scale=0.2, deterministic=True, backend=backend),)


def _range_inputs(site, tokens, dtype):
    """The plan goes in as its tensors, which the rules copy and move like any other input."""
    third = tokens // 3
    q_ranges, k_ranges = site.ints([[0, tokens], [third, tokens]]), site.ints([[0, third], [2 * third, tokens]])
    by_query, by_key, _, _ = longspan.plan_ranges(q_ranges, k_ranges, tokens, tokens)
    inputs = {name: site.randn(tokens, 1, 32, dtype=dtype) for name in "qkv"}
    return inputs | dict(zip(("tasks", "entries", "key_tasks", "key_entries"), by_query + by_key, strict=True))


def _range_attention(backend, q, k, v, tasks, entries, key_tasks, key_entries):
    plan = longspan.RangePlan(Schedule(tasks, entries), Schedule(key_tasks, key_entries), q.shape[0], k.shape[0])
    return longspan.range_attention(q, k, v, plan, return_lse=True, deterministic=True, backend=backend)


EXAMPLES = [
    Example(
        "attention",
        lambda site, tokens, dtype: {
            "q": site.randn(tokens, 4, 32, dtype=dtype),
            "k": site.randn(tokens, 2, 32, dtype=dtype),
            "v": site.randn(tokens, 2, 32, dtype=dtype),
            "sink": site.randn(4),
            "cu_seqlens_q": _offsets(site, tokens),
        },
        lambda backend, **inputs: longspan.attention(
            **inputs, window=(30, -1), causal=True, softcap=9.0, return_lse=True, deterministic=True, backend=backend
        ),
    ),
    Example("range_attention", _range_inputs, _range_attention),
    Example(
        "select_topk",
        lambda site, tokens, dtype: {
            "q": site.randn(tokens, 2, 32, dtype=dtype),
            "k": site.randn(tokens, 32, dtype=dtype),
            "weights": site.randn(tokens, 2),
            "offsets": _offsets(site, tokens),
        },
        lambda backend, q, k, weights, offsets: longspan.select_topk(
            q, k, weights, *longspan.causal_ranges(offsets, q.shape[0]), 8, return_scores=True, backend=backend
        ),
        differentiable=False,
    ),
    Example(
        "sparse_mla",
        lambda site, tokens, dtype: {
            "q": site.randn(tokens // 5 + 1, 2, 32, dtype=dtype),  # the interpreter's time goes by queries
            "kv": site.randn(tokens, 1, 32, dtype=dtype),
            "sink": site.randn(2),
            "indices": site.ints(torch.randint(-1, tokens, (tokens // 5 + 1, 1, 8))),
        },
        lambda backend, **inputs: longspan.sparse_mla(
            **inputs, scale=0.2, value_dim=16, return_lse=True, deterministic=True, backend=backend
        ),
    ),
    Example(
        "quantize_fp8",
        lambda site, tokens, dtype: {"x": site.randn(tokens, 2, 32, dtype=dtype)},
        lambda backend, x: tuple(part.float() for part in longspan.quantize_fp8(x, backend=backend)),
        differentiable=False,
    ),
    Example(
        "swiglu",
        lambda site, tokens, dtype: {"x": 5 * site.randn(tokens, 96, dtype=dtype)},
        lambda backend, x: (longspan.swiglu7(x, backend=backend),),
    ),
    Example(
        "sparse_indexer_loss",
        lambda site, tokens, dtype: (
            _indexer_inputs(site, tokens, dtype) | {"indices": site.ints(torch.randint(-1, tokens, (tokens, 1, 16)))}
        ),
        _indexer_loss,
    ),
    Example(
        "dense_indexer_loss",
        lambda site, tokens, dtype: _indexer_inputs(site, tokens, dtype) | {"offsets": _offsets(site, tokens)},
        _indexer_loss,
    ),
]
every_operator = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
