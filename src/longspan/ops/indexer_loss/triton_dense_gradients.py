"""From a chunk of the scores' gradient to the gradients of the dense stage's operands.

The workspace is meaningful only within each row's range. Operands are contiguous and finite.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.maths import dot
from longspan.device.tiles import Rows, load_tile, store_tile
from longspan.device.visits import SCAN
from longspan.ops.indexer_loss.configs import Config
from longspan.ops.indexer_loss.problem import Problem
from longspan.ops.indexer_loss.triton_tasks import COUNTS, Ranges, panel_ranges


@triton.jit(do_not_specialize=COUNTS)
def _query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, workspace: tl.tensor, row_stride: tl.tensor,
    ranges: Ranges, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor,
    query_sums: tl.tensor, weight_sums: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a tile of queries through its keys. Its neighbours read the same workspace rows."""
    first_row, head = (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // HEADS) * QUERIES, tl.program_id(0) % HEADS
    row = first_row + tl.arange(0, QUERIES)
    low, high = panel_ranges(ranges, row, rows, first_key, keys)
    if tl.max(high) == 0:
        return
    query_tile = load_tile(Rows(q + head * DIM, HEADS * DIM, 1), first_row, rows, QUERIES, DIM, WIDTH)
    total = load_tile(Rows(query_sums + head * DIM, HEADS * DIM, 1), first_row, rows, QUERIES, DIM, WIDTH)
    weight_total = tl.load(weight_sums + row * HEADS + head, row < rows, 0.0)
    for tile in tl.range(tl.min(low) // KEYS, tl.cdiv(tl.max(high), KEYS), num_stages=STAGES):
        slot = tile * KEYS + tl.arange(0, KEYS)[None, :]
        key_tile = load_tile(Rows(k, DIM, 1), tile * KEYS, keys, KEYS, DIM, WIDTH)
        gradient = tl.load(workspace + row[:, None] * row_stride + slot)
        dots = dot(query_tile, key_tile.T)
        gradient = tl.where((slot >= low[:, None]) & (slot < high[:, None]) & (dots > 0), gradient, 0.0)
        weight_total += tl.sum(gradient * dots, 1)
        total = dot(gradient.to(key_tile.dtype), key_tile, total)
    tl.debug_barrier()  # in a small tile several threads read each sum, and all must have done so
    store_tile(query_sums + head * DIM, HEADS * DIM, first_row, rows, total, DIM)
    tl.store(weight_sums + row * HEADS + head, weight_total, row < rows)


@triton.jit
def _readers(
    ranges: Ranges, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor, first_slot: tl.tensor, end_slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row that sees any of these slots, and one past the last, or 0."""
    first, end = rows, 0
    for start in range(0, rows, SCAN):
        row = start + tl.arange(0, SCAN)
        low, high = panel_ranges(ranges, row, rows, first_key, keys)
        sees = (low < end_slot) & (high > first_slot)
        first, end = tl.minimum(first, tl.min(tl.where(sees, row, rows))), tl.maximum(end, tl.max((row + 1) * sees))
    return first, end


@triton.jit(do_not_specialize=[*COUNTS, "teams"])
def _key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, workspace: tl.tensor, row_stride: tl.tensor,
    ranges: Ranges, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor,
    factors: tl.tensor, factor_stride: tl.tensor, key_sums: tl.tensor, team_stride: tl.tensor, teams: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds one tile of keys, and loops over one *team* of the heads of the queries that see it."""
    first_slot, team = tl.program_id(0) // teams * KEYS, tl.program_id(0) % teams
    slot = first_slot + tl.arange(0, KEYS)[:, None]
    first_reader, end_reader = _readers(ranges, rows, first_key, keys, first_slot, first_slot + KEYS)
    if end_reader == 0:
        return
    key_tile = load_tile(Rows(k, DIM, 1), first_slot, keys, KEYS, DIM, WIDTH)
    total = tl.zeros((KEYS, WIDTH), tl.float32)
    for row_tile in range(first_reader // QUERIES, tl.cdiv(end_reader, QUERIES)):
        first_row = row_tile * QUERIES
        row = first_row + tl.arange(0, QUERIES)
        low, high = panel_ranges(ranges, row, rows, first_key, keys)
        if tl.max(((low < first_slot + KEYS) & (high > first_slot)).to(tl.int32)) > 0:
            gradient = tl.load(workspace + row[None, :] * row_stride + slot)
            gradient = tl.where((slot >= low[None, :]) & (slot < high[None, :]), gradient, 0.0)
            for head in tl.range(team * HEADS // teams, (team + 1) * HEADS // teams, num_stages=STAGES):
                query_tile = load_tile(Rows(q + head * DIM, HEADS * DIM, 1), first_row, rows, QUERIES, DIM, WIDTH)
                factor = tl.load(factors + head * factor_stride + row)
                grad_dots = tl.where(dot(key_tile, query_tile.T) > 0, gradient, 0.0) * factor[None, :]
                total = dot(grad_dots.to(query_tile.dtype), query_tile, total)
    key_sums += team * team_stride
    total += load_tile(Rows(key_sums, DIM, 1), first_slot, keys, KEYS, DIM, WIDTH)
    tl.debug_barrier()  # in a small tile several threads read each sum, and all must have done so
    store_tile(key_sums, DIM, first_slot, keys, total, DIM)


class Sums:
    """The float32 sums of one chunk of queries, over its panels.

    `factors` [rows, heads] are the heads' weights times the upstream gradient, scaled to at most 1 in magnitude. The
    keys' sums run over rows, so the kernel applies them there. The caller scales `queries` and `weights` afterwards.
    """

    def __init__(self, index_q: Tensor, factors: Tensor, workspace: Tensor, config: Config) -> None:
        self.index_q, self.workspace, self.config = index_q, workspace, config
        self.queries, self.weights = factors.new_zeros(index_q.shape), factors.new_zeros(factors.shape)
        self.factors = factors.new_zeros((factors.shape[1], len(workspace)))
        self.factors[:, : len(factors)] = factors.T

    def add_panel(self, part: Problem, first_key: int, key_sums: Tensor) -> None:
        """`key_sums` is [teams, keys, dim]."""
        rows, heads, dim = self.index_q.shape
        k = torch.nan_to_num(part.index_k, 0, 0, 0).contiguous()
        ranges = Ranges(part.starts, part.ends)
        shared = (self.index_q, k, self.workspace, self.workspace.stride(0), ranges, rows, first_key, len(k))
        tiles = self.config.query_gradient
        launch(
            _query_gradient_kernel, ceil_div(rows, tiles.rows) * heads, k.device, *shared, self.queries, self.weights,
            heads, dim, padded(dim), tiles.rows, tiles.keys, tiles.stages, **tiles.options,
        )  # fmt: skip
        tiles = self.config.key_gradient
        launch(
            _key_gradient_kernel, ceil_div(len(k), tiles.keys) * len(key_sums), k.device,
            *shared, self.factors, self.factors.stride(0), key_sums, key_sums.stride(0), len(key_sums),
            heads, dim, padded(dim), tiles.rows, tiles.keys, tiles.stages, **tiles.options,
        )  # fmt: skip
