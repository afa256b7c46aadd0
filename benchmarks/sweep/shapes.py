"""Drawing the shapes. Head counts and dims are those of real models; batches and lengths are log-uniform."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

COUNT = 200
# A shape is drawn again until it is within these, so that a call takes a few milliseconds and 16 processes fit one GPU.
MOST_FLOPS, MOST_QUERY_ELEMENTS, MOST_KEY_ELEMENTS = 6e11, 2**26, 2**29

HEAD_DIMS = [(dim, dim) for dim in (32, 64, 64, 72, 80, 96, 128, 128, 128, 256)] + [(192, 128)]
HEADS = [(3, 3), (8, 8), (12, 12), (16, 16), (32, 32), (8, 4), (32, 8), (28, 4), (16, 2), (64, 8), (8, 1), (32, 1)]
LATENT_DIMS = [(576, 512), (576, 512), (512, 512), (320, 256), (288, 256)]
INDEXERS = [(32, 128), (32, 128), (64, 128), (16, 128), (4, 128), (8, 64)]
TOPKS = [128, 512, 1024, 2048, 2048]
WIDTHS = [768, 1280, 1408, 2048, 2880, 4864, 8192, 10_920, 12_288, 14_336, 18_944]


class Batch(NamedTuple):
    kind: str  # "prefill", "chunk" (the last queries of longer sequences), "cross", "decoding" or "mixed"
    queries: tuple[int, ...]  # of each sequence
    keys: tuple[int, ...]

    @property
    def trains(self) -> bool:
        return self.kind in ("prefill", "cross")

    def pairs(self, most: int | None = None) -> int:
        """Of a causal mask, if a query sees at most `most` keys."""

        def triangle(rows: int) -> int:
            rising = min(rows, most or rows)
            return rising * (rising + 1) // 2 + (rows - rising) * rising

        return sum(triangle(keys) - triangle(keys - rows) for rows, keys in zip(self.queries, self.keys, strict=True))

    def __str__(self) -> str:
        def span(lengths: tuple[int, ...]) -> str:
            return " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))

        lengths = span(self.keys) if self.kind == "prefill" else f"{span(self.queries)} on {span(self.keys)}"
        return f"{self.kind} {len(self.keys)} x {lengths}"


class Shape(NamedTuple):
    operator: str
    number: int
    batch: Batch
    options: dict[str, Any]
    variant: tuple[Any, ...]  # shapes that agree in it mostly share their compiled kernels

    @property
    def name(self) -> str:
        return f"{self.operator} {self.number}"

    def __str__(self) -> str:
        return ", ".join([str(self.batch), *(f"{name} {value}" for name, value in self.options.items())])


Drawn = tuple[Batch, dict[str, Any], tuple[Any, ...]] | None


def _between(rng: random.Random, low: int, high: int) -> int:
    """A third are powers of two."""
    exponent = rng.uniform(math.log2(low), math.log2(high))
    return round(2 ** (round(exponent) if rng.random() < 1 / 3 else exponent))


def _lengths(rng: random.Random, sequences: int, mean: int, least: int = 1) -> tuple[int, ...]:
    """Half of the batches are ragged: their lengths are log-normal."""
    spread = rng.choice((0, 0, 0.5, 1.5))
    shares = [rng.lognormvariate(0, spread) for _ in range(sequences)]
    unit = mean * sequences / sum(shares)
    return tuple(max(round(share * unit), least) for share in shares)


def _batch(rng: random.Random, kinds: dict[str, int], shortest: int, longest: int) -> Batch:
    """`shortest` and `longest` bound a prefill's mean length. Caches may be 8 and 4 times as long."""
    kind = rng.choices(list(kinds), list(kinds.values()))[0]
    if kind == "prefill":
        length = _between(rng, shortest, longest)
        lengths = _lengths(rng, max(_between(rng, 1024, 2 * longest) // length, 1), length)
        return Batch(kind, lengths, lengths)
    if kind == "cross":
        sequences = _between(rng, 1, 8)
        return Batch(kind, (_between(rng, 1024, 16_384),) * sequences, _lengths(rng, sequences, _between(rng, 64, 512)))
    sequences = _between(rng, 1, 4 if kind == "chunk" else 256)
    queries = (_between(rng, 16, 2048) if kind == "chunk" else rng.choice((1, 1, 1, 2, 3, 4)),) * sequences
    keys = _lengths(rng, sequences, max(_between(rng, min(8 * shortest, 4096), 4 * longest), queries[0]), queries[0])
    prefill = (_between(rng, 128, 4096),) if kind == "mixed" else ()
    return Batch(kind, prefill + queries, prefill + keys)


def _fits(batch: Batch, flops: float, query_elements: int, key_elements: int) -> bool:
    """The elements are those of one token."""
    queries, keys = sum(batch.queries) * query_elements, sum(batch.keys) * key_elements
    return flops <= MOST_FLOPS and queries <= MOST_QUERY_ELEMENTS and keys <= MOST_KEY_ELEMENTS


def attention_pairs(batch: Batch, mask: str | int) -> int:
    """`mask` is "full", "causal", or the keys in a causal window."""
    if mask == "full":
        return sum(queries * keys for queries, keys in zip(batch.queries, batch.keys, strict=True))
    return batch.pairs(None if mask == "causal" else int(mask))


def _attention(rng: random.Random) -> Drawn:
    batch = _batch(rng, {"prefill": 50, "cross": 5, "chunk": 10, "decoding": 30, "mixed": 5}, 32, 32_768)
    heads, dims = rng.choice(HEADS), rng.choice(HEAD_DIMS)
    masks = ["causal"] * 4 + ["full", "full", rng.choice((128, 512, 1024, 4096))] * (batch.kind == "prefill")
    mask = "full" if batch.kind == "cross" else rng.choice(masks)
    dtype = "float16" if batch.trains and dims[0] in (64, 128) and rng.random() < 0.2 else "bfloat16"
    flops = 2 * sum(dims) * heads[0] * attention_pairs(batch, mask)
    options = {"heads": heads, "dims": dims, "mask": mask, "dtype": dtype}
    variant = (dims, dtype, batch.trains, len(batch.keys) > 1)
    return (batch, options, variant) if _fits(batch, flops, heads[0] * dims[0], heads[1] * sum(dims)) else None


def _range_attention(rng: random.Random) -> Drawn:
    """Each block of tokens sees `seen` random blocks, or that many around itself. All see the last `tail` tokens."""
    tokens, block, seen = _between(rng, 2048, 32_768), _between(rng, 64, 1024), _between(rng, 2, 32)
    heads, dim = rng.choice([(3, 3), (4, 1), (8, 8), (12, 12), (24, 24), (32, 8)]), rng.choice((64, 128))
    options = {"heads": heads, "dim": dim, "block": block, "seen": seen, "blocks": rng.choice(("near", "random"))}
    options["tail"] = rng.choice((0, _between(rng, 64, 1024)))
    batch, keys = Batch("prefill", (tokens,), (tokens,)), block * seen + options["tail"]
    fits = keys < tokens and _fits(batch, 4 * dim * heads[0] * tokens * keys, heads[0] * dim, 0)
    return (batch, options, (dim, heads[1] % 2)) if fits else None


SERVED = {"prefill": 45, "chunk": 15, "decoding": 35, "mixed": 5}


def _select_topk(rng: random.Random) -> Drawn:
    batch, (heads, dim) = _batch(rng, SERVED, 1024, 32_768), rng.choice(INDEXERS)
    dtype = rng.choice(("bfloat16", "float8_e4m3fn"))
    options = {"heads": heads, "dim": dim, "topk": rng.choice(TOPKS), "dtype": dtype}
    fits = _fits(batch, 2 * max(heads, 16) * dim * batch.pairs(), heads * dim, dim)
    return (batch, options, (heads, dtype)) if fits else None


def _sparse_mla(rng: random.Random) -> Drawn:
    batch, dims, topk = _batch(rng, SERVED, 512, 16_384), rng.choice(LATENT_DIMS), rng.choice(TOPKS)
    heads = rng.choice((8, 16, 32, 64, 64, 128))
    fits = _fits(batch, 2 * sum(dims) * max(heads, 64) * batch.pairs(topk), heads * dims[0] // 2, dims[0])
    return (batch, {"heads": heads, "dims": dims, "topk": topk}, (dims, min(heads, 64))) if fits else None


def _indexer_loss(rng: random.Random) -> Drawn:
    batch, indexer = _batch(rng, {"prefill": 1}, 512, 16_384), rng.choice(INDEXERS)
    heads, dim, topk = rng.choice((16, 64, 64, 128)), rng.choice((576, 576, 512)), rng.choice([*TOPKS, None, None])
    options = {"heads": heads, "dim": dim, "indexer": indexer} | ({"topk": topk} if topk else {})
    flops = 2 * batch.pairs(topk) * (max(heads, 64) * dim + 3 * math.prod(indexer))
    return (batch, options, (indexer, topk is None)) if _fits(batch, flops, heads * dim // 4, dim) else None


def _rows(rng: random.Random) -> Batch:
    tokens = (_between(rng, 1, 65_536),)
    return Batch("prefill", tokens, tokens)


def _swiglu(rng: random.Random) -> Drawn:
    batch, width, interleaved = _rows(rng), rng.choice(WIDTHS), rng.random() < 0.5
    options = {"width": width, "interleaved": interleaved, "limit": rng.choice((None, 7.0))}
    return (batch, options, (interleaved, options["limit"])) if _fits(batch, 0, width, 0) else None


def _quantize_fp8(rng: random.Random) -> Drawn:
    batch, (heads, dim) = _rows(rng), rng.choice([*INDEXERS, (1, 128), (1, 64)])
    options = {"heads": heads, "dim": dim, "rotate": rng.random() < 0.75}
    return (batch, options, (dim,)) if _fits(batch, 0, heads * dim, 0) else None


DRAWS: dict[str, Callable[[random.Random], Drawn]] = {
    draw.__name__[1:]: draw
    for draw in (_attention, _range_attention, _select_topk, _sparse_mla, _indexer_loss, _swiglu, _quantize_fp8)
}


def draw(operator: str, number: int) -> Shape:
    """A shape depends only on these two, so any part of the sweep can be run alone."""
    rng = random.Random(f"{operator} {number}")
    while not (drawn := DRAWS[operator](rng)):
        pass
    return Shape(operator, number, *drawn)
