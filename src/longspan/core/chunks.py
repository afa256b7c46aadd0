"""How references form chunks: from rows that each have a range of keys, or from a row with a list of them."""

from collections.abc import Iterator

import torch
from torch import Tensor

SPARE_PAIRS = 8192  # of queries and keys: scoring them takes about as long as starting another chunk


def chunks_of_ranges(
    starts: Tensor, ends: Tensor, keys: int, most_rows: int, most_pairs: int | None = None
) -> Iterator[tuple[Tensor, slice]]:
    """Some rows, and the span that holds their ranges. Rows with no key in `0..keys` are left out.

    Rows go together only while sharing a span at most doubles their work. A lone row may exceed `most_pairs`.
    """
    for first in range(0, len(starts), most_rows):
        low, high = (bounds[first : first + most_rows].long().clamp(0, keys) for bounds in (starts, ends))
        rows = (low < high).nonzero()[:, 0]
        rows = rows[low[rows].argsort(stable=True)]
        while len(rows):
            start, reach = low[rows[0]], high[rows].cummax(0).values
            scored = torch.arange(1, len(rows) + 1, device=rows.device) * (reach - start)
            fits = scored <= (2 * (high[rows] - low[rows]).cumsum(0) + SPARE_PAIRS).clamp(min=0, max=most_pairs)
            fits[0] = True
            last = int(fits.nonzero()[-1])
            yield first + rows[: last + 1], slice(int(start), int(reach[last]))
            rows = rows[last + 1 :]


def without_padding(ids: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """Both, with each list's padding moved behind its keys, and cut off where no list has a key. One place stays."""
    order = padding.to(torch.int8).argsort(dim=-1, stable=True)[..., : max(int((~padding).sum(-1).max()), 1)]
    return ids.gather(-1, order), padding.gather(-1, order)
