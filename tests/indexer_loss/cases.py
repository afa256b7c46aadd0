"""Inputs for the indexer loss, and the comparison with its oracle."""

from functools import partial

import pytest
import torch

from longspan import indexer_loss
from tests.indexer_loss.oracle import attention_probabilities, dense_loss
from tests.support.compare import assert_matches_oracle, results_and_gradients

TRAINED = ("index_q", "index_k", "weights")
both_stages = pytest.mark.parametrize("stage", ["sparse", "dense"])


def arguments(site, stage, tokens=6, keys=48, topk=16, index=(2, 32), attention=(2, 32), dtype=torch.float16):
    """Rows have scattered padding, or ranges in no order."""
    call = {
        "index_q": site.randn(tokens, *index, dtype=dtype),
        "index_k": site.randn(keys, index[1], dtype=dtype),
        "weights": site.randn(tokens, index[0]) * index[0] ** -0.5,
        "q": site.randn(tokens, *attention, dtype=dtype),
        "kv": site.randn(keys, 1, attention[1], dtype=dtype),
        "sink": site.randn(attention[0]),
        "scale": 2 * attention[1] ** -0.5,
    }
    if stage == "sparse":
        return call | {"indices": site.ints(torch.randint(-3, keys + 3, (tokens, 1, topk)))}
    starts, ends = torch.randint(-3, keys // 2 + 1, (tokens,)), torch.randint(keys // 2, keys + 3, (tokens,))
    return call | {"starts": site.ints(starts), "ends": site.ints(ends)}


def pooled_arguments(site, stage, pool_size, groups, tokens=6, pools=48, *args, **sizes):
    """Pools lie anywhere. They overlap, and two hang over the ends of the keys."""
    call, keys = arguments(site, stage, tokens, pools, *args, **sizes), pools * pool_size + 7
    first = torch.randint(keys - pool_size, (pools,))
    first[pools // 2 - 1], first[pools // 2] = -1, keys - 1
    kv = site.randn(keys, groups, call["q"].shape[2], dtype=call["q"].dtype)
    return call | {"kv": kv, "pool_size": pool_size, "pool_starts": site.ints(first)}


def exact_lse(call):
    options = {name: x for name, x in call.items() if name not in (*TRAINED, "q", "kv", "index_scale")}
    return attention_probabilities(call["q"].double(), call["kv"].double(), **options)[1].float()


def _split(call):
    return {name: call[name] for name in TRAINED}, {name: x for name, x in call.items() if name not in TRAINED}


def everything(site, call, upstream=None, **options):
    """The loss and its gradients by name."""
    trained, fixed = _split(call)
    function = partial(indexer_loss, **fixed, **options, backend=site.backend)
    return results_and_gradients(function, trained, None if upstream is None else [upstream])


def check(site, call, upstream=None, gain=None, **options):
    """`options` go to longspan alone."""
    trained, fixed = _split(call)
    upstream = site.randn(len(call["q"])) if upstream is None else upstream
    function = partial(indexer_loss, **fixed | options, backend=site.backend)
    # As a column, so that each row's loss is judged on its own.
    return assert_matches_oracle(
        lambda **leaves: function(**leaves)[:, None],
        lambda **leaves: dense_loss(**leaves, **fixed)[:, None],
        trained,
        [upstream[:, None]],
        gain=gain,
    )
