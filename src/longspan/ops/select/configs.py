"""Tile tables for the selector's kernels. `python -m benchmarks.tune select` ranks candidates."""

from dataclasses import dataclass

from longspan.core.tables import look_up

GROUP = 8  # keys that share one stored maximum: a 32-byte sector of scores
STEP = GROUP * GROUP  # a row's scores begin and end at multiples of this many keys: a sector of maxima
WORDS = 32  # places in the workspace are passed in this unit, so that the compiler knows their alignment
DECODE_QUERIES = 64  # calls with at most this many queries use only the decode tiles
TILE = 64  # rows that a plan gives to one scoring kernel or the other
LEDGER_ROWS = 1024  # the most that a plan covers
LONE_ROWS = 256  # the most that the Gluon kernel shares out among teams of one
LEDGER_WORDS = 5 * LEDGER_ROWS + 128


@dataclass(frozen=True)
class Tiles:
    queries: int  # 1 or 4 selects the kernel that scores teams of that size
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 32
    registers: int | None = None  # a cap per thread, so that more programs share a processor


@dataclass(frozen=True)
class Config:
    score: Tiles
    decode: Tiles
    descriptors: bool = False  # load through TMA where the strides allow
    hopper_score: Tiles | None = None  # for the Gluon kernels, which need TMA
    hopper_decode: Tiles | None = None
    hopper_lone: Tiles | None = None  # for a paged call with one query a sequence


# Keyed by (bytes per element, largest head dim). These fit 64 KiB of shared memory.
PORTABLE = {
    (1, 256): Config(Tiles(64, 64, 4, 2), Tiles(1, 64, 4, 2)),
    (2, 128): Config(Tiles(64, 64, 4, 2), Tiles(1, 64, 4, 2)),
    (2, 256): Config(Tiles(32, 64, 4, 2), Tiles(1, 32, 4, 1)),
    (4, 256): Config(Tiles(16, 32, 4, 1), Tiles(16, 32, 4, 1)),  # 128 float32 heads do not fit at once
}
# Teams of 4 may stand in for tiles in one call. Give them only to a GPU on which the tests find their bits equal.
TUNED = {
    "sm_90": {
        (1, 128): Config(
            Tiles(64, 128, 4, 3, registers=168),
            Tiles(4, 64, 4, 4, 2),
            True,
            Tiles(64, 128, 4, 4, registers=168),
            Tiles(4, 64, 4, 8, 2),
            Tiles(1, 64, 4, 4, 4),
        ),
        (2, 128): Config(
            Tiles(64, 128, 4, 3),
            Tiles(4, 64, 4, 3, 2),
            True,
            Tiles(64, 128, 4, 4),
            Tiles(4, 64, 4, 3, 2),
            Tiles(1, 64, 4, 3, 3),
        ),
    },
    "interpreter": {(size, 256): Config(Tiles(64, 1024, 4, 1), Tiles(4, 1024, 4, 1)) for size in (1, 2, 4)},
}
# Warps of the choice kernel where its own count does not suit. Ampere and Blackwell spill with fewer, and
# 16 warps of 64 threads are all that an AMD program may have.
CHOICE_WARPS = {"sm_80": 32, "sm_100": 32, "sm_120": 32, "gfx90a": 16, "gfx942": 16, "gfx950": 16}


def config_for(architecture: str, element_bytes: int, head_dim: int) -> Config:
    return look_up(TUNED.get(architecture, {}), PORTABLE, element_bytes, head_dim)


def list_width(topk: int) -> int:
    """Slots for one row's winners. A program holds GROUP times as many candidates in registers."""
    return 2048 if topk <= 2048 else 4096
