"""Checks of failures. Every rank of a world runs each."""

import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import longspan
from longspan import parallel
from longspan.parallel import Sharding
from tests.parallel.harness import recorded_collectives


def _wrong_calls(sharding):
    ranks, rows, tokens = len(sharding.sizes), sharding.sizes[sharding.rank], sharding.total_tokens
    x, key, ints = torch.zeros(rows, ranks, 8), torch.zeros(rows, 1, 8), torch.zeros(rows, dtype=torch.int32)
    offsets, pair, odd = torch.tensor([0, tokens]), torch.tensor([[0, 1]]), torch.zeros(rows, ranks + 1, 8)
    longer, ids = torch.zeros(rows + 1, 1, 8), ints[:, None, None]

    attention = partial(parallel.attention, q=x, k=key, v=key, sharding=sharding)
    yield partial(attention, q=odd), ValueError, f"multiple of the sharding's {ranks} ranks, got {ranks + 1}"
    yield partial(attention, k=odd, v=odd), ValueError, "multiple of k's"
    yield partial(attention, k=longer), ValueError, f"k must have a row for each of rank {sharding.rank}'s {rows}"
    yield partial(attention, v=None), TypeError, "v must be a tensor"
    yield partial(attention, v=key.half()), TypeError, "v must have dtype"
    yield partial(attention, sharding=dist.group.WORLD), TypeError, "sharding must be"
    yield partial(attention, k=key[None], v=key[None]), ValueError, "padded cache"
    yield partial(attention, key_spans=pair), ValueError, "key_spans"
    yield partial(attention, sink=torch.zeros(1)), ValueError, "sink must have shape"
    yield partial(attention, cu_seqlens_q=offsets + 1), ValueError, "past the end"
    yield partial(attention, cu_seqlens_q=offsets.float()), TypeError, "cu_seqlens_q must have dtype"
    yield partial(attention, cu_seqlens_k=offsets), ValueError, "needs cu_seqlens_q"
    yield partial(attention, cu_seqlens_q=offsets, cu_seqlens_k=offsets[:1]), ValueError, "cu_seqlens_k must have shape"
    yield partial(attention, cu_seqlens_q=offsets, cu_seqlens_k=offsets.flip(0)), ValueError, "decreasing"
    yield partial(attention, query_chunk_size=0), ValueError, "query_chunk_size"
    yield partial(attention, backend="hopper"), ValueError, "cannot run on"
    yield partial(attention, casual=True), TypeError, "casual"

    plan = longspan.plan_ranges(pair, pair, tokens, tokens)
    ranged = partial(parallel.range_attention, q=x, k=key, v=key, plan=plan, sharding=sharding)
    yield partial(ranged, q=odd), ValueError, f"{ranks} ranks"
    yield partial(ranged, plan=pair), TypeError, "plan must come from"
    yield partial(ranged, plan=longspan.plan_ranges(pair, pair, tokens, 9)), ValueError, f"sharding's {tokens} tokens"
    yield partial(ranged, plan=plan.to("meta")), ValueError, "plan must be on device"
    yield partial(ranged, causal=True), TypeError, "causal"

    select = partial(parallel.select_topk, x, key[:, 0], x[..., 0], ints, ints, topk=2, sharding=sharding)
    yield partial(select, topk=0), ValueError, "topk"
    yield partial(select, k_scale=longer[:, 0, 0]), ValueError, "k_scale must have a row"
    yield partial(select, k_scale=ints), TypeError, "k_scale must have dtype"
    yield partial(select, workspace_bytes=10), ValueError, "workspace_bytes must be at least"

    mla = partial(parallel.sparse_mla, x, key, indices=ids, sharding=sharding, value_dim=4)
    yield mla, TypeError, "scale"
    yield partial(mla, scale=1.0, value_dim=9), ValueError, "value_dim"
    yield partial(mla, scale=1.0, indices=longer.int()), ValueError, "indices must have a row"

    loss = partial(parallel.indexer_loss, x, key[:, 0], x[..., 0], x, key, sharding, scale=1.0)
    yield loss, ValueError, "got neither"
    yield partial(loss, indices=ids, lse=longer[..., 0]), ValueError, "lse must have a row"
    yield partial(loss, indices=ids, head_group=dist.group.WORLD), ValueError, "share only this rank"

    yield partial(sharding.gather, longer), ValueError, "x must have a row"
    yield partial(sharding.split, torch.zeros(tokens + 1)), ValueError, f"the sharding's {tokens} tokens"
    yield partial(Sharding.contiguous, -1), ValueError, "total_tokens"
    yield partial(Sharding.contiguous, 4, "world"), TypeError, "group must be"
    yield partial(Sharding.balanced, [0, 4]), TypeError, "cu_seqlens must be a tensor"
    yield partial(Sharding.balanced, torch.tensor([0, 4, 3])), ValueError, "decreasing"
    yield partial(Sharding.balanced, torch.tensor([0, 4]), None, 3), ValueError, "past the end"


def wrong_arguments(_):
    """They raise on every rank, one with no rows too, before any collective."""
    ranks = dist.get_world_size()
    for call, kind, words in _wrong_calls(Sharding.contiguous(ranks - 1)):
        with recorded_collectives() as calls, pytest.raises(kind, match=words):
            call()
        assert not calls, words


def wrong_groups(_):
    with pytest.raises(ValueError, match="one-dimensional"):
        Sharding.contiguous(4, DeviceMesh("cpu", [[0], [1]]))
    for group in (dist.new_group([1]), DeviceMesh("cpu", [1])):
        if dist.get_rank() == 1:
            assert Sharding.contiguous(4, group).sizes == (4,)
        else:
            with pytest.raises((TypeError, ValueError), match="this rank"):
                Sharding.contiguous(4, group)


def a_rank_dies(timeout):
    """Between the forward and the backward. It exits with 0, so that the launcher leaves the others running."""
    sharding = Sharding.contiguous(12)
    x = sharding.split(torch.randn(12, 3, 4)).requires_grad_()
    out = parallel.attention(x, x, x, sharding)
    dist.barrier()
    if sharding.rank == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward()
    assert time.monotonic() - start < timeout
