"""A ring of buffers in shared memory, through which one role of a Gluon kernel hands data to others.

Writer and readers each count their *turns* from 0. Turn `n` uses stage `n % stages` of every buffer:

    writer                                  each reader
    stage = acquire_empty(ring, turn)       stage = acquire_filled(ring, turn)
    ... write the stage ...                 ... read the stage ...
    publish(ring, stage)                    release(ring, stage)

Copies that run on their own, by TMA or `cp.async`, arrive on `ring.filled.index(stage)` in place of `publish`.

A turn may also take PARTS neighbouring stages, which are acquired and released one PART at a time.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from longspan.device.hopper import barrier


class Ring(NamedTuple):
    buffers: Any  # one array, or a named tuple of them, whose first axis is the stage
    filled: gl.shared_memory_descriptor  # a barrier for each stage, on which the readers wait
    emptied: gl.shared_memory_descriptor  # likewise for the writer; None if other waits show that a stage is free


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A barrier for each stage, which opens once a turn, after ARRIVALS arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.constexpr_function
def _exact_log2(number: int) -> int:
    """-1 if the number is no power of two."""
    return -1 if number & (number - 1) else number.bit_length() - 1


@gluon.jit
def _position(ring: Ring, turn: gl.tensor, PART: gl.constexpr, PARTS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The turn's stage, and the parity of its lap around the ring, which is what a barrier's wait takes."""
    TURNS: gl.constexpr = ring.filled.shape[0] // PARTS  # in a lap
    BITS: gl.constexpr = _exact_log2(TURNS)
    if BITS >= 0:  # a signed division costs more, and the compiler cannot know that turns are not negative
        stage, lap = turn & (TURNS - 1), turn >> BITS
    else:
        stage, lap = turn % TURNS, turn // TURNS
    if PARTS > 1:  # only in this form does Triton 3.9 see that the parts differ, and put no barrier between them
        stage = stage * PARTS + PART
    return stage, lap & 1


@gluon.jit
def stage_of(ring: Ring, turn: gl.tensor, PART: gl.constexpr = 0, PARTS: gl.constexpr = 1) -> gl.tensor:
    """The turn's stage, without waiting for it."""
    return _position(ring, turn, PART, PARTS)[0]


@gluon.jit
def acquire_empty(ring: Ring, turn: gl.tensor, PART: gl.constexpr = 0, PARTS: gl.constexpr = 1) -> gl.tensor:
    """Wait until the readers have released the turn's stage, and return it. The first lap does not wait."""
    stage, parity = _position(ring, turn, PART, PARTS)
    mbarrier.wait(ring.emptied.index(stage), parity ^ 1)
    return stage


@gluon.jit
def publish(ring: Ring, stage: gl.tensor) -> None:
    """Tell the readers that this role has written its part of the stage."""
    barrier()  # one thread arrives for all of the role's warps, so they must all have got here
    mbarrier.arrive(ring.filled.index(stage))


@gluon.jit
def acquire_filled(ring: Ring, turn: gl.tensor, PART: gl.constexpr = 0, PARTS: gl.constexpr = 1) -> gl.tensor:
    """Wait until the turn's stage is written, and return it."""
    stage, parity = _position(ring, turn, PART, PARTS)
    mbarrier.wait(ring.filled.index(stage), parity)
    return stage


@gluon.jit
def release(ring: Ring, stage: gl.tensor, JOINED: gl.constexpr = False) -> None:
    """Tell the writer that this role has read the stage. JOINED says that its warps have met since their last read."""
    if not JOINED:
        barrier()
    mbarrier.arrive(ring.emptied.index(stage))
