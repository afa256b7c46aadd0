"""Ids for `attention_on_runs`."""

import torch


def causal_runs(site, sequences, queries, keys, length, count):
    """Disjoint runs in no order, cut at each query's end. Some queries end early, and some have no key."""
    tokens, places = sequences * queries, -(-keys // length)
    origins = torch.arange(tokens) // queries * keys
    ends = origins + (torch.arange(tokens) % queries + keys - queries + 1 - torch.randint(3, (tokens,))).clamp(min=0)
    runs = origins[:, None] + length * torch.rand(tokens, places).argsort(1)[:, :count]
    padding = (runs >= ends[:, None]) | (torch.rand(tokens, 1) < 0.05)
    return site.ints(runs.masked_fill(padding, -1)), site.ints(ends)
