"""Tile tables for the Triton sparse MLA kernels."""

from dataclasses import dataclass

from longspan.core.tables import look_up


@dataclass(frozen=True)
class Tiles:
    heads: int  # at most: a group with fewer heads gets a smaller tile
    keys: int
    features: int  # per step; 0 has the forward hold whole queries and keys
    warps: int
    stages: int


@dataclass(frozen=True)
class Config:
    forward: Tiles
    decode: Tiles  # fewer heads, for so few queries that even one tile of ids a program leaves processors idle
    quantised: tuple[Tiles, Tiles]  # in place of those two, for a uint8 cache
    score_gradient: Tiles
    query_gradient: Tiles
    key_gradient: Tiles
    resident: int = 2  # programs of `forward` that a processor runs at once


# Keyed by (bytes per element, largest value dim). These fit 64 KiB of shared memory.
PORTABLE = {
    (2, 512): Config(
        forward=Tiles(32, 16, 0, 8, 1),
        decode=Tiles(16, 32, 0, 4, 1),
        quantised=(Tiles(32, 16, 0, 8, 1), Tiles(16, 32, 0, 8, 1)),
        score_gradient=Tiles(64, 64, 64, 4, 2),
        query_gradient=Tiles(64, 32, 128, 4, 3),
        key_gradient=Tiles(64, 64, 64, 4, 2),
    ),
    (4, 512): Config(
        forward=Tiles(16, 16, 32, 8, 1),
        decode=Tiles(16, 16, 32, 8, 1),
        quantised=(Tiles(16, 16, 32, 8, 1), Tiles(16, 16, 32, 8, 1)),
        score_gradient=Tiles(32, 32, 16, 4, 1),
        query_gradient=Tiles(32, 16, 64, 4, 1),
        key_gradient=Tiles(16, 32, 64, 4, 1),
    ),
}
TUNED = {
    "sm_90": {
        (2, 512): Config(
            forward=Tiles(64, 64, 0, 8, 3),
            decode=Tiles(16, 64, 0, 4, 1),
            quantised=(Tiles(64, 32, 0, 8, 3), Tiles(16, 64, 0, 8, 1)),
            score_gradient=Tiles(64, 128, 64, 4, 3),
            query_gradient=Tiles(64, 64, 128, 4, 3),
            key_gradient=Tiles(128, 128, 64, 8, 2),
            resident=1,
        ),
    },
}


def config_for(architecture: str, element_bytes: int, value_dim: int) -> Config:
    return look_up(TUNED.get(architecture, {}), PORTABLE, element_bytes, value_dim)
