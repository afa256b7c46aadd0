"""Building attention calls and checking them against the oracle."""

from functools import partial

import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.support.compare import assert_matches_oracle


def operands(site, queries, keys, heads=4, key_heads=2, dim=32, value_dim=None, sinks=1, dtype=torch.float32):
    """`keys` is a count, or (batch, slots) for padded caches."""
    keys = keys if isinstance(keys, tuple) else (keys,)
    inputs = {
        "q": site.randn(queries, heads, dim, dtype=dtype),
        "k": site.randn(*keys, key_heads, dim, dtype=dtype),
        "v": site.randn(*keys, key_heads, value_dim or dim, dtype=dtype),
    }
    return inputs if sinks is None else inputs | {"sink": site.randn(sinks, heads)}


def upstream_for(site, inputs):
    rows = inputs["q"].shape[:2]
    return site.randn(*rows, inputs["v"].shape[-1], dtype=inputs["q"].dtype), site.randn(*rows)


def attend(site, **options):
    return partial(longspan.attention, return_lse=True, backend=site.backend, **options)


def check(site, inputs, **options):
    oracle = partial(dense_attention, **options)
    return assert_matches_oracle(attend(site, **options), oracle, inputs, upstream_for(site, inputs))
