"""Which rank holds which tokens. This is arithmetic alone, and needs no process group."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from longspan.core.offsets import upload

LONGEST_RUN, SHORTEST_RUN = 1024, 64  # tokens; the shortest is one query tile of the selector
FEWEST_RUNS = 4  # for each rank; an input too short for that gets shorter runs
TOLERANCE = 0.02  # runs stop getting shorter once every rank is this close to the mean


class Layout:
    """Each rank's runs of consecutive tokens, in ascending order. Index tensors are built once per device."""

    def __init__(self, runs: Sequence[Sequence[range]]) -> None:
        self.runs = runs
        self.sizes = tuple(sum(map(len, own)) for own in runs)
        self.total, self.ranks, self.largest = sum(self.sizes), len(runs), max(self.sizes)
        self.in_order = all(a.stop == b.start for a, b in itertools.pairwise(itertools.chain(*runs)))
        self._positions: dict[tuple[int, torch.device], Tensor] = {}
        self._slots: dict[tuple[bool, torch.device], Tensor] = {}

    def positions(self, rank: int, device: torch.device) -> Tensor:
        """The token in each of a rank's rows."""
        if (rank, device) not in self._positions:
            self._positions[rank, device] = _as_tensor(self.runs[rank], device)
        return self._positions[rank, device]

    def slots(self, device: torch.device, *, padded: bool) -> Tensor | None:
        """Each token's row when the shards are laid end to end, or None if that is token order already.

        With `padded`, every shard takes the room of the largest.
        """
        room = (self.largest,) * self.ranks if padded else self.sizes
        if self.in_order and room == self.sizes:
            return None
        if (padded, device) not in self._slots:
            placed = {}
            for own, row in zip(self.runs, itertools.accumulate(room, initial=0), strict=False):
                for run in filter(None, own):
                    placed[run.start] = range(row, row + len(run))
                    row += len(run)
            self._slots[padded, device] = _as_tensor([placed[start] for start in sorted(placed)], device)
        return self._slots[padded, device]


def _as_tensor(runs: Sequence[range], device: torch.device) -> Tensor:
    """The ranges' values as one int64 tensor, made on `device` without waiting for it."""
    total = sum(map(len, runs))
    with torch.inference_mode(False):  # it is kept, and a later call may save it for a backward
        if total == 0:
            return torch.zeros(0, dtype=torch.int64, device=device)
        stops, lengths = upload(torch.tensor([(run.stop, len(run)) for run in runs], device="cpu"), device).T
        shifts = (stops - lengths.cumsum(0)).repeat_interleave(lengths, output_size=total)
        return shifts + torch.arange(total, device=device)


def contiguous_layout(total: int, ranks: int) -> Layout:
    """One run a rank. The first ranks take the remainder."""
    share, spare = divmod(total, ranks)
    cuts = [rank * share + min(rank, spare) for rank in range(ranks + 1)]
    return Layout([[range(start, stop)] for start, stop in itertools.pairwise(cuts)])


def balanced_layout(offsets: Tensor, total: int, ranks: int) -> Layout:
    """The longest runs that give the ranks even causal pairs and even token counts. `offsets` are on the CPU."""
    length = LONGEST_RUN
    while length > 1 and total < FEWEST_RUNS * ranks * length:
        length //= 2
    while True:
        cuts = [*range(0, total, length), total]
        pairs = _pairs_before(offsets.long(), torch.tensor(cuts, device="cpu")).diff().tolist()
        hands = _deal(pairs, ranks)
        layout = Layout([[range(cuts[run], cuts[run + 1]) for run in sorted(hand)] for hand in hands])
        loads = [sum(pairs[run] for run in hand) for hand in hands]
        if length <= SHORTEST_RUN or (_is_even(loads) and _is_even(layout.sizes)):
            return layout
        length //= 2


def _pairs_before(offsets: Tensor, cuts: Tensor) -> Tensor:
    """The causal pairs of all the queries before each cut. Tokens outside the offsets have none."""
    cuts = cuts.clamp(offsets[0], offsets[-1])
    document = torch.searchsorted(offsets, cuts, right=True) - 1
    lengths, into = offsets.diff(prepend=offsets[:1]), cuts - offsets[document]
    return (lengths * (lengths + 1) // 2).cumsum(0)[document] + into * (into + 1) // 2


def _deal(costs: list[int], ranks: int) -> list[list[int]]:
    """Each rank's items. A round gives every rank one, the costliest left to the rank with the least load."""
    items = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for first in range(0, len(items), ranks):
        for rank, item in zip(sorted(range(ranks), key=loads.__getitem__), items[first : first + ranks], strict=False):
            hands[rank].append(item)
            loads[rank] += costs[item]
    return hands


def _is_even(amounts: Sequence[int]) -> bool:
    mean = sum(amounts) / len(amounts)
    return all(abs(amount - mean) <= TOLERANCE * mean for amount in amounts)
