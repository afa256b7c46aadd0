"""Two roles that make the Hopper attention backward repeatable, by fixing the order of the adds to q's gradient.

Each head of each tile of queries has a *turnstile*: the first key after those whose terms have been added. A program
adds its terms when the turnstile stands at its own first key, and then moves it on. Programs are numbered by a counter
as they start, earlier keys first, so a program only ever waits for one that is already running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, publish, release
from longspan.ops.attention.hopper_gradients import Work


@gluon.jit
def await_turns(work: Work, turnstiles: gl.tensor, heads: gl.tensor, shared_end: gl.tensor, exchange: Ring) -> None:
    """The opener. It holds a step back from the summer until the keys before have added theirs.

    Those keys are seen by the tiles of queries before `shared_end`.
    """
    step = 0
    for tile in range(work.walk.tiles.end - 1, work.walk.tiles.begin - 1, -1):
        for head in range(work.first_head, work.end_head):
            stage = acquire_empty(exchange, step)
            waiting = tile < shared_end
            while waiting:
                waiting = (
                    gl.atomic_add(turnstiles + gl.cast(tile, gl.int64) * heads + head, 0, sem="acquire")
                    < work.task.first
                )
            publish(exchange, stage)
            step += 1


@gluon.jit
def pass_turns(work: Work, turnstiles: gl.tensor, heads: gl.tensor, added: Ring, KEYS: gl.constexpr) -> None:
    """The closer. It waits for a step's atomics to land, which the summer has no time for, and moves the turnstile."""
    step = 0
    for tile in range(work.walk.tiles.end - 1, work.walk.tiles.begin - 1, -1):
        for head in range(work.first_head, work.end_head):
            release(added, acquire_filled(added, step))
            gl.atomic_xchg(turnstiles + gl.cast(tile, gl.int64) * heads + head, work.task.first + KEYS, sem="release")
            step += 1
