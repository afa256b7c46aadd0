"""Tile tables for the Triton attention kernels. `python -m benchmarks.tune attention` ranks candidates."""

from dataclasses import dataclass

from longspan.core.tables import look_up


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int
    features: int = 256  # of a result, in one program; each *slice* of a wider one computes the scores again


@dataclass(frozen=True)
class Config:
    forward: Tiles
    query_gradient: Tiles
    key_gradient: Tiles
    narrow_forward: Tiles | None = None  # for windows below NARROW_WINDOW, where a large tile is mostly masked


@dataclass(frozen=True)
class Decoding:
    rows: int  # (query, head) pairs in a tile
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 2  # that the splits aim for
    mask_all: bool = True  # one loop that masks every tile, which is free while memory sets the pace
    table_stages: int = 0  # added for paged keys, where shared memory allows: a tile's loads must wait for its page


# Keyed by (bytes per element, largest head dim). These fit 64 KiB of shared memory.
PORTABLE = {
    (2, 64): Config(Tiles(128, 64, 4, 2), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 2)),
    (2, 128): Config(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 2)),
    (2, 256): Config(Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(16, 32, 8, 1)),
    (4, 64): Config(Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(16, 32, 4, 1)),
    (4, 256): Config(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}
TUNED = {
    "sm_90": {
        (2, 64): Config(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 32, 4, 3)),
        (2, 128): Config(Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
        (2, 256): Config(Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 2)),
        (4, 64): Config(Tiles(128, 64, 8, 2), Tiles(128, 64, 8, 2), Tiles(32, 128, 8, 2)),
        (4, 128): Config(Tiles(64, 32, 4, 1), Tiles(128, 16, 8, 2), Tiles(16, 128, 8, 1)),
        (4, 256): Config(Tiles(64, 32, 4, 1, 128), Tiles(128, 64, 8, 1, 128), Tiles(16, 128, 8, 1, 128)),
    },
}
# Each entry has tiles of rising size.
PORTABLE_DECODING = {
    (2, 64): (Decoding(16, 64, 4, 3), Decoding(64, 64, 4, 3)),
    (2, 128): (Decoding(16, 32, 4, 3), Decoding(64, 32, 4, 3)),
    (2, 256): (Decoding(16, 32, 4, 2), Decoding(32, 32, 4, 2)),
    (4, 64): (Decoding(16, 32, 4, 2),),
    (4, 256): (Decoding(16, 16, 8, 1),),
}
TUNED_DECODING = {
    "sm_90": {
        (2, 64): (
            Decoding(16, 128, 4, 3, table_stages=1),
            Decoding(64, 128, 4, 3),
            Decoding(128, 64, 8, 3, mask_all=False),
        ),
        (2, 128): (
            Decoding(16, 64, 4, 3, table_stages=1),
            Decoding(64, 64, 4, 3),
            Decoding(128, 128, 8, 3, mask_all=False),
        ),
        (2, 256): (
            Decoding(16, 32, 4, 3, table_stages=1),
            Decoding(64, 32, 4, 3),
            Decoding(128, 64, 8, 2, mask_all=False),
        ),
        (4, 64): (Decoding(16, 64, 4, 2), Decoding(64, 64, 4, 2)),
        (4, 128): (Decoding(16, 32, 4, 2), Decoding(64, 32, 4, 1)),
        (4, 256): (Decoding(16, 32, 8, 2),),
    },
}


def config_for(architecture: str, element_bytes: int, head_dim: int) -> Config:
    return look_up(TUNED.get(architecture, {}), PORTABLE, element_bytes, head_dim)


def decoding_for(architecture: str, element_bytes: int, head_dim: int) -> tuple[Decoding, ...]:
    return look_up(TUNED_DECODING.get(architecture, {}), PORTABLE_DECODING, element_bytes, head_dim)
