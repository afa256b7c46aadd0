"""Tile tables for the Triton sparse attention kernels."""

from dataclasses import dataclass

from longspan.core.tables import look_up


@dataclass(frozen=True)
class Tiles:
    """Of a kernel that takes some heads of one query through its keys."""

    heads: int
    keys: int
    features: int  # per step of the scores' product; 0 takes them all at once, and holds the queries
    warps: int
    stages: int


@dataclass(frozen=True)
class SumTiles:
    """Of a kernel that sums the gradient of k or v."""

    keys: int
    terms: int  # (query, head) pairs in one product
    features: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Config:
    forward: tuple[Tiles, ...]  # by rising heads: a call takes the first that holds a group, or else the last
    backward: tuple[Tiles, ...]
    by_key: SumTiles
    by_query: SumTiles


# Keyed by (bytes per element, largest head dim). These fit 64 KiB of shared memory.
PORTABLE = {
    (2, 256): Config(
        forward=(Tiles(16, 32, 0, 4, 1),),
        backward=(Tiles(16, 32, 0, 4, 1),),
        by_key=SumTiles(16, 64, 128, 4, 2),
        by_query=SumTiles(32, 16, 128, 4, 1),
    ),
    (4, 256): Config(
        forward=(Tiles(16, 16, 32, 8, 1),),
        backward=(Tiles(16, 16, 32, 8, 1),),
        by_key=SumTiles(16, 16, 64, 4, 1),
        by_query=SumTiles(16, 16, 64, 4, 1),
    ),
}
TUNED = {
    "sm_90": {
        (2, 256): Config(
            forward=(Tiles(16, 32, 0, 4, 3), Tiles(64, 32, 0, 4, 3)),
            backward=(Tiles(16, 32, 0, 4, 3), Tiles(32, 32, 0, 4, 3)),  # ptxas 13 serialises the products of 64 heads
            by_key=SumTiles(16, 64, 128, 4, 3),
            by_query=SumTiles(32, 16, 128, 4, 1),
        ),
    },
}


def config_for(architecture: str, element_bytes: int, head_dim: int) -> Config:
    return look_up(TUNED.get(architecture, {}), PORTABLE, element_bytes, head_dim)


def tiles_for(choices: tuple[Tiles, ...], group_heads: int) -> Tiles:
    return next((tiles for tiles in choices if tiles.heads >= group_heads), choices[-1])
