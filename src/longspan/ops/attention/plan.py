"""Range plans: a mask given as pairs of ranges, turned into the tiles that kernels walk.

`segments.py` finds the runs of rows that see the same columns. Here their rows are cut into tasks, and their
intervals of columns into entries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS
from longspan.core.checks import INDICES, check_int, check_tensor
from longspan.ops.attention.segments import Intervals, enumerated, first_places, segments_of

TILE = 128  # the most rows in a task, and the most columns in an entry
SHORTEST_PIECE = 8  # entries


class Schedule(NamedTuple):
    """Tasks cover every row once. A task's columns are `entries[begin:end]`, the whole ones before `whole_end`."""

    tasks: Tensor  # int32 [N, 5]: first row, row count, begin, whole_end, end
    entries: Tensor  # int32 [M, 2]: first column, column count


class Uneven(Schedule):
    """A schedule with a few tasks far longer than the rest.

    `pieces` is no item, since callers unpack a schedule as a pair. A copy that loses them is only slower.
    """

    pieces: Tensor  # `tasks`, with the long ones cut up


def pieces_of(schedule: Schedule) -> Tensor | None:
    return getattr(schedule, "pieces", None)


def _with_pieces(schedule: Schedule, pieces: Tensor | None) -> Schedule:
    if pieces is None:
        return schedule
    uneven = Uneven(*schedule)
    uneven.pieces = pieces.to(schedule.tasks.device)
    return uneven


class RangePlan(NamedTuple):
    """What `plan_ranges` returns. Kernels trust its tensors, so they are not to be edited."""

    by_query: Schedule  # rows are queries, columns are keys
    by_key: Schedule  # the transpose
    query_len: int
    key_len: int

    def to(self, device: torch.device | str) -> "RangePlan":
        """The same plan on another device."""
        with torch.inference_mode(False):
            by_query, by_key = (Schedule(tasks.to(device), entries.to(device)) for tasks, entries in self[:2])
            by_key = _with_pieces(by_key, pieces_of(self.by_key))
        return RangePlan(by_query, by_key, self.query_len, self.key_len)


def plan_ranges(q_ranges: Tensor, k_ranges: Tensor, query_len: int, key_len: int) -> RangePlan:
    """Prepare a mask for `range_attention`. It waits on the host, so build it once for all layers.

    Args:
        q_ranges: `[n, 2]` half-open ranges of queries, in any order and alignment.
        k_ranges: `[n, 2]`, the keys that each of those sees. A key listed twice counts once.
        query_len: the tokens in `q`.
        key_len: the tokens in `k` and `v`.

    Returns:
        The plan, on the ranges' device.
    """
    check_tensor("q_ranges", q_ranges, ("pairs", 2), INDICES)
    check_tensor("k_ranges", k_ranges, (q_ranges.shape[0], 2), INDICES, q_ranges.device)
    query_len, key_len = check_int("query_len", query_len, 0), check_int("key_len", key_len, 0)
    queries = _checked_ranges("q_ranges", q_ranges, "query_len", query_len)
    keys = _checked_ranges("k_ranges", k_ranges, "key_len", key_len)
    used = (queries[0] < queries[1]) & (keys[0] < keys[1])
    queries, keys = queries[:, used], keys[:, used]
    with torch.device("cpu"), torch.inference_mode(False):  # a plan made while validating may serve training too
        by_query, by_key = _schedule(queries, keys, query_len), _schedule(keys, queries, key_len, descending=True)
        by_key = _with_pieces(by_key, _in_pieces(by_key.tasks))
    return RangePlan(by_query, by_key, query_len, key_len).to(q_ranges.device)


def _checked_ranges(name: str, ranges: Tensor, length_name: str, length: int) -> Tensor:
    """int64 [(start, end), n] on the host."""
    if length >= MAX_TOKENS:
        raise ValueError(f"{length_name} must be below {MAX_TOKENS}, got {length}")
    bounds = ranges.to("cpu", torch.int64).T.contiguous()
    wrong = (bounds[0] < 0) | (bounds[0] > bounds[1]) | (bounds[1] > length)
    if wrong.any():
        place = int(wrong.nonzero()[0])
        start, end = bounds[:, place].tolist()
        fault = "is reversed" if start > end else "is out of bounds"
        raise ValueError(f"{name} must rise within 0..{length}, but {name}[{place}] = [{start}, {end}] {fault}")
    return bounds


def _listed_entries(lists: Intervals, segments: int, descending: bool) -> tuple[Tensor, Tensor]:
    """Entries of their own for each segment, and its (begin, whole_end, end) among them."""
    length = lists.end - lists.start
    interval, step = enumerated((length + TILE - 1) // TILE)
    first = lists.start[interval] + step * TILE
    count = (lists.end[interval] - first).clamp(max=TILE)
    kind = 2 * lists.owner[interval] + (count < TILE)
    whole, partial = torch.bincount(kind, minlength=2 * segments).view(segments, 2).unbind(1)
    begin = first_places(whole + partial)
    order = (-kind).argsort(stable=True).flip(0) if descending else kind.argsort(stable=True)
    return torch.stack([first, count], 1)[order], torch.stack([begin, begin + whole, begin + whole + partial], 1)


def _chained_entries(lists: Intervals) -> tuple[Tensor, Tensor]:
    """Entries for segments that see one interval each, and each interval's (begin, whole_end, end).

    Intervals with a common start or end, and the same length modulo TILE, read tails of one chain: whole
    entries that run towards the common point, then the remainder. That keeps causal masks linear in size.
    """
    whole, remainder = (lists.end - lists.start) // TILE, (lists.end - lists.start) % TILE

    def chains(anchor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        names, chain = (anchor * TILE + remainder).unique(return_inverse=True)
        return names, chain, torch.zeros_like(names).scatter_reduce(0, chain, whole, "amax")

    by_start, by_end = chains(lists.start), chains(lists.end)
    share_starts = bool(by_start[2].sum() < by_end[2].sum())
    names, chain, longest = by_start if share_starts else by_end
    anchor, tail = names // TILE, names % TILE
    sizes = longest + (tail > 0)
    link, step = enumerated(sizes)
    far = tail[link] + (longest[link] - step) * TILE  # from the anchor to the entry's far side
    count = far.clamp(max=TILE)
    first = anchor[link] + (far - count if share_starts else -far)
    whole_end = (first_places(sizes) + longest)[chain]
    return torch.stack([first, count], 1), torch.stack([whole_end - whole, whole_end, whole_end + (remainder > 0)], 1)


def _schedule(rows: Tensor, columns: Tensor, row_len: int, descending: bool = False) -> Schedule:
    """`descending` is for the Hopper backward, which takes a task's last entry first.

    In a local mask, the next task starts later and its columns lie further on. If both walk up their columns, those two
    shifts partly cancel, and it finds them still in L2.
    """
    cuts, lists = segments_of(rows, columns, row_len)
    alone = torch.bincount(lists.owner)[lists.owner] == 1
    listed, spans = _listed_entries(lists.where(~alone), len(cuts) - 1, descending)
    chained, chained_spans = _chained_entries(lists.where(alone))
    spans[lists.owner[alone]] = chained_spans + len(listed)

    segment, step = enumerated((cuts.diff() + TILE - 1) // TILE)
    first = cuts[segment] + step * TILE
    tasks = torch.column_stack([first, (cuts[segment + 1] - first).clamp(max=TILE), spans[segment]])
    # A long task that starts late would finish alone. The others stay in row order, which shares cached keys.
    work = tasks[:, 4] - tasks[:, 2]
    order = torch.where(work > 2 * work.double().mean(), -work, 0).argsort(stable=True)
    return Schedule(tasks[order].int(), torch.cat([listed, chained]).int())


def _in_pieces(tasks: Tensor) -> Tensor | None:
    """Keys that all queries see make a task that would still be running long after the others."""
    work = (tasks[:, 4] - tasks[:, 2]).long()
    size = max(2 * int(work.sum()) // max(len(tasks), 1), SHORTEST_PIECE)
    if not (work > 2 * size).any():
        return None
    task, step = enumerated(((work + size - 1) // size).clamp(min=1))
    first, count, begin, whole_end, end = tasks[task].long().T
    begin, end = begin + step * size, end.clamp(max=begin + (step + 1) * size)
    return torch.stack([first, count, begin, whole_end.clamp(begin, end), end], 1).int()
