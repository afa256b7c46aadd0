"""On a CPU, ten times the job costs the references and the planner about ten times the work and memory."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import longspan
from longspan.ops.indexer_loss import reference
from tests.support.memory import temporary_bytes

KEYS, DIM = 3000, 8  # of a sequence, and of a head


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def select(starts, ends, keys):
    q, k, weights = torch.randn(len(starts), 1, DIM), torch.randn(keys, DIM), torch.randn(len(starts), 1)
    longspan.select_topk(q, k, weights, starts, ends, 16)


def dense_loss(starts, ends, keys):
    q, k, weights = torch.randn(len(starts), 1, DIM), torch.randn(keys, DIM), torch.randn(len(starts), 1)
    longspan.indexer_loss(q, k, weights, q, k[:, None], scale=1.0, starts=starts, ends=ends)


@pytest.mark.parametrize("operator", [select, dense_loss])
@pytest.mark.parametrize("order", [torch.arange, torch.randperm])
@pytest.mark.parametrize("padded", [False, True])
def test_work_follows_the_decoding_sequences(operator, order, padded):
    def work(sequences):
        starts = order(sequences) * KEYS
        ends = starts + KEYS
        if padded:
            starts[::2] = ends[::2] = 0
        return flops(partial(operator, starts, ends, sequences * KEYS))

    assert 0 < work(200) <= 12 * work(20)


def test_the_dense_loss_takes_as_many_chunks_for_each_document():
    def products(documents):
        tokens = 512 * documents
        with mock.patch.object(reference, "exact_matmul", wraps=reference.exact_matmul) as matmul:
            dense_loss(*longspan.causal_ranges(torch.arange(0, tokens + 1, 512), tokens), tokens)
        return matmul.call_count

    assert products(20) == 10 * products(2) > 0


@pytest.mark.parametrize("backward", [False, True])
def test_query_heads_share_their_keys(backward):
    k, v = torch.randn(2, 4096, 2, 64, requires_grad=backward)

    def peak(heads):
        attend = partial(longspan.attention, torch.randn(1, heads, 64), k, v)
        return temporary_bytes((lambda: torch.autograd.grad(attend().sum(), (k, v))) if backward else attend, "cpu")

    assert peak(40) - peak(4) < k.nbytes * (2 if backward else 1)


def own_columns(kind, blocks, columns):
    block, tokens = torch.arange(blocks), 256 * blocks
    return {
        "a repeat of one": columns,
        "the same tail": torch.tensor([[tokens - 9, tokens]]).expand(blocks, 2),
        "nearly all": torch.stack([0 * block, tokens - block % 7], 1),
    }[kind]


@pytest.mark.parametrize("kind", ["a repeat of one", "the same tail", "nearly all"])
@pytest.mark.parametrize("transposed", [False, True])
def test_planning_when_all_rows_see_many_ranges_and_each_block_adds(kind, transposed):
    def peak(blocks):
        first, tokens = 256 * torch.arange(blocks)[:, None], 256 * blocks
        columns = first + torch.tensor([0, 128])
        rows = torch.cat([torch.tensor([[0, tokens]]).expand(blocks, 2), first + torch.tensor([0, 256])])
        pairs = rows, torch.cat([columns, own_columns(kind, blocks, columns)])
        return temporary_bytes(
            lambda: longspan.plan_ranges(*pairs[:: -1 if transposed else 1], tokens, tokens)[:2], "cpu"
        )

    assert peak(2560) <= 12 * peak(256)
