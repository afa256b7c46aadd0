"""Looking up an operator's tile table."""

from collections.abc import Mapping
from typing import TypeVar

Config = TypeVar("Config")
Table = Mapping[tuple[int, int], Config]  # keyed by (bytes per element, largest head dim)


def look_up(tuned: Table[Config], portable: Table[Config], element_bytes: int, head_dim: int) -> Config:
    """The tightest fit among an architecture's own entries, or else among the portable ones."""
    for table in (tuned, portable):
        if fits := [key for key in table if key[0] == element_bytes and key[1] >= head_dim]:
            return table[min(fits)]
    raise KeyError((element_bytes, head_dim))
