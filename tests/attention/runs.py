"""Ids for `attention_on_runs`."""

import itertools

import torch

from longspan.ops.attention.api import attention_on_runs


def causal_runs(site, queries, keys, length, count):
    """Disjoint runs in no order, cut at each query's end. Some queries end early, and some have no key."""
    tokens, places, queries, keys = sum(queries), -(-max(keys) // length), torch.tensor(queries), torch.tensor(keys)
    origins = (keys.cumsum(0) - keys).repeat_interleave(queries)
    ends = (keys.cumsum(0) - queries.cumsum(0)).repeat_interleave(queries) + torch.arange(1, tokens + 1)
    ends = (ends - torch.randint(3, (tokens,))).maximum(origins)
    runs = origins[:, None] + length * torch.rand(tokens, places).argsort(1)[:, :count]
    padding = (runs >= ends[:, None]) | (torch.rand(tokens, 1) < 0.05)
    return site.ints(runs.masked_fill(padding, -1)), site.ints(ends)


def attend_on_runs(q, k, v, runs, ends, length, queries, keys, **options):
    """`attention_on_runs` on ids that count from the first of all keys. `queries` and `keys` are each sequence's."""
    offsets = [torch.tensor([0, *itertools.accumulate(sizes)], device=q.device).int() for sizes in (queries, keys)]
    origins = offsets[1][:-1].repeat_interleave(offsets[0].diff(), output_size=len(q))
    own = runs - origins[:, None], ends - origins
    return attention_on_runs(q, k, v, *own, length=length, offsets=offsets, longest=max(keys), **options)
