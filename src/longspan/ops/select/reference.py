"""The selector in PyTorch: a chunk of queries walks the keys in blocks and keeps its best so far."""

import torch
from torch import Tensor

from longspan.core.chunks import chunks_of_ranges
from longspan.core.pages import read_tokens
from longspan.core.precision import compute_dtype, exact_matmul
from longspan.ops.select.problem import Problem

KEY_BLOCK = 2048
MOST_ROWS = 512  # more would take memory and save no time
_SORT_BYTES = 72  # per candidate: its score and id, their copies and the sort's own buffers


def _of_keys(problem: Problem, tensor: Tensor, keys: slice, dtype: torch.dtype) -> Tensor:
    if problem.table is not None:
        return read_tokens(tensor, problem.table.view(-1), keys, dtype)
    return tensor[keys].to(dtype, copy=problem.batch_invariant, memory_format=torch.contiguous_format)


def _scores(problem: Problem, rows: Tensor, keys: slice) -> Tensor:
    dtype = compute_dtype(problem.q.dtype)
    k = _of_keys(problem, problem.k, keys, dtype)
    scores = k.new_zeros(len(rows), len(k))
    for head in range(problem.q.shape[1]):
        dots = exact_matmul(problem.q[rows, head].to(dtype), k.T)
        scores += dots.relu_().mul_(problem.weights[rows, head, None].to(dtype))
    scores *= problem.scale  # last, so that sums which tie exactly still tie
    if problem.k_scale is not None:
        scores *= _of_keys(problem, problem.k_scale, keys, dtype)
    return scores


def _best(scores: Tensor, ids: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """The `topk` best candidates in their given order, then padding (id -1)."""
    # An ascending stable sort of the negated scores puts lower ids first, and NaN, our padding, last.
    cost = (0.0 - scores).masked_fill_(scores.isnan(), torch.inf).masked_fill_(ids < 0, torch.nan)
    places = cost.argsort(dim=1, stable=True)[:, :topk]
    in_order = (places + (ids.gather(1, places) < 0) * ids.shape[1]).sort(dim=1).values % ids.shape[1]
    return scores.gather(1, in_order), ids.gather(1, in_order)


def _slots_of(table: Tensor, pages: Tensor, ids: Tensor) -> Tensor:
    size = pages.shape[1]
    page = table.view(-1)[ids // size]
    return (page * size + ids % size).masked_fill_((ids < 0) | (page < 0), -1)


def select(problem: Problem, ids: Tensor, scores: Tensor | None) -> None:
    dim, keys = problem.q.shape[2], problem.keys
    block, kept = min(problem.longest, KEY_BLOCK), min(problem.longest, problem.topk)
    # An element of q or k takes 12 bytes: 4 as float32, and 8 if `exact_matmul` copies it to float64.
    step = problem.chunk_rows(_SORT_BYTES * (block + kept) + 12 * dim + 64, block * (12 * dim + 32) + 2**14)
    step = 1 if problem.batch_invariant else min(step, MOST_ROWS)

    ids.fill_(-1)
    if scores is not None:
        scores.fill_(-torch.inf)
    for rows, span in chunks_of_ranges(problem.starts, problem.ends, keys, step):
        starts, ends = problem.starts[rows, None], problem.ends[rows, None]
        best_ids = ids.new_empty((len(rows), 0))
        best_scores = best_ids.to(compute_dtype(problem.q.dtype))
        for start in range(span.start, span.stop, block):
            end = min(start + block, span.stop)
            key = torch.arange(start, end, dtype=torch.int32, device=ids.device)
            best_scores, best_ids = _best(
                torch.cat([best_scores, _scores(problem, rows, slice(start, end))], 1),
                torch.cat([best_ids, torch.where((key >= starts) & (key < ends), key, -1)], 1),
                kept,
            )
        found = best_ids.shape[1]
        ids[rows, 0, :found] = best_ids if problem.table is None else _slots_of(problem.table, problem.k, best_ids)
        if scores is not None:
            scores[rows, 0, :found] = best_scores.masked_fill_(best_scores.isnan() | (best_ids < 0), -torch.inf)
