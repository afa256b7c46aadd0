"""A union of rectangles as segments: the longest runs of rows that see the same columns, with those columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS


class Intervals(NamedTuple):
    """Half-open intervals, each on some owner's list."""

    owner: Tensor
    start: Tensor
    end: Tensor

    def where(self, chosen: Tensor) -> "Intervals":
        return self.at(chosen.nonzero()[:, 0])

    def at(self, places: Tensor) -> "Intervals":
        return Intervals(*(field[places] for field in self))

    def on_one_line(self) -> tuple[Tensor, Tensor]:
        """Starts and ends with the owners laid end to end, too far apart to touch."""
        return self.owner * MAX_TOKENS + self.start, self.owner * MAX_TOKENS + self.end


def first_places(counts: Tensor) -> Tensor:
    """Where each of some lists begins, when they are laid end to end."""
    return counts.cumsum(0) - counts


def enumerated(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every (i, j) with j < counts[i], in order."""
    total = int(counts.sum())
    if total >= 2**31:
        raise ValueError(f"q_ranges and k_ranges must make fewer than 2^31 tiles, got {total}")
    outer = torch.repeat_interleave(counts, output_size=total)
    return outer, torch.arange(total) - first_places(counts)[outer]


def _concatenated(*parts: Intervals) -> Intervals:
    return Intervals(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


def _union(*parts: Intervals) -> Intervals:
    """Each owner's maximal intervals, sorted."""
    low, high = _concatenated(*parts).on_one_line()
    low, order = low.sort()
    high = high[order].cummax(0).values
    opens = low > high.roll(1)
    opens[:1] = True
    low, high = low[opens], high[opens.roll(-1)]
    return Intervals(low // MAX_TOKENS, low % MAX_TOKENS, high % MAX_TOKENS)


def _copied(lists: Intervals, begin: Tensor, end: Tensor, owner: Tensor) -> Intervals:
    """`lists[begin[i]:end[i]]` for each i, handed to `owner[i]`."""
    run, step = enumerated((end - begin).clamp(min=0))
    return lists.at(begin[run] + step)._replace(owner=owner[run])


def _extended(lists: Intervals, list_of: Tensor, extra: Intervals) -> tuple[Intervals, Tensor]:
    """Add `extra`, whose owners are nodes, to the nodes' lists. Returns all lists, and each node's.

    A node gets a list of its own only if it gains a column, and copies none of the old intervals that it covers.
    """
    starts, ends = lists.on_one_line()
    low, high = extra._replace(owner=list_of[extra.owner]).on_one_line()
    # An interval is inside an old one if more of those start by its start than end before its end.
    gains = torch.searchsorted(starts, low, right=True) <= torch.searchsorted(ends, high)
    extra, low, high = extra.where(gains), low[gains], high[gains]
    nodes, node, counts = extra.owner.unique_consecutive(return_inverse=True, return_counts=True)
    old = list_of[nodes]

    # The old intervals to keep are those before each extra one, back to the one before it, and those after the last.
    covered_from, covered_to = torch.searchsorted(starts, low), torch.searchsorted(ends, high, right=True)
    begin, first = covered_to.roll(1), first_places(counts)
    begin[first] = torch.searchsorted(starts, old * MAX_TOKENS)
    end = torch.searchsorted(starts, (old + 1) * MAX_TOKENS)
    new = torch.arange(len(nodes)) + list_of.max() + 1
    before = _copied(lists, begin, covered_from, new[node])
    after = _copied(lists, covered_to[first + counts - 1], end, new)
    return _concatenated(lists, _union(before, extra._replace(owner=new[node]), after)), list_of.index_put(
        (nodes,), new
    )


def _lists_by_node(low: Tensor, high: Tensor, start: Tensor, end: Tensor, nodes: int) -> tuple[Intervals, Tensor]:
    """Lists of columns, and each node's among them, where nodes `low..high` see columns `start..end`.

    Listing every pair under each of its nodes is quadratic for nested ranges. Here the nodes are a level of a binary
    tree. A pair goes to at most two nodes a level, and children start from their parent's list.
    """
    if len(low) == 0:
        return Intervals(low, start, end), torch.zeros(nodes, dtype=torch.int64)
    left, right = Intervals(low, start, end).where(low % 2 == 1), Intervals(high - 1, start, end).where(high % 2 == 1)
    low, high = (low + 1) // 2, high // 2
    rising = (low < high).nonzero()[:, 0]
    lists, list_of = _lists_by_node(low[rising], high[rising], start[rising], end[rising], (nodes + 1) // 2)
    return _extended(lists, list_of.repeat_interleave(2)[:nodes], _union(left, right))


def _join_equal_neighbours(cuts: Tensor, lists: Intervals) -> tuple[Tensor, Intervals]:
    counts = torch.bincount(lists.owner, minlength=len(cuts) - 1)
    twin = torch.arange(len(lists.owner)) - counts[lists.owner]  # the same place in an equally long list before
    kept = counts != counts.roll(1)
    kept[:1] = True
    kept[lists.owner[(lists.start != lists.start[twin]) | (lists.end != lists.end[twin])]] = True
    lists = lists.where(kept[lists.owner])
    return torch.cat([cuts[:-1][kept], cuts[-1:]]), lists._replace(owner=kept.cumsum(0)[lists.owner] - 1)


def segments_of(rows: Tensor, columns: Tensor, row_len: int) -> tuple[Tensor, Intervals]:
    """The segments' bounds, and each one's maximal intervals of columns, sorted.

    `rows` and `columns` are `[(start, end), n]`, and none of their ranges is empty.
    """
    # Pairs that repeat a range of columns on touching rows become one.
    names, name = (columns[0] * MAX_TOKENS + columns[1]).unique(return_inverse=True)
    name, first_row, end_row = _union(Intervals(name, rows[0], rows[1]))
    start, end = names[name] // MAX_TOKENS, names[name] % MAX_TOKENS

    cuts = torch.cat([first_row, end_row, torch.tensor([0, row_len])]).unique()
    low, high = torch.searchsorted(cuts, first_row), torch.searchsorted(cuts, end_row)
    lists, list_of = _lists_by_node(low, high, start, end, len(cuts) - 1)

    list_of, counts = list_of.unique_consecutive(return_counts=True)
    cuts = torch.cat([cuts[first_places(counts)], cuts[-1:]])
    begin, stop = torch.searchsorted(lists.owner, list_of), torch.searchsorted(lists.owner, list_of, right=True)
    return _join_equal_neighbours(cuts, _copied(lists, begin, stop, torch.arange(len(list_of))))
