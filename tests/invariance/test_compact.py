"""The lists that the invariant sparse kernels read. An unwritten place would pass there, since it reads as padding."""

import pytest
import torch

from longspan.device import compact
from tests.support.sites import on, strided


@on("triton")
@pytest.mark.parametrize(("block_size", "dtype"), [(1, torch.int32), (3, torch.int64)], ids=str)
def test_a_list_has_its_keys_in_order_and_then_only_padding(site, block_size, dtype):
    keys, ends = 900, [900, 500, 0]
    ids = site.ints(torch.randint(-300, 1000, (3, 2, 2 * compact.PLACES // block_size + 5)), dtype)
    ids[0, 0] = 7  # a full list
    ((_, actual),) = compact.compact_chunks(strided(ids), keys, block_size, site.ints(ends, dtype))
    for lists, given, end in zip(actual.tolist(), ids.tolist(), ends, strict=True):
        for listed, starts in zip(lists, given, strict=True):
            seen = [key for start in starts if start >= 0 for key in range(start, min(start + block_size, end))]
            assert listed == seen + [-1] * (len(starts) * block_size - len(seen))
