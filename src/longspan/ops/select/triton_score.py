"""Scoring kernels. They fill a workspace row per query with a panel's scores and group maxima.

A score's bits depend only on its query and key, never on its place in a tile or chunk. A NaN score is
stored as -inf. That frees NaN to mark the keys and groups of a scored tile that lie outside a row's range.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longspan.device.launch import Series, ceil_div, padded, target_of
from longspan.device.maths import INFINITY, dot, relu
from longspan.device.storage import Strided, heads_of_token, strided, tokens_of_head
from longspan.device.tiles import Rows, load_tile, row_addresses
from longspan.ops.select import configs
from longspan.ops.select.problem import Problem
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    WORDS,
    Chunk,
    Ranges,
    Workspace,
    mark_absent,
    needs_groups,
    row_range,
    within_panel,
    workspace_row,
)


class Operands(NamedTuple):
    q: Strided
    k: Strided
    weights: Rows  # [queries, heads]


class Factors(NamedTuple):
    """What the sums over heads are multiplied by."""

    k_scale: tl.tensor  # a factor for each key, or None
    k_scale_stride: tl.tensor
    scale: tl.tensor


@triton.jit
def _keys_to_score(chunk: Chunk, row: tl.tensor, score_all: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's keys `low..high` within the panel, and whether they need scores."""
    start, end = row_range(chunk, row)
    low, high = within_panel(chunk, start), within_panel(chunk, end)
    return low, high, (high > low) & ((end - start > chunk.topk) | (score_all != 0))


@triton.jit
def _as_stored(scores: tl.tensor, column: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Scores as they are stored: -inf for NaN, and NaN outside `low..high`."""
    return mark_absent(tl.where(scores == scores, scores, -INFINITY), (column >= low) & (column < high))


@triton.jit
def _tile_range(low: tl.tensor, high: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tiles to score. The choice reads GROUP maxima at a time, so round outwards to that many groups."""
    SPAN: tl.constexpr = GROUP * GROUP
    return low // SPAN * SPAN // KEYS, tl.cdiv(tl.cdiv(high, SPAN) * SPAN, KEYS)


@triton.jit
def _key_factors(factors: Factors, first: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    key = first + tl.arange(0, KEYS)
    return tl.load(factors.k_scale + key.to(tl.int64) * factors.k_scale_stride, key < keys, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=COUNTS)
def _score_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    ranges: Ranges, keys: tl.tensor, topk: tl.tensor, rows: tl.tensor, splits: tl.tensor, score_all: tl.tensor,
    operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    QUERIES: tl.constexpr, q_descriptor: tl.tensor, k_descriptor: tl.tensor,
) -> None:  # fmt: skip
    """A program scores a tile of queries on every `splits`-th tile of keys.

    For each tile of keys it loops over the heads, so their sum stays within a thread. The descriptors are for TMA, and
    are None where it cannot read the operands.
    """
    chunk = Chunk(workspace, row_step, panel_step, panel_start, first, ranges, keys, topk)
    query_tiles = tl.cdiv(rows, QUERIES)
    tile_first = (query_tiles - 1 - tl.program_id(0) % query_tiles) * QUERIES
    local = tile_first + tl.arange(0, QUERIES)
    row = first + tl.minimum(local, rows - 1)
    panel = panel_step * WORDS
    low, high, wanted = _keys_to_score(chunk, row, score_all)
    first_tile, end_tile = _tile_range(tl.min(tl.where(wanted, low, panel)), tl.max(tl.where(wanted, high, 0)), KEYS)
    grouped = tl.max(needs_groups(low, high, LIST).to(tl.int32)) > 0

    row_words = workspace_row(chunk, local[:, None])
    row_weights = row_addresses(operands.weights, row)
    for tile in range(first_tile + tl.program_id(0) // query_tiles, end_tile, splits):
        first_key = panel_start + tile * KEYS
        if k_descriptor is not None:
            key_tile = k_descriptor.load([first_key, 0])
        else:
            key_tile = load_tile(tokens_of_head(operands.k, 0), first_key, keys, KEYS, DIM, WIDTH)
        scores = tl.zeros((QUERIES, KEYS), tl.float32)
        for head in range(HEADS):
            if q_descriptor is not None:
                query_tile = q_descriptor.load([first + tile_first, head * DIM])
            else:
                q = tokens_of_head(operands.q, head)
                query_tile = load_tile(q, first + tile_first, first + rows, QUERIES, DIM, WIDTH)
            dots = dot(query_tile, key_tile.T)  # comes first, so that the weight is loaded while the product runs
            weight = tl.load(row_weights + tl.cast(head, tl.int64) * operands.weights.feature_stride).to(tl.float32)
            scores += weight[:, None] * relu(dots)

        scores *= factors.scale
        if factors.k_scale is not None:
            scores *= _key_factors(factors, first_key, keys, KEYS)[None, :]
        column = tile * KEYS + tl.arange(0, KEYS)[None, :]
        scores = _as_stored(scores, column, low[:, None], high[:, None])
        tl.store(row_words + column, scores, local[:, None] < rows)
        if grouped:
            group = tile * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)[None, :]
            maxima = tl.max(scores.reshape(QUERIES, KEYS // GROUP, GROUP), 2)  # tl.max ignores NaN
            tl.store(row_words + panel + group, maxima, local[:, None] < rows)


@triton.jit(do_not_specialize=COUNTS)
def _decode_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    ranges: Ranges, keys: tl.tensor, topk: tl.tensor, rows: tl.tensor, splits: tl.tensor, score_all: tl.tensor,
    operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores one query on every `splits`-th tile of keys. The heads are the product's columns."""
    chunk = Chunk(workspace, row_step, panel_step, panel_start, first, ranges, keys, topk)
    local = tl.program_id(0) % rows
    row = (first + local).to(tl.int64)
    panel = panel_step * WORDS
    low, high, wanted = _keys_to_score(chunk, row, score_all)
    if not wanted:
        return
    groups = tl.where(needs_groups(low, high, LIST), panel, 0)  # a bound on the maxima to store: all, or none

    row_words = workspace_row(chunk, local)
    head = tl.arange(0, HEAD_TILE)
    query = load_tile(heads_of_token(operands.q, row, 0), 0, HEADS, HEAD_TILE, DIM, WIDTH)
    row_weights = row_addresses(operands.weights, row)
    weight = tl.load(row_weights + head.to(tl.int64) * operands.weights.feature_stride, head < HEADS, 0)
    first_tile, end_tile = _tile_range(low, high, KEYS)
    for tile in range(first_tile + tl.program_id(0) // rows, end_tile, splits):
        first_key = panel_start + tile * KEYS
        key_tile = load_tile(tokens_of_head(operands.k, 0), first_key, keys, KEYS, DIM, WIDTH)
        terms = weight.to(tl.float32)[None, :] * relu(dot(key_tile, query.T))
        if HEADS < HEAD_TILE:  # a padding head's zeros times an infinite key are NaN
            terms = tl.where(head[None, :] < HEADS, terms, 0.0)
        scores = tl.sum(terms, 1) * factors.scale
        if factors.k_scale is not None:
            scores *= _key_factors(factors, first_key, keys, KEYS)
        column = tile * KEYS + tl.arange(0, KEYS)
        scores = _as_stored(scores, column, low, high)
        tl.store(row_words + column, scores)
        group = tile * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)
        tl.store(row_words + panel + group, tl.max(scores.reshape(KEYS // GROUP, GROUP), 1), group < groups)


def _is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    steps = [stride * tensor.element_size() for stride in outer]
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(step > 0 and step % 16 == 0 for step in steps)


def _suits_descriptors(problem: Problem) -> bool:
    """Whether TMA can read a head of the queries, and the keys, as whole tiles."""
    q, k = problem.q, problem.k
    return q.stride(1) == q.shape[2] == padded(q.shape[2], 32) and _is_aligned(q) and _is_aligned(k)


class Scorer:
    """The launch arguments that every chunk and panel of one call share."""

    def __init__(self, problem: Problem, workspace: Workspace, tiles: configs.Tiles, descriptors: bool) -> None:
        self.problem, self.workspace, self.tiles = problem, workspace, tiles
        q, k, weights, k_scale = problem.q, problem.k, problem.weights, problem.k_scale
        _, heads, dim = q.shape
        width = padded(dim, 32 if q.element_size() == 1 else 16)
        own: tuple[object, ...]
        if tiles.queries == 1:
            kernel, own = _decode_kernel, (padded(heads),)
        elif descriptors and _suits_descriptors(problem):
            q_descriptor = TensorDescriptor.from_tensor(q.flatten(1), [tiles.queries, width])
            k_descriptor = TensorDescriptor.from_tensor(k, [tiles.keys, width])
            kernel, own = _score_kernel, (tiles.queries, q_descriptor, k_descriptor)
        else:
            kernel, own = _score_kernel, (tiles.queries, None, None)
        limit = {} if tiles.registers is None else {"maxnreg": tiles.registers}
        self.series = Series(kernel, q.device, num_warps=tiles.warps, num_stages=tiles.stages, **limit)
        operands = Operands(strided(q), strided(k), Rows(weights, *weights.stride()))
        factors = Factors(k_scale, 1 if k_scale is None else k_scale.stride(0), problem.scale)
        constants = (heads, dim, width, workspace.width, tiles.keys)
        self.arguments = (int(workspace.score_all), operands, factors, *constants, *own)

    def run(self, first: int, rows: int, panel_start: int) -> None:
        """The ranges are known only on the device, so each query tile's programs stride over its key tiles."""
        tiles, device = self.tiles, self.problem.q.device
        query_tiles = ceil_div(rows, tiles.queries)
        programs = target_of(device).processors * tiles.programs_per_processor
        splits = min(ceil_div(programs, query_tiles), self.workspace.panel // tiles.keys)
        chunk = self.workspace.chunk(self.problem, first, panel_start)
        self.series.launch(query_tiles * splits, *chunk, rows, splits, *self.arguments)
