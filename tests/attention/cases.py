"""Building attention calls and checking them against the oracle."""

from functools import partial

import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.support.compare import assert_matches_oracle, delta_terms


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
    return check_against(site, attend(site, **options), oracle, inputs, options.get("scale"))


def check_against(site, function, oracle, inputs, scale=None):
    upstream = upstream_for(site, inputs)
    sixteen_bit_kernel = site.backend != "reference" and inputs["q"].element_size() == 2
    terms = rounded_terms(oracle, inputs, upstream, scale) if sixteen_bit_kernel else {}
    return assert_matches_oracle(function, oracle, inputs, upstream, terms)


def rounded_terms(oracle, inputs, upstream, scale):
    """What a kernel's backward takes from its saved, rounded output."""
    wide = {name: x.double() for name, x in inputs.items()}
    out, mean_key = oracle(**wide)[0], oracle(**wide | {"v": wide["k"]})[0]
    scale = inputs["q"].shape[-1] ** -0.5 if scale is None else scale
    # The same term reaches each key through its probabilities, times the query. Roundings are
    # independent, so they add in squares; the gradient of v is the sum that probabilities weight.
    v = wide["v"].requires_grad_()
    squares = delta_terms(out, upstream[0], wide["q"], scale).square()[..., None].expand_as(out)
    return {
        "gradient of q": delta_terms(out, upstream[0], mean_key, scale),
        "gradient of k": torch.autograd.grad(oracle(**wide)[0], v, squares)[0][..., 0].sqrt(),
    }
