"""Attention. On the models' own shapes ours has a sink, as FlashAttention-4 has, but torch's peers have none."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import longspan
from benchmarks import sdpa
from benchmarks.peers import FLASH, flash_attention, versions
from benchmarks.trial import OURS, Trial, assert_rows_close, backward_of, lazy_backward_of, randn

VARLEN = "varlen_attn"
FLEX_BLOCK = 128
REFINER_FRAME, REFINER_BLOCK, REFINER_TAIL = (68, 120), (8, 4, 4), 750


def _block_mask(lowest: Tensor, band: Callable[..., Tensor]) -> BlockMask:
    """Query `i` sees keys `lowest[i]..i`, as `band` says too. `create_block_mask` would evaluate every pair."""
    length = len(lowest)
    lowest = torch.cat([lowest, lowest[-1:].expand(-length % FLEX_BLOCK)]).int()
    starts = torch.arange(0, length, FLEX_BLOCK, device=lowest.device)
    whole = (starts >= lowest[FLEX_BLOCK - 1 :: FLEX_BLOCK, None]) & (starts < starts[:, None])
    touched = (starts + FLEX_BLOCK > lowest[::FLEX_BLOCK, None]) & (starts <= starts[:, None])
    lists = []
    for blocks in (touched & ~whole, whole):
        blocks = blocks.int()[None, None]
        lists += [blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=band, seq_lengths=(length, length))


def _flex(mask: BlockMask | None, softcap: float | None = None) -> Callable[..., Tensor]:
    torch.compiler.reset()
    cap = (lambda score, b, h, i, j: softcap * torch.tanh(score / softcap)) if softcap else None
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=cap, block_mask=mask, enable_gqa=True)


def _trials(
    inputs: list[Tensor],
    ours: Callable[..., Tensor],
    peers: dict[str, tuple[Callable[..., Tensor], list[Tensor]]],
    pairs: int,
    deterministic: bool = False,
    with_sink: bool = True,
    flash: Callable[..., Tensor] | None = None,
) -> Iterator[Trial]:
    """Each of `peers` is a function and its operands, whose key heads may be repeated. `flash` is called as ours is."""
    (tokens, heads, dim), value_dim, dtype = inputs[0].shape, inputs[2].shape[2], inputs[0].dtype
    upstream, tolerance = randn(tokens, heads, value_dim, dtype=dtype), 1e-4 if dtype == torch.float32 else 0.03
    sink = randn(heads, dtype=torch.float32, grad=True) if with_sink else None
    alike = {OURS: ours} | ({FLASH: flash} if flash else {})
    calls = {name: (partial(run, sink=sink), inputs) for name, run in alike.items()} | peers

    # The reference checks the first key heads, and their query heads. It takes several of those, since in one head the
    # gradient of a sequence's second query may cancel, and show little but the rounding of its saved output.
    key_heads = min(inputs[1].shape[1], -(-4 * inputs[1].shape[1] // heads))
    group = key_heads * heads // inputs[1].shape[1]

    @cache
    def expected(has_sink: bool) -> tuple[Tensor, ...]:
        counts = group, key_heads, key_heads
        part = [x.detach()[:, :count].requires_grad_() for x, count in zip(inputs, counts, strict=True)]
        out = ours(*part, sink=sink.detach()[:group] if has_sink else None, query_chunk_size=2048, backend="reference")
        return out.detach(), *torch.autograd.grad(out, part, upstream[:, :group])

    def check(name: str, results: Tensor | tuple[Tensor, ...]) -> None:
        out, *gradients = expected(with_sink and name not in peers)
        if isinstance(results, Tensor):
            assert_rows_close(name, results[:, :group], out, tolerance)
            return
        for actual, wanted, operand in zip(results, gradients, inputs, strict=False):
            repeats = actual.unflatten(1, (operand.shape[1], -1))[:, : wanted.shape[1]]
            assert_rows_close(name, repeats.float().sum(2).flatten(1), wanted.flatten(1), tolerance)  # a row is a token

    flops = 2 * (dim + value_dim) * heads * pairs
    yield Trial("forward", {name: partial(run, *operands) for name, (run, operands) in calls.items()}, check, flops)
    if deterministic:
        for name, run in alike.items():
            calls[f"{name} (deterministic)"] = (partial(run, sink=sink, deterministic=True), inputs)
    backward = {
        name: lazy_backward_of(partial(run, *operands), operands + [sink] * (with_sink and name not in peers), upstream)
        for name, (run, operands) in calls.items()
    }
    yield Trial("backward", backward, check, 2.5 * flops)


def _operands(tokens: int, heads: int, key_heads: int, dim: int) -> list[Tensor]:
    return [randn(tokens, count, dim, grad=True) for count in (heads, key_heads, key_heads)]


def trials(
    tokens: int,
    heads: int,
    key_heads: int,
    dim: int,
    sequences: int = 1,
    causal: bool = False,
    softcap: float | None = None,
    deterministic: bool = False,
) -> Iterator[Trial]:
    length = tokens // sequences
    inputs = _operands(length * sequences, heads, key_heads, dim)
    offsets = torch.arange(sequences + 1, device="cuda") * length if sequences > 1 else None
    ours = partial(longspan.attention, cu_seqlens_q=offsets, causal=causal, softcap=softcap)
    mask = _block_mask(torch.zeros(length, device="cuda"), lambda b, h, i, j: j <= i) if causal else None
    peers = {"FlexAttention": (sdpa.batched(_flex(mask, softcap), sequences), inputs)}
    if softcap is None:
        peers[sdpa.CUDNN] = (sdpa.batched(partial(sdpa.on_backend, sdpa.CUDNN, is_causal=causal), sequences), inputs)
    pairs = sequences * (length * (length + 1) // 2 if causal else length**2)
    flash = partial(flash_attention, sequences=sequences, causal=causal, softcap=softcap)
    yield from _trials(inputs, ours, peers, pairs, deterministic, flash=flash if FLASH in versions() else None)


def sdpa_trials(
    tokens: int,
    dim: int = 128,
    value_dim: int | None = None,
    heads: int = 16,
    key_heads: int = 16,
    length: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[Trial]:
    """Causal, in sequences of `length`, with no sink, beside every SDPA backend that takes the call."""
    length = min(length or tokens, tokens)
    sequences, sizes = tokens // length, ((heads, dim), (key_heads, dim), (key_heads, value_dim or dim))
    inputs = [randn(sequences * length, *size, dtype=dtype, grad=True) for size in sizes]
    offsets = torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * length if sequences > 1 else None
    ours = partial(longspan.attention, cu_seqlens_q=offsets, causal=True)
    peers = {name: (run, inputs) for name, run in sdpa.backends_for(inputs, sequences, causal=True).items()}
    yield from _trials(inputs, ours, peers, sequences * length * (length + 1) // 2, with_sink=False)


def lone_trials(tokens: int) -> Iterator[Trial]:
    """One rank's heads of MAGI-2, full, with no peers."""
    yield from _trials(_operands(tokens, 3, 3, 128), longspan.attention, {}, tokens**2)


def banded_trials(tokens: int, window: int | None = None) -> Iterator[Trial]:
    """GPT-OSS's heads, causal: one sequence with a window, or else packed documents of 100 to 8,000 tokens."""
    bounds, lengths = [0], random.Random(0)
    while bounds[-1] < tokens:
        bounds.append(tokens if window else min(bounds[-1] + lengths.randint(100, 8000), tokens))
    offsets, position = torch.tensor(bounds, dtype=torch.int32, device="cuda"), torch.arange(tokens, device="cuda")
    left = window - 1 if window else -1
    if window:
        lowest = (position - left).clamp(min=0)
        mask = _block_mask(lowest, lambda b, h, i, j: (j <= i) & (j >= i - left))
    else:
        lowest = offsets[:-1].repeat_interleave(offsets.diff())
        mask = _block_mask(lowest, lambda b, h, i, j: (j <= i) & (j >= lowest[i]))

    inputs = _operands(tokens, 64, 8, 64)
    longest = max(end - start for start, end in itertools.pairwise(bounds))
    varlen = partial(varlen_attn, cu_seq_q=offsets, cu_seq_k=offsets, max_q=longest, max_k=longest)
    peers = {"FlexAttention": (sdpa.batched(_flex(mask), 1), inputs)}
    if sdpa.VARLEN_GQA:
        peers[VARLEN] = (partial(varlen, window_size=(left, 0), enable_gqa=True), inputs)
    else:  # torch 2.11; the repetition is not timed
        repeated = [x.detach().repeat_interleave(64 // x.shape[1], 1).requires_grad_() for x in inputs]
        peers[f"{VARLEN} (key heads repeated)"] = (partial(varlen, window_size=(left, 0)), repeated)
    ours = partial(longspan.attention, cu_seqlens_q=None if window else offsets, causal=True, window=(left, 0))
    yield from _trials(inputs, ours, peers, int((position - lowest + 1).sum()))


def refiner_ranges(frames: int) -> tuple[Tensor, Tensor, int]:
    """MAGI-2's refiner: each block of video sees its 5 x 5 x 5 neighbours and the tail, which sees everything."""
    axes = [
        (size - torch.arange(0, size, step)).clamp(max=step)
        for size, step in zip((frames, *REFINER_FRAME), REFINER_BLOCK, strict=True)
    ]
    sizes = torch.cartesian_prod(*axes).prod(1)
    blocks = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)], 1)
    places = torch.cartesian_prod(*(torch.arange(len(axis)) for axis in axes)).float()
    seeing, seen = (torch.cdist(places, places, p=torch.inf) <= 2).nonzero().unbind(1)
    video = int(sizes.sum())
    tail, everything = torch.tensor([[video, video + REFINER_TAIL]]), torch.tensor([[0, video + REFINER_TAIL]])
    q_ranges = torch.cat([blocks[seeing], blocks, tail])
    return q_ranges, torch.cat([blocks[seen], tail.expand_as(blocks), everything]), video + REFINER_TAIL


def refiner_trials(video_tokens: int) -> Iterator[Trial]:
    *ranges, tokens = refiner_ranges(max(video_tokens // (REFINER_FRAME[0] * REFINER_FRAME[1]), 1))
    q_ranges, k_ranges = (x.to("cuda") for x in ranges)
    start = time.perf_counter()
    plan = longspan.plan_ranges(q_ranges, k_ranges, tokens, tokens)
    note = f"plan of {len(q_ranges):,} pairs built in {time.perf_counter() - start:.2f} s"
    inputs = _operands(tokens, 4, 1, 128)
    upstream, sink = randn(tokens, 4, 128), randn(4, dtype=torch.float32, grad=True)

    # The reference takes only the queries that see the first or last video key, which settle those keys' gradients.
    keys = torch.tensor([0, tokens - REFINER_TAIL - 1], device="cuda")
    seeing = q_ranges[((k_ranges[:, :1] <= keys) & (keys < k_ranges[:, 1:])).any(1)]
    kept = torch.isin(q_ranges[:, 0], seeing[:, 0])
    part = longspan.plan_ranges(q_ranges[kept], k_ranges[kept], tokens, tokens)
    rows = torch.cat([torch.arange(*bounds) for bounds in seeing.tolist()]).to("cuda")
    out = longspan.range_attention(*inputs, part, sink=sink, query_chunk_size=128, backend="reference")
    gradients = [x[at] for x, at in zip(torch.autograd.grad(out, inputs, upstream), (rows, keys, keys), strict=True)]
    expected = out.detach()[rows]

    def check_gradients(name: str, results: tuple[Tensor, ...]) -> None:
        for actual, at, wanted in zip(results, (rows, keys, keys), gradients, strict=False):
            assert_rows_close(name, actual[at], wanted)

    ours = partial(longspan.range_attention, *inputs, plan, sink=sink)
    flops = 4 * 128 * 4 * int((q_ranges.diff() * k_ranges.diff()).sum())
    yield Trial("forward", {OURS: ours}, lambda name, x: assert_rows_close(name, x[rows], expected), flops, note=note)
    yield Trial("backward", {OURS: backward_of(ours(), [*inputs, sink], upstream)}, check_gradients, 2.5 * flops)


def decoding_trials(tokens: int) -> Iterator[Trial]:
    q, k, v = randn(1, 64, 64), randn(tokens, 8, 64), randn(tokens, 8, 64)
    ours = partial(longspan.attention, q, k, v, causal=True, sink=randn(64, dtype=torch.float32))
    expected = ours(backend="reference")
    check = partial(assert_rows_close, expected=expected)
    yield Trial("forward", {OURS: ours}, check, k.nbytes + v.nbytes, "copy", "graph")


CASES = {
    "24x128-full": (16_384, partial(trials, heads=24, key_heads=24, dim=128, deterministic=True)),
    "24x128-softcap": (16_384, partial(trials, heads=24, key_heads=24, dim=128, softcap=30.0)),
    "3x128-16K": (16_384, lone_trials),
    "3x128-160K": (163_840, lone_trials),
    "3x128-two-packed": (114_688, partial(trials, heads=3, key_heads=3, dim=128, sequences=2)),
    "64over8x64-causal": (16_384, partial(trials, heads=64, key_heads=8, dim=64, causal=True)),
    "64over8x64-window": (16_384, partial(banded_trials, window=128)),
    "64over8x64-documents": (65_536, banded_trials),
    "64over8x64-decoding": (131_072, decoding_trials),
    "16x192to128-causal": (8192, partial(sdpa_trials, dim=192, value_dim=128)),
    **{f"16x{dim}-causal": (8192, partial(sdpa_trials, dim=dim)) for dim in (256, 96, 72)},
    "32over1x128-causal": (4096, partial(sdpa_trials, heads=32, key_heads=1)),
    **{f"16x128-packed-{length}": (32_768, partial(sdpa_trials, length=length)) for length in (32, 128, 512)},
    "8x128-float32": (4096, partial(sdpa_trials, heads=8, key_heads=8, dtype=torch.float32)),
    "4over1x128-refiner": (514_080, refiner_trials),
    "4over1x128-refiner-tenth": (51_408, refiner_trials),
}
