"""Paged caches, and the cost of batch invariance. Each sequence has keys of its own, in shuffled pages of 64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import longspan
from benchmarks.cases import decoding, select_topk, sparse_mla
from benchmarks.trial import OURS, Trial, assert_rows_close, randn
from longspan import paged

PAGE, HEADS, TOPK = 64, 64, 2048
FLAT, DEFAULT = f"{OURS} (flat keys)", f"{OURS} (default)"


def _layout(sequences: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The block table, the lengths, and the slot of each packed token."""
    table = torch.randperm(sequences * tokens // PAGE, dtype=torch.int32, device="cuda").view(sequences, -1)
    slots = table[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32, device="cuda")
    return table, table.new_full((sequences,), tokens), slots.flatten()


def _bytes(slots: Tensor, token_bytes: int) -> Tensor:
    return slots.new_empty(len(slots) // PAGE, PAGE, token_bytes, dtype=torch.uint8)


def _offsets(sequences: int, step: int) -> Tensor:
    return torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * step


def _own_ids(sequences: int, tokens: int) -> Tensor:
    positions = torch.rand(sequences, 1, tokens, device="cuda").topk(TOPK).indices.sort().values
    return positions + _offsets(sequences, tokens)[:-1, None, None]


def latent_trials(tokens: int) -> Iterator[Trial]:
    for sequences in (1, 16, 64, 128):
        slots = _layout(sequences, tokens)[2]
        cache, chosen = _bytes(slots, 656), slots[_own_ids(sequences, tokens)]
        paged.write_latents(cache, randn(len(slots), 576), slots)
        options = {"scale": sparse_mla.SCALE, "value_dim": sparse_mla.VALUE_DIM}
        ours = partial(paged.sparse_mla, randn(sequences, HEADS, 576), cache, chosen, **options)
        check = partial(assert_rows_close, expected=ours(backend="reference"))
        yield Trial(f"sequences: {sequences}", {OURS: ours}, check, chosen.numel() * 656, "copy", "graph")


def _selector_trial(sequences: int, tokens: int, heads: int) -> Trial:
    table, lengths, slots = _layout(sequences, tokens)
    cache, k = _bytes(slots, 132), randn(len(slots), 128)
    paged.write_index_keys(cache, k, slots)
    (q, q_scale), (k, k_scale) = longspan.quantize_fp8(randn(sequences, heads, 128)), longspan.quantize_fp8(k)
    weights, offsets = randn(sequences, heads, dtype=torch.float32) * q_scale, _offsets(sequences, tokens)
    operands = q, k, weights, offsets[:-1], offsets[1:]
    contenders = {
        OURS: partial(paged.select_topk, q, cache, weights, table, lengths, TOPK),
        FLAT: partial(longspan.select_topk, *operands, TOPK, k_scale=k_scale),
    }

    def check(name: str, chosen: Tensor) -> None:
        select_topk.check_rows(name, slots.argsort()[chosen] if name == OURS else chosen, operands, k_scale)

    return Trial(f"{sequences} sequences, {heads} heads", contenders, check, cache.nbytes, "copy", "graph")


def selector_trials(tokens: int) -> Iterator[Trial]:
    for heads in (32, 64):
        yield from (_selector_trial(sequences, tokens, heads) for sequences in (16, 64))


def _dense_operands(sequences: int, tokens: int, queries: int) -> tuple[list[Tensor], dict[str, Any]]:
    k, v = (randn(sequences * tokens, decoding.KEY_HEADS, decoding.DIM) for _ in range(2))
    layout = {"cu_seqlens_q": _offsets(sequences, queries), "cu_seqlens_k": _offsets(sequences, tokens)}
    return [randn(sequences * queries, HEADS, decoding.DIM), k, v], layout | {"causal": True}


def attention_trials(tokens: int) -> Iterator[Trial]:
    for sequences in (1, 16, 64):
        (q, k, v), layout = _dense_operands(sequences, tokens, 1)
        table, lengths, slots = _layout(sequences, tokens)
        caches = [x[slots.argsort()].unflatten(0, (-1, PAGE)) for x in (k, v)]
        contenders = {
            OURS: partial(paged.attention, q, *caches, table, lengths),
            FLAT: partial(longspan.attention, q, k, v, **layout),
        }
        check = partial(assert_rows_close, expected=contenders[FLAT](backend="reference"))
        yield Trial(f"sequences: {sequences}", contenders, check, k.nbytes + v.nbytes, "copy", "graph")


def _beside_the_default(
    step: str, call: Callable[..., Tensor], flops: float, check: Callable[[str, Tensor], None] | None = None
) -> Trial:
    contenders = {OURS: partial(call, batch_invariant=True), DEFAULT: call}
    check = check or partial(assert_rows_close, expected=call())
    return Trial(step, contenders, check, flops, clock="events" if step.endswith("training") else "graph")


def _invariant_trials(name: str, sequences: int, tokens: int, queries: int) -> Iterator[Trial]:
    rows, offsets = sequences * queries, _offsets(sequences, tokens)
    starts = offsets[:-1].repeat_interleave(queries)
    ends = offsets[1:].repeat_interleave(queries) - torch.arange(queries, device="cuda").flip(0).repeat(sequences).int()
    pairs = int((ends - starts).sum())

    operands, layout = _dense_operands(sequences, tokens, queries)
    call = partial(longspan.attention, *operands, **layout)
    yield _beside_the_default(f"attention, {name}", call, 4 * HEADS * decoding.DIM * pairs)

    index = randn(rows, 32, 128), randn(sequences * tokens, 128), randn(rows, 32, dtype=torch.float32), starts, ends
    call, check = partial(longspan.select_topk, *index, TOPK), partial(select_topk.check_rows, operands=index)
    yield _beside_the_default(f"select_topk, {name}", call, 2 * 32 * 128 * pairs, check)

    ids = call()
    call = partial(sparse_mla.ours, randn(rows, HEADS, 576), randn(sequences * tokens, 1, 576), ids)
    yield _beside_the_default(f"sparse_mla, {name}", call, 2 * HEADS * (576 + 512) * int((ids >= 0).sum()))


def invariant_trials(tokens: int) -> Iterator[Trial]:
    yield from _invariant_trials("training", 1, tokens, tokens)
    yield from _invariant_trials("decoding 64 sequences", 64, tokens, 1)
    yield from _invariant_trials("decoding one", 1, tokens, 1)


CASES = {
    "paged-fp8-sparse-mla": (32_768, latent_trials),
    "paged-fp8-selector-32K": (32_768, selector_trials),
    "paged-fp8-selector-128K": (131_072, selector_trials),
    "paged-attention": (32_768, attention_trials),
    "batch-invariant": (16_384, invariant_trials),
}
