"""Building sparse MLA calls and checking them against the oracle."""

from functools import partial

import torch

import longspan
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import assert_matches_oracle, delta_terms
from tests.support.sites import on

everywhere = on("reference", "triton", "hopper")

SCALE = 256**-0.5


def operands(site, queries, keys, heads=16, groups=1, dim=576, sinks=1, dtype=None):
    """Most tests share these defaults, and so one compiled variant. The interpreter cannot round to bfloat16."""
    dtype = dtype or (torch.bfloat16 if site.device == "cuda" else torch.float16)
    inputs = {"q": site.randn(queries, heads, dim, dtype=dtype), "kv": site.randn(keys, groups, dim, dtype=dtype)}
    return inputs if sinks is None else inputs | {"sink": site.randn(sinks, heads)}


def random_ids(site, inputs, count, padding=0.2):
    """In no order, with repeats, and with -1 scattered among them."""
    shape = (len(inputs["q"]), inputs["kv"].shape[1], count)
    ids = torch.randint(max(len(inputs["kv"]), 1), shape, dtype=torch.int32, device=site.device)
    return ids.masked_fill_(torch.rand(shape, device=site.device) < padding, -1)


def upstream_for(site, inputs, value_dim=512):
    rows = inputs["q"].shape[:2]
    return site.randn(*rows, value_dim, dtype=inputs["q"].dtype), site.randn(*rows)


def attend(site, indices, scale=SCALE, value_dim=512, **options):
    options |= {"return_lse": True, "backend": site.backend}
    return partial(longspan.sparse_mla, indices=indices, scale=scale, value_dim=value_dim, **options)


def check(site, inputs, indices, scale=SCALE, value_dim=512, upstream=None, **options):
    oracle = partial(dense_sparse_mla, indices=indices, scale=scale, value_dim=value_dim)
    upstream = upstream or upstream_for(site, inputs, value_dim)
    sixteen_bit_kernel = site.backend != "reference" and inputs["q"].element_size() == 2
    terms = rounded_terms(oracle, inputs, upstream, scale) if sixteen_bit_kernel else {}
    return assert_matches_oracle(attend(site, indices, scale, value_dim, **options), oracle, inputs, upstream, terms)


def rounded_terms(oracle, inputs, upstream, scale):
    """What a kernel's backward takes from its saved, rounded output."""
    mean_key = oracle(**{name: x.double() for name, x in inputs.items()}, value_dim=inputs["q"].shape[2])[0]
    return {"gradient of q": delta_terms(mean_key[..., : upstream[0].shape[2]], upstream[0], mean_key, scale)}
