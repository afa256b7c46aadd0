"""The reference's query chunks, and what any backend keeps for its backward."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.attention.cases import attend, operands, upstream_for
from tests.support.compare import results_and_gradients
from tests.support.memory import temporary_bytes
from tests.support.sites import every_dtype, on


class ScoreProducts(TorchDispatchMode):
    """Records (queries, keys) of each matrix product that sums over `dim`."""

    def __init__(self, dim):
        super().__init__()
        self.dim, self.shapes = dim, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bmm.default and args[0].shape[-1] == self.dim:
            self.shapes.append((args[0].shape[-2], args[1].shape[-1]))
        return func(*args, **(kwargs or {}))


@on("reference")
def test_1025_queries_go_as_512_512_1_against_their_own_sequence(site):
    inputs = operands(site, 1030, 800, heads=2, dim=24, value_dim=8)
    offsets = {"cu_seqlens_q": site.ints([0, 1025, 1030]), "cu_seqlens_k": site.ints([0, 700, 800])}
    with ScoreProducts(24) as products:
        attend(site, **offsets)(**inputs)
    assert products.shapes == [(512, 700), (512, 700), (1, 700), (5, 100)]


@on("reference")
@every_dtype
@pytest.mark.parametrize("chunk", [1, 3])
def test_chunk_size_changes_only_rounding(site, dtype, chunk):
    inputs = operands(site, 23, 23, sinks=2, dtype=dtype)
    upstream = upstream_for(site, inputs)
    options = {"cu_seqlens_q": site.ints([0, 7, 7, 23]), "softcap": 5.0, "causal": True}
    whole = results_and_gradients(attend(site, **options), inputs, upstream)
    chunked = results_and_gradients(attend(site, query_chunk_size=chunk, **options), inputs, upstream)
    for name, expected in whole.items():
        step = 1e-5 if expected.dtype == torch.float32 else torch.finfo(dtype).eps
        torch.testing.assert_close(chunked[name], expected, rtol=step, atol=2e-6)


@on("reference")
def test_forward_and_backward_hold_one_chunk(site):
    tokens, chunk = 2048, 32
    inputs = operands(site, tokens, tokens, 1, 1, 16)
    upstream = upstream_for(site, inputs)
    peak = temporary_bytes(
        lambda: results_and_gradients(attend(site, query_chunk_size=chunk), inputs, upstream), site.device
    )
    assert 4 * chunk * tokens <= peak <= 8 * 4 * chunk * tokens
