"""Range plans: a mask given as pairs of ranges, turned into the tiles that kernels walk.

The row axis is cut at every range's ends into segments, whose rows all see the same columns. Those
columns are merged into maximal intervals, and the intervals are cut into entries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS
from longspan.core.checks import INDICES, check_int, check_tensor

TILE = 128  # the most rows in a task, and the most columns in an entry


class Schedule(NamedTuple):
    """Tasks cover every row once. A task's columns are `entries[begin:end]`, the whole ones before `whole_end`."""

    tasks: Tensor  # int32 [N, 5]: first row, row count, begin, whole_end, end
    entries: Tensor  # int32 [M, 2]: first column, column count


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
        by_query, by_key = _schedule(queries, keys, query_len), _schedule(keys, queries, key_len)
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


class _Intervals(NamedTuple):
    """Half-open intervals of columns, each on some owner's list."""

    owner: Tensor
    start: Tensor
    end: Tensor

    def where(self, chosen: Tensor) -> "_Intervals":
        places = chosen.nonzero()[:, 0]
        return _Intervals(*(field[places] for field in self))


def _offsets(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _enumerated(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every (i, j) with j < counts[i], in order."""
    total = int(counts.sum())
    if total >= 2**31:
        raise ValueError(f"q_ranges and k_ranges must make fewer than 2^31 tiles, got {total}")
    outer = torch.repeat_interleave(counts, output_size=total)
    return outer, torch.arange(total) - _offsets(counts)[outer]


def _union(*parts: _Intervals) -> _Intervals:
    """Each owner's maximal intervals, sorted. Owners are laid end to end on one line, too far apart to touch."""
    owner, start, end = (torch.cat(fields) for fields in zip(*parts, strict=True))
    low, order = (owner * MAX_TOKENS + start).sort()
    high = (owner * MAX_TOKENS + end)[order].cummax(0).values
    opens = low > high.roll(1)
    opens[:1] = True
    low, high = low[opens], high[opens.roll(-1)]
    return _Intervals(low // MAX_TOKENS, low % MAX_TOKENS, high % MAX_TOKENS)


def _columns_by_segment(low: Tensor, high: Tensor, start: Tensor, end: Tensor) -> _Intervals:
    """Each segment's union, where segments `low..high` see columns `start..end`.

    Listing every pair under each of its segments is quadratic for nested ranges. Here a pair goes to at
    most two nodes a level of a binary tree over the segments, and lists merge on their way down.
    """
    if len(low) == 0:
        return _Intervals(low, start, end)
    left, right = _Intervals(low, start, end).where(low % 2 == 1), _Intervals(high - 1, start, end).where(high % 2 == 1)
    low, high = (low + 1) // 2, high // 2
    rising = (low < high).nonzero()[:, 0]
    parents = _columns_by_segment(low[rising], high[rising], start[rising], end[rising])
    return _union(left, right, *(parents._replace(owner=2 * parents.owner + child) for child in (0, 1)))


def _join_equal_neighbours(cuts: Tensor, lists: _Intervals) -> tuple[Tensor, _Intervals]:
    counts = torch.bincount(lists.owner, minlength=len(cuts) - 1)
    twin = torch.arange(len(lists.owner)) - counts[lists.owner]  # the same place in an equally long list before
    kept = counts != counts.roll(1)
    kept[:1] = True
    kept[lists.owner[(lists.start != lists.start[twin]) | (lists.end != lists.end[twin])]] = True
    lists = lists.where(kept[lists.owner])
    return torch.cat([cuts[:-1][kept], cuts[-1:]]), lists._replace(owner=kept.cumsum(0)[lists.owner] - 1)


def _listed_entries(lists: _Intervals, segments: int) -> tuple[Tensor, Tensor]:
    """Entries of their own for each segment, and its (begin, whole_end, end) among them."""
    length = lists.end - lists.start
    interval, step = _enumerated((length + TILE - 1) // TILE)
    first = lists.start[interval] + step * TILE
    count = (lists.end[interval] - first).clamp(max=TILE)
    kind = 2 * lists.owner[interval] + (count < TILE)
    whole, partial = torch.bincount(kind, minlength=2 * segments).view(segments, 2).unbind(1)
    begin = _offsets(whole + partial)
    entries = torch.stack([first, count], 1)[kind.argsort(stable=True)]
    return entries, torch.stack([begin, begin + whole, begin + whole + partial], 1)


def _chained_entries(lists: _Intervals) -> tuple[Tensor, Tensor]:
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
    link, step = _enumerated(sizes)
    far = tail[link] + (longest[link] - step) * TILE  # from the anchor to the entry's far side
    count = far.clamp(max=TILE)
    first = anchor[link] + (far - count if share_starts else -far)
    whole_end = (_offsets(sizes) + longest)[chain]
    return torch.stack([first, count], 1), torch.stack([whole_end - whole, whole_end, whole_end + (remainder > 0)], 1)


def _schedule(rows: Tensor, columns: Tensor, row_len: int) -> Schedule:
    cuts = torch.cat([rows.flatten(), torch.tensor([0, row_len])]).unique()
    low, high = torch.searchsorted(cuts, rows.contiguous())
    cuts, lists = _join_equal_neighbours(cuts, _columns_by_segment(low, high, columns[0], columns[1]))

    alone = torch.bincount(lists.owner)[lists.owner] == 1
    listed, spans = _listed_entries(lists.where(~alone), len(cuts) - 1)
    chained, chained_spans = _chained_entries(lists.where(alone))
    spans[lists.owner[alone]] = chained_spans + len(listed)

    segment, step = _enumerated((cuts.diff() + TILE - 1) // TILE)
    first = cuts[segment] + step * TILE
    tasks = torch.column_stack([first, (cuts[segment + 1] - first).clamp(max=TILE), spans[segment]])
    # A long task that starts late would finish alone. The others stay in row order, which shares cached keys.
    work = tasks[:, 4] - tasks[:, 2]
    order = torch.where(work > 2 * work.double().mean(), -work, 0).argsort(stable=True)
    return Schedule(tasks[order].int(), torch.cat([listed, chained]).int())
