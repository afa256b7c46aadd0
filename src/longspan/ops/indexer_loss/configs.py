"""Tile tables for the Triton indexer-loss kernels."""

from dataclasses import dataclass, replace

from longspan.core.tables import look_up

WORKSPACE_BYTES = 208 * 2**20  # the dense stage's chunk; the rest of 256 MiB is for copies of a panel's keys, and:
KEY_SUM_BYTES = 32 * 2**20  # few keys make few programs, so teams of heads then have sums of their own
TEAM_HEADS = 4  # at least
PANEL = 16_384  # the most keys in a chunk
ALIGNMENT = 256  # chunks hold whole tiles


@dataclass(frozen=True)
class Tiles:
    rows: int  # heads in the sparse kernels, queries in the dense ones, (query, head) pairs for the dense target
    keys: int
    warps: int
    stages: int
    step: int = 64  # features of attention's operands multiplied at a time
    splits: int = 16  # programs that share a tile of queries' keys, in the dense stage

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class TargetConfig:
    sparse: Tiles
    dense: Tiles


@dataclass(frozen=True)
class Config:
    sparse_scores: Tiles
    sparse_gradient: Tiles
    dense_scores: Tiles
    query_gradient: Tiles
    key_gradient: Tiles


# Keyed by attention's bytes per element. The portable tiles fit 64 KiB of shared memory.
PORTABLE_TARGET = {
    2: TargetConfig(Tiles(64, 128, 4, 2), Tiles(64, 128, 4, 2)),
    4: TargetConfig(Tiles(32, 64, 4, 2, step=16), Tiles(32, 64, 4, 2, step=16)),
}
TUNED_TARGET = {
    ("sm_90", 2): TargetConfig(Tiles(64, 256, 4, 4, step=32), Tiles(256, 128, 8, 4, splits=8)),
}

# Keyed by the indexer's (bytes per element, largest head dim).
_SMALL, _LEAST = Tiles(32, 32, 4, 1), Tiles(16, 16, 8, 1)
PORTABLE = {
    (2, 128): Config(Tiles(32, 64, 4, 2), Tiles(32, 32, 4, 2), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), _SMALL),
    (2, 256): Config(_SMALL, Tiles(16, 32, 8, 1), _SMALL, Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    (4, 256): Config(_LEAST, _LEAST, _LEAST, _LEAST, _LEAST),
}
TUNED = {
    "sm_90": {
        (2, 128): Config(
            sparse_scores=Tiles(64, 64, 4, 3),
            sparse_gradient=Tiles(64, 64, 4, 1),
            dense_scores=Tiles(64, 128, 4, 3),
            query_gradient=Tiles(64, 64, 4, 3),
            key_gradient=Tiles(64, 64, 4, 3),
        ),
    },
}


def target_config_for(architecture: str, element_bytes: int) -> TargetConfig:
    return TUNED_TARGET.get((architecture, element_bytes), PORTABLE_TARGET[element_bytes])


def for_pools_or_groups(tiles: Tiles) -> Tiles:
    """A smaller target tile: a list of pools is short, and a group's few heads leave more sums in registers."""
    return replace(tiles, rows=min(tiles.rows, 128), keys=min(tiles.keys, 128))


def config_for(architecture: str, element_bytes: int, head_dim: int) -> Config:
    return look_up(TUNED.get(architecture, {}), PORTABLE, element_bytes, head_dim)
