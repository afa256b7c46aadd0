"""Reading keys by id when they outgrow L2.

The selector's ids ascend, so the same run of slots names about the same *band* of keys in neighbouring
rows. If many rows take one band before any takes the next, each key comes from memory once for all of them.
"""

from torch import Tensor

from longspan.device.launch import ceil_div

CACHED_BYTES = 24 * 2**20  # half of an H100's L2, whose two halves each keep a copy of what they read
BAND = 256  # the fewest slots in a band. A row reads its queries again for each, so narrower bands are slower


def far_outgrows_cache(keys: Tensor) -> bool:
    return keys.nbytes > 3 * CACHED_BYTES


def band_width(slots: int, keys: Tensor) -> int:
    """How many of a row's slots name about as many `keys` as L2 holds. At least 1."""
    parts = max(ceil_div(keys.nbytes, CACHED_BYTES), 1)
    return max(min(ceil_div(slots, parts * BAND) * BAND, slots), 1)
