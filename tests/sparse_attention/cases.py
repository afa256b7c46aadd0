"""Building sparse attention calls and checking them against the oracle."""

from functools import partial

import torch

import longspan
from tests.sparse_attention.oracle import dense_sparse_attention, run_probabilities
from tests.support.compare import assert_matches_oracle
from tests.support.roundings import attention_terms


def operands(site, queries, keys, heads=8, groups=1, dims=(32, 32), sinks=1, dtype=None):
    """Most tests share these defaults, and so their compiled variants. The interpreter cannot round to bfloat16."""
    randn = partial(site.randn, dtype=dtype or (torch.bfloat16 if site.device == "cuda" else torch.float16))
    inputs = {"q": randn(queries, heads, dims[0]), "k": randn(keys, groups, dims[0]), "v": randn(keys, groups, dims[1])}
    return inputs if sinks is None else inputs | {"sink": site.randn(sinks, heads)}


def random_ids(site, inputs, count, lists=None, padding=0.2):
    """At any alignment, in no order, with repeats, and with -1 scattered among them."""
    shape = (len(inputs["q"]), lists or inputs["k"].shape[1], count)
    ids = torch.randint(max(len(inputs["k"]), 1), shape, dtype=torch.int32, device=site.device)
    return ids.masked_fill_(torch.rand(shape, device=site.device) < padding, -1)


def upstream_for(site, inputs):
    rows = inputs["q"].shape[:2]
    return site.randn(*rows, inputs["v"].shape[2], dtype=inputs["q"].dtype), site.randn(*rows)


def attend(site, indices, **options):
    return partial(longspan.sparse_attention, indices=indices, return_lse=True, backend=site.backend, **options)


def judged_terms(inputs, upstream, **options):
    """The sizes of what a kernel rounds, for the comparator."""
    q, k, v = (inputs[name] for name in "qkv")
    probabilities, _ = run_probabilities(q.double(), k.double(), **options, sink=inputs.get("sink"))
    return attention_terms(probabilities, q, k, v, upstream, options.get("scale", q.shape[2] ** -0.5))


def check(site, inputs, indices, upstream=None, deterministic=False, gain=None, **options):
    upstream = [(gain or 1) * x for x in upstream or upstream_for(site, inputs)]
    terms = None if site.backend == "reference" else judged_terms(inputs, upstream, indices=indices, **options)
    function = attend(site, indices, deterministic=deterministic, **options)
    oracle = partial(dense_sparse_attention, indices=indices, **options)
    return assert_matches_oracle(function, oracle, inputs, upstream, terms, gain=gain)
