"""Attention at the models' sizes, on a GPU."""

import pytest
import torch

import longspan
from tests.attention.cases import check, operands
from tests.attention.oracle import dense_attention
from tests.support.compare import assert_accurate
from tests.support.memory import temporary_bytes
from tests.support.sites import Site

pytestmark = pytest.mark.gpu
GPU = Site(None, "cuda")


def test_gpt_oss_heads_with_a_window():
    check(GPU, operands(GPU, 1024, 1024, 64, 8, 64, dtype=torch.bfloat16), causal=True, window=(127, 0))


def test_magi2_two_packed_videos_need_under_64_mib():
    length = 57_344
    q, k, v, sink = operands(GPU, 2 * length, 2 * length, 24, 24, 128, dtype=torch.bfloat16).values()
    offsets = GPU.ints([0, length, 2 * length])
    kept = []

    def run():
        kept[:] = [longspan.attention(q, k, v, cu_seqlens_q=offsets, sink=sink)]
        return kept[0]

    assert temporary_bytes(run, "cuda") < 64 * 2**20
    sample = (q[-40:, -2:], k[length:, -2:], v[length:, -2:], sink[:, -2:])
    exact = dense_attention(*(x.double() for x in sample))[0]
    assert_accurate(kept[0][-40:, -2:], exact, dense_attention(*sample)[0])


def test_65536_sequences():
    inputs = {name: x.requires_grad_() for name, x in operands(GPU, 65_536, 65_536, 2, 2, sinks=None).items()}
    out = longspan.attention(**inputs, cu_seqlens_q=torch.arange(65_537, device="cuda"))
    torch.testing.assert_close(out, inputs["v"])
    out.backward(out.detach())
    torch.testing.assert_close(inputs["v"].grad, inputs["v"])
