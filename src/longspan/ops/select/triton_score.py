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
from longspan.device.maths import INFINITY, dot
from longspan.device.tiles import load_tile
from longspan.ops.select import configs
from longspan.ops.select.problem import Problem

GROUP = tl.constexpr(configs.GROUP)
COUNTS = ["first", "rows", "panel_start", "panel_step", "row_step", "keys", "topk", "splits", "score_all"]
WORDS = tl.constexpr(32)  # workspace offsets travel in this unit, which shows their alignment


class Workspace(NamedTuple):
    words: Tensor  # float32 [rows, words]
    panel: int  # keys
    width: int  # slots of a winners' list
    score_all: bool  # also the rows that are short enough to keep every key

    def geometry(self, problem: Problem, first: int, panel_start: int) -> tuple[object, ...]:
        """The arguments that place a scoring or choosing launch."""
        starts, ends = problem.starts, problem.ends
        return (
            self.words, self.words.stride(0) // WORDS.value, self.panel // WORDS.value, panel_start, first,
            starts, ends, (starts.stride(0), ends.stride(0)), problem.k.shape[0], problem.topk,
        )  # fmt: skip


@triton.jit
def row_range(
    starts: tl.tensor, ends: tl.tensor, strides: tl.tuple, row: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    row = row.to(tl.int64)
    start = tl.minimum(tl.maximum(tl.load(starts + row * strides[0]), 0), keys).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(ends + row * strides[1]), 0), keys).to(tl.int32)
    return start, tl.maximum(start, end)


@triton.jit
def within_panel(key: tl.tensor, panel_start: tl.tensor, panel: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(key - panel_start, 0), panel)


@triton.jit
def _panel_range(
    ranges: tl.tuple, row: tl.tensor, panel_start: tl.tensor, panel: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's keys within the panel, and whether they need scores."""
    starts, ends, strides, keys, topk, score_all = ranges
    start, end = row_range(starts, ends, strides, row, keys)
    low, high = within_panel(start, panel_start, panel), within_panel(end, panel_start, panel)
    return low, high, (high > low) & ((end - start > topk) | (score_all != 0))


@triton.jit
def needs_groups(low: tl.tensor, high: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    """Whether keys `low..high` are more than a program can hold at once."""
    return high - low // GROUP * GROUP > GROUP * LIST


@triton.jit
def mark_absent(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.where(present, values, float("nan"))


@triton.jit
def _ranked(scores: tl.tensor, column: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return mark_absent(tl.where(scores == scores, scores, -INFINITY), (column >= low) & (column < high))


@triton.jit
def _tile_range(low: tl.tensor, high: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tiles to score. The choice reads maxima GROUP at a time, so all of those must be written."""
    SPAN: tl.constexpr = GROUP * GROUP
    return low // SPAN * SPAN // KEYS, tl.cdiv(tl.cdiv(high, SPAN) * SPAN, KEYS)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _key_factors(
    k_scale: tl.tensor, stride: tl.tensor, first: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    key = first + tl.arange(0, KEYS)
    return tl.load(k_scale + key.to(tl.int64) * stride, key < keys, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=COUNTS)
def _score_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, range_strides: tl.tuple, keys: tl.tensor, topk: tl.tensor,
    rows: tl.tensor, splits: tl.tensor, score_all: tl.tensor,
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, k_scale: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, weight_strides: tl.tuple, k_scale_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    QUERIES: tl.constexpr, DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    """A key tile stays put while the heads stream past it, so no sum crosses threads."""
    query_tiles = tl.cdiv(rows, QUERIES)
    tile_first = (query_tiles - 1 - tl.program_id(0) % query_tiles) * QUERIES
    local = tile_first + tl.arange(0, QUERIES)
    row = first + tl.minimum(local, rows - 1)
    panel = panel_step * WORDS
    low, high, wanted = _panel_range((starts, ends, range_strides, keys, topk, score_all), row, panel_start, panel)
    first_tile, end_tile = _tile_range(tl.min(tl.where(wanted, low, panel)), tl.max(tl.where(wanted, high, 0)), KEYS)
    grouped = tl.max(needs_groups(low, high, LIST).to(tl.int32)) > 0

    row_words = workspace + local.to(tl.int64)[:, None] * row_step * WORDS
    row_weights = weights + row.to(tl.int64) * weight_strides[0]
    for tile in range(first_tile + tl.program_id(0) // query_tiles, end_tile, splits):
        first_key = panel_start + tile * KEYS
        if DESCRIPTORS:
            key_tile = k.load([first_key, 0])
        else:
            key_tile = load_tile(k, k_strides[0], k_strides[1], first_key, keys, KEYS, DIM, WIDTH)
        scores = tl.zeros((QUERIES, KEYS), tl.float32)
        for head in range(HEADS):
            wide_head = tl.cast(head, tl.int64)
            if DESCRIPTORS:
                query_tile = q.load([first + tile_first, head * DIM])
            else:
                query_tile = load_tile(
                    q + wide_head * q_strides[1], q_strides[0], q_strides[2], first + tile_first, first + rows,
                    QUERIES, DIM, WIDTH,
                )  # fmt: skip
            dots = dot(query_tile, key_tile.T)  # first, so that the weight's load runs under the product
            weight = tl.load(row_weights + wide_head * weight_strides[1]).to(tl.float32)
            scores += weight[:, None] * _relu(dots)

        scores *= scale
        if k_scale is not None:
            scores *= _key_factors(k_scale, k_scale_stride, first_key, keys, KEYS)[None, :]
        column = tile * KEYS + tl.arange(0, KEYS)[None, :]
        scores = _ranked(scores, column, low[:, None], high[:, None])
        tl.store(row_words + column, scores, local[:, None] < rows)
        if grouped:
            group = tile * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)[None, :]
            maxima = tl.max(scores.reshape(QUERIES, KEYS // GROUP, GROUP), 2)  # tl.max passes over NaN
            tl.store(row_words + panel + group, maxima, local[:, None] < rows)


@triton.jit(do_not_specialize=COUNTS)
def _decode_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, range_strides: tl.tuple, keys: tl.tensor, topk: tl.tensor,
    rows: tl.tensor, splits: tl.tensor, score_all: tl.tensor,
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, k_scale: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, weight_strides: tl.tuple, k_scale_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One query's heads stay put, as the tile's columns, while its keys stream past."""
    local = tl.program_id(0) % rows
    row = (first + local).to(tl.int64)
    panel = panel_step * WORDS
    low, high, wanted = _panel_range((starts, ends, range_strides, keys, topk, score_all), row, panel_start, panel)
    if not wanted:
        return
    groups = tl.where(needs_groups(low, high, LIST), panel, 0)  # a bound on the maxima to store: all, or none

    row_words = workspace + local.to(tl.int64) * row_step * WORDS
    head = tl.arange(0, HEAD_TILE)
    query = load_tile(q + row * q_strides[0], q_strides[1], q_strides[2], 0, HEADS, HEAD_TILE, DIM, WIDTH)
    weight = tl.load(weights + row * weight_strides[0] + head.to(tl.int64) * weight_strides[1], head < HEADS, 0)
    first_tile, end_tile = _tile_range(low, high, KEYS)
    for tile in range(first_tile + tl.program_id(0) // rows, end_tile, splits):
        first_key = panel_start + tile * KEYS
        key_tile = load_tile(k, k_strides[0], k_strides[1], first_key, keys, KEYS, DIM, WIDTH)
        terms = weight.to(tl.float32)[None, :] * _relu(dot(key_tile, query.T))
        if HEADS < HEAD_TILE:  # a padding head's zeros times an infinite key are NaN
            terms = tl.where(head[None, :] < HEADS, terms, 0.0)
        scores = tl.sum(terms, 1) * scale
        if k_scale is not None:
            scores *= _key_factors(k_scale, k_scale_stride, first_key, keys, KEYS)
        column = tile * KEYS + tl.arange(0, KEYS)
        scores = _ranked(scores, column, low, high)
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
        operands: tuple[object, object] = (q, k)
        if tiles.queries == 1:
            kernel, own = _decode_kernel, [padded(heads)]
        else:
            descriptors = descriptors and _suits_descriptors(problem)
            kernel, own = _score_kernel, [tiles.queries, descriptors]
            if descriptors:
                operands = (
                    TensorDescriptor.from_tensor(q.flatten(1), [tiles.queries, width]),
                    TensorDescriptor.from_tensor(k, [tiles.keys, width]),
                )
        limit = {} if tiles.registers is None else {"maxnreg": tiles.registers}
        self.series = Series(kernel, q.device, num_warps=tiles.warps, num_stages=tiles.stages, **limit)
        self.arguments = (
            int(workspace.score_all), *operands, weights, k_scale,
            q.stride(), k.stride(), weights.stride(), 1 if k_scale is None else k_scale.stride(0),
            problem.scale, heads, dim, width, workspace.width, tiles.keys, *own,
        )  # fmt: skip

    def run(self, first: int, rows: int, panel_start: int) -> None:
        """The ranges are known only on the device, so each query tile's programs stride over its key tiles."""
        tiles, device = self.tiles, self.problem.q.device
        query_tiles = ceil_div(rows, tiles.queries)
        programs = target_of(device).processors * tiles.programs_per_processor
        splits = min(ceil_div(programs, query_tiles), self.workspace.panel // tiles.keys)
        geometry = self.workspace.geometry(self.problem, first, panel_start)
        self.series.launch(query_tiles * splits, *geometry, rows, splits, *self.arguments)
