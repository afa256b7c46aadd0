"""A few queries on long caches, in bf16, replayed from a CUDA graph. The work is the keys' bytes, read once."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import longspan
from benchmarks.cases import sparse_mla
from benchmarks.trial import OURS, Trial, assert_rows_close, randn

HEADS, KEY_HEADS, DIM = 32, 8, 128
TWO_CALLS = f"{OURS} (two calls)"


def _packed_call(q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int]) -> partial[Tensor]:
    query_offsets, key_offsets = (
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
        for lengths in (queries, keys)
    )
    return partial(longspan.attention, q, k, v, cu_seqlens_q=query_offsets, cu_seqlens_k=key_offsets, causal=True)


def _batch(step: str, queries: list[int], keys: list[int], two_calls: bool = False) -> Trial:
    """With `two_calls`, the first sequence also goes in a call of its own."""
    q, k, v = randn(sum(queries), HEADS, DIM), randn(sum(keys), KEY_HEADS, DIM), randn(sum(keys), KEY_HEADS, DIM)
    ours = _packed_call(q, k, v, queries, keys)
    contenders: dict[str, Callable[[], Tensor | list[Tensor]]] = {OURS: ours}
    if two_calls:
        first = partial(longspan.attention, q[: queries[0]], k[: keys[0]], v[: keys[0]], causal=True)
        rest = _packed_call(q[queries[0] :], k[keys[0] :], v[keys[0] :], queries[1:], keys[1:])
        contenders[TWO_CALLS] = lambda: [first(), rest()]
    expected = ours(backend="reference")

    def check(name: str, out: Tensor | list[Tensor]) -> None:
        assert_rows_close(name, out if isinstance(out, Tensor) else torch.cat(out), expected)

    return Trial(step, contenders, check, k.nbytes + v.nbytes, "copy", "graph")


def batch_trials(tokens: int) -> Iterator[Trial]:
    yield _batch("256 caches of 500", [1] * 256, [500] * 256)
    yield _batch("one long cache among 63 of 1K", [1] * 64, [tokens] + [1024] * 63)
    yield _batch("34 caches of 8K", [1] * 34, [8192] * 34)
    yield _batch("a prefill of 2K among 63 caches of 8K", [2048] + [1] * 63, [2048] + [8192] * 63, two_calls=True)


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    operands = (x.transpose(0, 1)[None] for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)[0].transpose(0, 1)


def _flash_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On several queries the default backend leaves most of the GPU idle, and this one splits the keys."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _sdpa(q, k, v)


def one_cache_trials(tokens: int) -> Iterator[Trial]:
    k, v = randn(tokens, KEY_HEADS, DIM), randn(tokens, KEY_HEADS, DIM)
    functions = {OURS: longspan.attention, "SDPA": _sdpa, "SDPA (flash)": _flash_sdpa}
    for queries in (1, 17, 128):
        q = randn(queries, HEADS, DIM)
        contenders = {name: partial(function, q, k, v) for name, function in functions.items()}
        check = partial(assert_rows_close, expected=contenders[OURS](backend="reference"))
        yield Trial(f"queries: {queries}", contenders, check, k.nbytes + v.nbytes, "copy", "graph")


def sparse_trials(tokens: int) -> Iterator[Trial]:
    """Each query reads a cache of its own."""
    for queries in (4, 8, 16, 32, 64, 128):
        q, kv = randn(queries, 64, 576), randn(queries * tokens, 1, 576)
        ids = (
            sparse_mla.causal_ids(tokens, queries) + tokens * torch.arange(queries, device="cuda").int()[:, None, None]
        )
        ours = partial(sparse_mla.ours, q, kv, ids)
        check = partial(assert_rows_close, expected=ours(backend="reference"))
        yield Trial(f"queries: {queries}", {OURS: ours}, check, ids.numel() * kv[0].nbytes, "copy", "graph")


CASES = {
    "attention-one-cache": (131_072, one_cache_trials),
    "attention-batches": (131_072, batch_trials),
    "sparse-mla": (32_768, sparse_trials),
}
