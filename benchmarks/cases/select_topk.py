"""The selector (dim 128, top 2,048, causal) against cuDNN's, and chunked scores plus torch.topk."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import longspan
from benchmarks.peers import DSA, selectors, versions
from benchmarks.trial import CHUNKED_TOPK, OURS, Trial, randn

TOPK, DIM = 2048, 128
DTYPES = torch.bfloat16, torch.float8_e4m3fn


def chunked_topk(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, chunks: list[list[int]]
) -> Tensor:
    """Plain PyTorch. Each of `chunks` (first row, end row, first key, end key) scores only the keys it needs."""
    ids = q.new_full((len(q), 1, TOPK), -1, dtype=torch.int32)
    for first, last, low, high in chunks:
        dots = torch.mm(q[first:last].flatten(0, 1), k[low:high].T, out_dtype=torch.float32)
        scores = torch.bmm(weights[first:last, None], dots.relu_().unflatten(0, (last - first, -1)))[:, 0]
        key = torch.arange(low, high, device=q.device)
        scores.masked_fill_((key < starts[first:last, None]) | (key >= ends[first:last, None]), -torch.inf)
        best, places = scores.topk(min(TOPK, high - low), sorted=False)
        ids[first:last, 0, : best.shape[1]] = torch.where(best > -torch.inf, places + low, -1)
    return ids


def check_rows(name: str, ids: Tensor, operands: tuple[Tensor, ...], k_scale: Tensor | None = None) -> None:
    """On 16 rows, the chosen scores are those that a stable sort of float64 scores puts first."""
    q, k, weights, starts, ends = operands
    tolerance = 1e-3 if q.element_size() == 1 else 1e-5
    for row in torch.linspace(0, len(q) - 1, 16).long().unique().tolist():
        start, end = int(starts[row]), int(ends[row])
        scores = weights[row].double() @ (q[row].double() @ k[start:end].double().T).relu()
        if k_scale is not None:
            scores = (scores * k_scale[start:end]).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        chosen = ids[row, 0][ids[row, 0] >= 0].unique() - start
        best = scores.sort(descending=True, stable=True).values[:TOPK]
        slack = 2 * tolerance * scores.nan_to_num(0, 0, 0).abs().max()
        valid = len(chosen) == len(best) and chosen.min() >= 0 and chosen.max() < len(scores)
        if not valid or (scores[chosen].sort(descending=True).values < best - slack).any():
            raise AssertionError(f"{name} chose wrong ids for row {row}")


def _operands(tokens: int, heads: int, queries: int | None, document: int | None) -> tuple[Tensor, ...]:
    queries = min(queries or tokens, tokens)
    offsets = torch.tensor([*range(0, tokens, document or tokens), tokens], device="cuda")
    ranges = longspan.causal_ranges(offsets, queries, query_offset=tokens - queries)
    return randn(queries, heads, DIM), randn(tokens, DIM), randn(queries, heads, dtype=torch.float32), *ranges


def _trial(step: str, operands: tuple[Tensor, ...], k_scale: Tensor | None = None, cudnn: bool = False) -> Trial:
    q, k, weights, starts, ends = operands
    peers = dict(selectors(q, k, weights, k_scale, TOPK)) if cudnn and DSA in versions() else {}
    return Trial(
        step,
        {OURS: partial(longspan.select_topk, *operands, TOPK, scale=1.0, k_scale=k_scale), **peers},
        partial(check_rows, operands=operands, k_scale=k_scale),
        2 * q.shape[1] * DIM * int((ends - starts).sum()),
        "fp8 matmul" if q.element_size() == 1 else "bf16 matmul",
        "graph" if len(q) <= 64 else "events",
    )


def alone(tokens: int) -> Iterator[Trial]:
    yield _trial("bf16", _operands(tokens, 32, None, None))


def _quantised(operands: tuple[Tensor, ...], cudnn: bool = False) -> Trial:
    q, k, weights, *ranges = operands
    (q, q_scale), (k, k_scale) = longspan.quantize_fp8(q), longspan.quantize_fp8(k)
    return _trial("fp8", (q, k, weights * q_scale, *ranges), k_scale, cudnn)


def _changed_share(ids: Tensor, others: Tensor) -> float:
    """Of the ids in the last 1,024 rows, which must be full."""
    ids, others = ids[-1024:], others[-1024:]
    found = others.gather(2, torch.searchsorted(others, ids).clamp(max=TOPK - 1)) == ids
    return 1 - float(found.float().mean())


def trials(
    tokens: int, heads: int = 32, queries: int | None = None, document: int | None = None, cudnn: bool = False
) -> Iterator[Trial]:
    operands = _operands(tokens, heads, queries, document)
    lows, highs = operands[3].tolist(), operands[4].tolist()
    rows = max(2**30 // (heads * (document or tokens)), 1)  # 4 GiB of per-head scores
    edges = [(first, min(first + rows, len(lows))) for first in range(0, len(lows), rows)]
    chunks = [[first, last, lows[first], highs[last - 1]] for first, last in edges]
    bf16, fp8 = _trial("bf16", operands, cudnn=cudnn), _quantised(operands, cudnn)
    bf16.contenders[CHUNKED_TOPK] = partial(chunked_topk, *operands, chunks)
    yield bf16
    if highs[-1] - lows[-1] >= TOPK + 1024:
        fp8.note = f"changes {_changed_share(bf16.contenders[OURS](), fp8.contenders[OURS]()):.1%} of bf16's ids"
    yield fp8


def whole_call(tokens: int) -> Iterator[Trial]:
    _quantised(_operands(tokens, 32, 16_384, None)).contenders[OURS]()  # compiles
    trial = _quantised(_operands(tokens, 32, None, None))
    trial.clock = "once"
    yield trial


def packed(tokens: int) -> Iterator[Trial]:
    yield _trial("bf16", _operands(tokens, 32, None, 4096))


def _batch(step: str, lengths: list[int], queries: list[int], dtype: torch.dtype) -> Trial:
    """The last tokens of packed sequences, replayed from a graph. The work is the keys' bytes, read once."""
    ends = list(itertools.accumulate(lengths))
    rows = [
        (end - keys, end - i) for end, keys, count in zip(ends, lengths, queries, strict=True) for i in range(count)
    ]
    ranges = torch.tensor(rows, dtype=torch.int32, device="cuda").T.contiguous()
    q, k = randn(len(rows), 32, DIM).to(dtype), randn(ends[-1], DIM).to(dtype)
    k_scale = 0.5 + torch.rand(len(k), device="cuda") if dtype.itemsize == 1 else None
    operands = q, k, randn(len(rows), 32, dtype=torch.float32), *ranges
    trial = _trial(f"{'bf16' if k_scale is None else 'fp8'}, {step}", operands, k_scale)
    trial.work, trial.ceiling, trial.clock = k.nbytes + (0 if k_scale is None else k_scale.nbytes), "copy", "graph"
    return trial


def decoding(tokens: int) -> Iterator[Trial]:
    for dtype, (sequences, queries) in itertools.product(DTYPES, ((1, 1), (16, 1), (64, 1), (64, 4), (256, 4))):
        yield _batch(f"{sequences} sequences x {queries}", [tokens] * sequences, [queries] * sequences, dtype)


def ragged(tokens: int) -> Iterator[Trial]:
    for dtype in DTYPES:
        yield _batch("one long cache among 255 of 4K", [tokens] + [4096] * 255, [1] * 256, dtype)
        yield _batch("a prefill of 512 among 63 caches of 32K", [8192] + [32_768] * 63, [512] + [1] * 63, dtype)


def hostile(tokens: int, queries: int | None = None) -> Iterator[Trial]:
    """One head passes the keys' scales through as the scores. The others do their work and weigh nothing."""
    q, k, weights, *ranges = operands = _operands(tokens, 32, queries, None)
    position = torch.arange(tokens, device="cuda", dtype=torch.float32)
    noise = torch.rand(tokens, device="cuda")
    yield _trial("rising with noise", (q, k, weights.abs(), *ranges), 1 + position / tokens)

    q[:, 0], weights[:] = 0, 0
    q[:, 0, 0], k[:, 0], weights[:, 0] = 1, 1, 1
    patterns = {
        "crowded": 10 + 0.01 * noise,
        "ascending": position,
        "descending": -position,
        "every 4,096th large": torch.where(position % 4096 == 0, 1e6, noise),
        "signed zeros": torch.where(noise < 100 / tokens, 1 + noise, 0 * (noise - 0.5)),
        "mostly -inf and NaN": torch.where(noise < 0.001, noise, torch.where(noise < 0.5, -torch.inf, torch.nan)),
    }
    for step, scores in patterns.items():
        yield _trial(step, operands, scores)


CASES = {
    "16K": (16_384, partial(trials, cudnn=True)),
    "64K": (65_536, partial(trials, cudnn=True)),
    "128K": (131_072, partial(trials, cudnn=True)),
    "160K": (163_840, alone),
    "64K-packed-8x8K": (65_536, partial(trials, document=8192)),
    "128K-packed-4K": (131_072, packed),
    "1M-packed-4K": (2**20, packed),
    "last-4096-of-1M": (2**20, partial(trials, queries=4096)),
    "64K-64-heads": (65_536, partial(trials, heads=64)),
    "1-query-128K": (131_072, partial(trials, queries=1)),
    "64-queries-128K": (131_072, partial(trials, queries=64)),
    "decoding-4K": (4096, decoding),
    "decoding-32K": (32_768, decoding),
    "decoding-128K": (131_072, decoding),
    "decoding-ragged": (131_072, ragged),
    "1M": (2**20, whole_call),
    "16K-hostile": (16_384, hostile),
    "64K-hostile": (65_536, hostile),
    "1-query-128K-hostile": (131_072, partial(hostile, queries=1)),
}
