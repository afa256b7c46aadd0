"""The dense stage: chunks of queries x keys pass through one workspace, forward and again backward.

The workspace first holds a chunk's target. In the backward, the scores' gradient then replaces it.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.maths import INFINITY, dot, relu
from longspan.device.softmax import shift_for
from longspan.device.storage import tokens_of_head
from longspan.device.tiles import load_tile, row_addresses
from longspan.ops.indexer_loss import configs, triton_dense_gradients
from longspan.ops.indexer_loss.problem import Gradients, Problem, Results
from longspan.ops.indexer_loss.triton_divergence import (
    CROSS,
    LIFT,
    MASS,
    MAXIMUM,
    STATISTICS,
    SUM,
    cross_terms,
    finish_loss,
    load_maximum_and_sum,
    score_gradient,
)
from longspan.ops.indexer_loss.triton_target import fill_target, with_lse
from longspan.ops.indexer_loss.triton_tasks import COUNTS, Indexer, Ranges, indexer_of, panel_ranges


@triton.jit(do_not_specialize=COUNTS)
def _dense_score_kernel(
    indexer: Indexer, scale: tl.tensor, ranges: Ranges, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor,
    workspace: tl.tensor, row_stride: tl.tensor, statistics: tl.tensor, score_lse: tl.tensor, mass: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores a tile of rows on every SPLITS-th tile of the panel's keys.

    The forward adds them to `statistics`. The backward passes None for those, and the scores' gradient then replaces
    the target in the workspace.
    """
    first_row, split = (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // SPLITS) * QUERIES, tl.program_id(0) % SPLITS
    row = first_row + tl.arange(0, QUERIES)
    low, high = panel_ranges(ranges, row, rows, first_key, keys)
    row_weights = row_addresses(indexer.weights, tl.minimum(row, rows - 1))
    if statistics is not None:
        own = statistics + (row * SPLITS + split) * STATISTICS
        running_max, running_sum = load_maximum_and_sum(own, row < rows)
    else:
        row_lse, row_mass = tl.load(score_lse + row, row < rows, 0.0), tl.load(mass + row, row < rows, 0.0)

    for tile in range(tl.min(low) // KEYS + split, tl.cdiv(tl.max(high), KEYS), SPLITS):
        key_tile = load_tile(tokens_of_head(indexer.k, 0), tile * KEYS, keys, KEYS, DIM, WIDTH)
        scores = tl.zeros((QUERIES, KEYS), tl.float32)
        for head in range(HEADS):
            query_tile = load_tile(tokens_of_head(indexer.q, head), first_row, rows, QUERIES, DIM, WIDTH)
            weight = tl.load(row_weights + tl.cast(head, tl.int64) * indexer.weights.feature_stride).to(tl.float32)
            scores += weight[:, None] * relu(dot(query_tile, key_tile.T))

        slot = tile * KEYS + tl.arange(0, KEYS)[None, :]
        visible = (slot >= low[:, None]) & (slot < high[:, None])
        scores = tl.where(visible, scores * scale, -INFINITY)
        places = workspace + row[:, None] * row_stride + slot  # the workspace holds whole tiles
        # Outside a row's range the target must read as 0, and `shares` is 0 there. Using it in place of a literal 0
        # makes the compiler keep the product's layout, in which a thread holds few rows and nothing spills.
        if statistics is not None:
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            shift = shift_for(new_max)
            shares = tl.exp(scores - shift[:, None])
            target = tl.where(visible, tl.load(places), shares)
            running_sum = running_sum * tl.exp(running_max - shift) + tl.sum(shares, 1)
            running_max = new_max
            # These two sums would spill if kept in registers. Only one thread adds to each, so the order is fixed.
            tl.atomic_add(own + MASS, tl.sum(target, 1), row < rows, sem="relaxed")
            tl.atomic_add(own + CROSS, tl.sum(cross_terms(target, scores), 1), row < rows, sem="relaxed")
        else:
            shares = tl.exp(scores - row_lse[:, None])
            target = tl.where(visible, tl.load(places), shares)
            gradient = score_gradient(shares, target, row_mass[:, None], row_mass[:, None] != 0)
            tl.debug_barrier()  # in a small tile several threads read each place, and all must have done so
            tl.store(places, gradient)

    if statistics is not None:
        tl.debug_barrier()  # every thread has read the statistics that are overwritten here
        tl.store(own + MAXIMUM, running_max, row < rows)
        tl.store(own + SUM, running_sum, row < rows)


def _even_step(total: int, most: int) -> int:
    """A step that cuts `total` into nearly equal pieces: a multiple of ALIGNMENT, and at most `most` if one is."""
    units = ceil_div(total, configs.ALIGNMENT)
    return ceil_div(units, ceil_div(units, max(most // configs.ALIGNMENT, 1))) * configs.ALIGNMENT


class Chunks:
    """Cuts a call into chunks of rows and panels of keys.

    Ranks sum their targets piece by piece, so the cuts must not depend on attention's head count, which may differ.
    """

    def __init__(self, problem: Problem) -> None:
        index_q = problem.index_q
        tokens, heads, dim = index_q.shape
        self.problem = problem
        self.config = configs.config_for(target_of(index_q.device).architecture, index_q.element_size(), dim)
        panel = _even_step(len(problem.index_k), configs.PANEL)
        # The backward also keeps a row's gradients in float32.
        row_bytes = 4 * panel + 4 * heads * (dim + 4)
        step = _even_step(tokens, configs.WORKSPACE_BYTES // row_bytes)
        self.workspace = index_q.new_empty((step, panel), dtype=torch.float32)
        self.rows = [slice(first, first + step) for first in range(0, tokens, step)]

    def panels(self, rows: slice) -> Iterator[tuple[slice, Problem]]:
        """Each panel's keys and its part of the problem, with its target in the workspace."""
        problem, panel = self.problem, self.workspace.shape[1]
        names = ("index_q", "weights", "q", "starts", "ends", "lse")
        chunk = problem._replace(**{name: getattr(problem, name)[rows] for name in names})
        for first in range(0, len(problem.index_k), panel):
            keys = slice(first, first + panel)
            part = chunk._replace(index_k=problem.index_k[keys])
            if problem.pool_starts is None:
                part = part._replace(kv=problem.kv[keys])
            else:
                part = part._replace(pool_starts=problem.pool_starts[keys])
            fill_target(part, self.workspace[: len(part.q)], first)
            yield keys, part

    def score(
        self, part: Problem, first_key: int, statistics: Tensor | None, score_lse: Tensor | None, mass: Tensor | None
    ) -> None:
        q, tiles = part.index_q, self.config.dense_scores
        rows, heads, dim = q.shape
        launch(
            _dense_score_kernel, ceil_div(rows, tiles.rows) * tiles.splits, q.device,
            indexer_of(part), part.index_scale, Ranges(part.starts, part.ends), rows, first_key, len(part.index_k),
            self.workspace, self.workspace.stride(0), statistics, score_lse, mass,
            heads, dim, padded(dim), tiles.rows, tiles.keys, tiles.splits, **tiles.options,
        )  # fmt: skip


def forward(problem: Problem, results: Results) -> None:
    chunks = Chunks(with_lse(problem, results.lse))
    statistics = results.loss.new_zeros(len(problem.q), chunks.config.dense_scores.splits, STATISTICS.value)
    for rows in chunks.rows:
        for keys, part in chunks.panels(rows):
            chunks.score(part, keys.start, statistics[rows], None, None)
    finish_loss(statistics, results)


def backward(problem: Problem, upstream: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor) -> Gradients:
    """`upstream` includes `index_scale`. Every sum has one owner, so the gradients always repeat bitwise."""
    index_q, index_k, weights = problem.index_q, problem.index_k, problem.weights
    grad_q, grad_weights = index_q.new_empty(index_q.shape), weights.new_empty(weights.shape)
    teams = max(min(configs.KEY_SUM_BYTES // (4 * index_k.numel()), index_q.shape[1] // configs.TEAM_HEADS), 1)
    grad_k = index_k.new_zeros(teams, *index_k.shape, dtype=torch.float32)
    # A non-finite value reaches its own rows through the scores. The products below take copies
    # without such values, or it would reach the other rows of a tile as 0 * NaN.
    factors = weights.float().nan_to_num(0, 0, 0).mul_(upstream[:, None])
    peak = torch.linalg.vector_norm(factors, torch.inf).clamp_(min=torch.finfo(torch.float32).tiny)
    chunks = Chunks(problem)
    for rows in chunks.rows:
        queries = torch.nan_to_num(index_q[rows], 0, 0, 0, out=grad_q[rows])  # borrowed until the result is ready
        sums = triton_dense_gradients.Sums(queries, factors[rows] / peak, chunks.workspace, chunks.config)
        for keys, part in chunks.panels(rows):
            chunks.score(part, keys.start, None, score_lse[rows], mass[rows])
            sums.add_panel(part, keys.start, grad_k[:, keys])
        grad_q[rows] = sums.queries.mul_(factors[rows, :, None] / LIFT.value)
        grad_weights[rows] = sums.weights.mul_(upstream[rows, None] / LIFT.value)
        del sums  # before the next chunk allocates its own
    grad_k = grad_k.sum(0) if teams > 1 else grad_k[0]
    return grad_q, grad_k.mul_(peak / LIFT.value).to(index_k.dtype), grad_weights
