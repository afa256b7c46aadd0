"""The roles of the Hopper attention backward that do its arithmetic. See docs/hopper.md.

A *step* is TILE queries of one head. Scores, weights and their gradients are transposed [keys, queries] tiles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from longspan.device.hopper import (
    fast_tanh,
    hide_outside,
    hide_unmarked,
    opaque_zero,
    product_layout,
    store_product,
    widened,
)
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, publish, release
from longspan.device.hopper_storage import rows_of, start_matching, tile_at
from longspan.device.hopper_sums import add_tile, sum_width
from longspan.device.maths import LOG2_E, inverse_of_power
from longspan.device.visits import Plan, is_edge, tile_columns, visible_lanes
from longspan.ops.attention.triton_runs import Mask, words_of
from longspan.ops.attention.triton_tasks import Scoring, Task, Walk

TILE = gl.constexpr(64)  # queries in a step, and keys in a product
# Where the scores' gradient is lifted, so are the weights, since it is formed from rounded ones.
BOOST_BITS = gl.constexpr(13)
BOOST = gl.constexpr(2.0**BOOST_BITS.value)
SQUARE = gl.constexpr(product_layout(64))
BY_QUERY = gl.constexpr(gl.SliceLayout(0, product_layout(64)))


class Work(NamedTuple):
    """What a program does: it walks through the tiles of queries that see its keys, and for each through its heads.

    The last tile comes first. Under a causal mask all programs have that one, so they share their reads in L2.
    """

    first_head: gl.tensor
    end_head: gl.tensor
    walk: Walk
    plan: Plan
    mask: Mask  # by key; None if the band or the plan is all
    task: Task
    scoring: Scoring
    lift: gl.tensor  # of the scores' gradient; None if it needs none


class KeyBuffers(NamedTuple):
    key_tiles: gl.tuple
    value_tiles: gl.tuple


class QueryBuffers(NamedTuple):
    """A stage holds one step."""

    query_tiles: gl.tuple
    grad_tiles: gl.tuple  # of `grad_out`
    statistics: gl.shared_memory_descriptor  # TILE values of `lse` in base 2, then TILE of `delta`


class Rings(NamedTuple):
    owned: Ring  # the program's keys and values, filled once
    queries: Ring
    exchange: Ring  # a step's gradient of the scores, on its way to q's gradient
    handover: Ring  # a step's weights, from the value side to the key side; None where there are consumers
    added: Ring  # without buffers: says that a step's atomics are issued. None unless their order is fixed


class Gradients(NamedTuple):
    """Sums are float32, head-major and not yet scaled, in the order of `hopper_sums.py`."""

    query_sums: gl.tensor
    grad_k: gl.tensor  # the gradient itself, or sums if several programs share a key
    grad_v: gl.tensor


class Targets(NamedTuple):
    """Where a program's gradients go."""

    query_sums: gl.tensor
    query_tokens: gl.tensor
    grad_k: gl.tensor  # at the program's first key
    grad_v: gl.tensor
    key_heads: gl.tensor


@gluon.jit
def _weigh(
    work: Work,
    rings: Rings,
    scores: gl.tensor,
    tile: gl.tensor,
    stage: gl.tensor,
    words: gl.tensor,
    FIRST: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """For the task's keys from FIRST: the weights, and the same times the softcap's derivative."""
    scoring, keys = work.scoring, work.task.rows
    queries, band, tiles = work.walk
    key_tiles = rings.owned.buffers.key_tiles[0]
    to_base2 = scoring.scale * LOG2_E
    if scoring.softcap is not None:
        scores = fast_tanh(scores * (scoring.scale / scoring.softcap), key_tiles.dtype)
        to_base2 = scoring.softcap * LOG2_E
    if words is not None:
        scores = hide_unmarked(scores, words)
    elif is_edge(tile, tiles) | (work.task.first + key_tiles.shape[1] > keys.length):
        start, stop = tile_columns(tile, work.plan, queries.length, TILE)
        rows = work.task.first + FIRST + opaque_zero(tile) + gl.arange(0, TILE, gl.SliceLayout(1, SQUARE))
        low, high = visible_lanes(band, rows, start, stop)
        scores = hide_outside(scores, low, gl.where(rows < keys.length, high, -1))
    lse2 = rings.queries.buffers.statistics.index(stage).slice(0, TILE).load(BY_QUERY)[None, :]
    weights = gl.exp2(scores * to_base2 - lse2)
    sloped = weights
    if scoring.softcap is not None:  # 1 - tanh^2, cut off at 0 for the masked scores
        code: gl.constexpr = "{ .reg .f32 minus; neg.f32 minus, $1; fma.rn.sat.f32 $0, minus, $1, 0f3F800000; }"
        sloped *= gl.inline_asm_elementwise(code, "=f,f", [scores], gl.float32, is_pure=True, pack=1)
    return weights, sloped


@gluon.jit
def _score_gradient(
    work: Work, sloped: gl.tensor, grad_weights: gl.tensor, stage: gl.tensor, rings: Rings
) -> gl.tensor:
    delta = rings.queries.buffers.statistics.index(stage).slice(TILE, TILE).load(BY_QUERY)[None, :]
    if work.lift is not None:  # the loader has lifted `delta`
        grad_weights *= work.lift * (1 / BOOST)
    return (widened(sloped) * (grad_weights - delta)).to(rings.exchange.buffers.dtype)


@gluon.jit
def _pass_on(exchange: Ring, step: gl.tensor, grad_scores: gl.tensor, FIRST: gl.constexpr) -> None:
    stage = acquire_empty(exchange, step)
    exchange.buffers.index(stage).slice(FIRST, TILE).store(grad_scores)
    fence_async_shared()
    publish(exchange, stage)


@gluon.jit
def _zeros_for(tiles: gl.tuple) -> gl.tuple:
    PART: gl.constexpr = tiles[0].shape[2]
    return [gl.zeros([TILE, PART], gl.float32, product_layout(PART)) for _ in tiles]


@gluon.jit
def _start_adding(gradient: gl.tuple, factors: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """Start `gradient += factors @ tile`. It is one group for each part."""
    operand = gl.convert_layout(factors, gl.DotOperandLayout(0, gradient[0].type.layout, 2))
    started = ()
    for index in gl.static_range(len(tile)):
        started = started + (warpgroup_mma(operand, tile[index], gradient[index], is_async=True),)  # type: ignore[assignment]
    return started


@gluon.jit
def _finished(started: gl.tuple) -> gl.tuple:
    """Waits for all products."""
    sums = warpgroup_mma_wait(0, started)
    return (sums,) if len(started) == 1 else sums


@gluon.jit
def _deliver(
    work: Work, base: gl.tensor, key_heads: gl.tensor, gradient: gl.tuple, FIRST: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Store the gradient of TILE keys or values. If several programs share them, add to their sums."""
    count = work.task.rows.length - work.task.first - FIRST
    PART: gl.constexpr = gradient[0].shape[1]
    for index in gl.static_range(len(gradient)):
        if base.dtype.element_ty == gl.float32:
            add_tile(base + FIRST * sum_width(DIM), count, gradient[index], index * PART, sum_width(DIM))
        else:
            stride = key_heads * DIM
            store_product(base + FIRST * stride + index * PART, stride, count, gradient[index], DIM - index * PART)


@gluon.jit
def _deliver_keys(work: Work, targets: Targets, gradient: gl.tuple, FIRST: gl.constexpr, DIM: gl.constexpr) -> None:
    scale = work.scoring.scale if work.lift is None else work.scoring.scale / work.lift
    _deliver(work, targets.grad_k, targets.key_heads, [part * scale for part in gradient], FIRST, DIM)


@gluon.jit
def _deliver_values(work: Work, targets: Targets, gradient: gl.tuple, FIRST: gl.constexpr, DIM: gl.constexpr) -> None:
    scale: gl.constexpr = 1.0 if work.lift is None else 1 / BOOST
    _deliver(work, targets.grad_v, targets.key_heads, [part * scale for part in gradient], FIRST, DIM)


@gluon.jit
def _start_query_gradient(rings: Rings, stage: gl.tensor, FEATURE: gl.constexpr) -> gl.tensor:
    """Of TILE features from FEATURE."""
    key_tiles, zero = rings.owned.buffers.key_tiles, opaque_zero(stage + FEATURE)
    PART: gl.constexpr = key_tiles[0].shape[2]
    keys = key_tiles[FEATURE // PART].index(zero).slice(FEATURE % PART, TILE, 1)
    grad_scores, zeros = rings.exchange.buffers.index(stage + zero), gl.zeros([TILE, TILE], gl.float32, SQUARE)
    return warpgroup_mma(grad_scores.permute((1, 0)), keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _query_rows(work: Work, targets: Targets, head: gl.tensor, tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A step's first row in the sums of q's gradient, and how many of its rows exist."""
    queries = work.walk.columns
    start, stop = tile_columns(tile, work.plan, queries.length, TILE)
    return gl.cast(head, gl.int64) * targets.query_tokens + queries.start + start, stop - start


@gluon.jit
def _sum_step(
    work: Work, rings: Rings, targets: Targets, step: gl.tensor, row: gl.tensor, count: gl.tensor,
    DIM: gl.constexpr, AHEAD: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply a step's gradient of the scores by the keys, and add that to the sums of q's gradient.

    AHEAD, each product runs during the atomics of the one before, which takes 32 more registers.
    """
    stage = acquire_filled(rings.exchange, step)
    started = _start_query_gradient(rings, stage, 0)
    for feature in gl.static_range(0, DIM, TILE):
        gradient = warpgroup_mma_wait(0, [started])
        if feature + TILE >= DIM:
            release(rings.exchange, stage)
        elif AHEAD:
            started = _start_query_gradient(rings, stage, feature + TILE)
        if work.lift is not None:
            gradient *= inverse_of_power(work.lift)
        add_tile(targets.query_sums + row * sum_width(DIM), count, gradient, feature, sum_width(DIM))
        if feature + TILE < DIM and not AHEAD:
            started = _start_query_gradient(rings, stage, feature + TILE)
    if rings.added is not None:
        publish(rings.added, acquire_empty(rings.added, step))


@gluon.jit
def sum_queries(work: Work, rings: Rings, targets: Targets, DIM: gl.constexpr, AHEAD: gl.constexpr) -> None:
    """The summer. It owns q's gradient."""
    acquire_filled(rings.owned, 0)
    step = 0
    for tile in range(work.walk.tiles.end - 1, work.walk.tiles.begin - 1, -1):
        for head in range(work.first_head, work.end_head):
            row, count = _query_rows(work, targets, head, tile)
            _sum_step(work, rings, targets, step, row, count, DIM, AHEAD)
            step += 1


@gluon.jit
def _in_registers(tiles: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    return [part.load(gl.DotOperandLayout(0, SQUARE, 2)) for part in rows_of(tile_at(tiles, 0), FIRST)]


@gluon.jit
def _differentiate(
    work: Work, rings: Rings, targets: Targets,
    DIM: gl.constexpr, VALUE_DIM: gl.constexpr, SUMS: gl.constexpr, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """A consumer. It owns the gradients of the SIDE-th TILE keys and values.

    If it SUMS, it does a summer's work for every other step, one step late so as not to wait for the other consumer.
    """
    FIRST: gl.constexpr = SIDE * TILE
    dtype: gl.constexpr = rings.exchange.buffers.dtype
    tiles, owned, buffers = work.walk.tiles, rings.owned.buffers, rings.queries.buffers
    key_gradient, value_gradient = _zeros_for(buffers.query_tiles), _zeros_for(buffers.grad_tiles)
    acquire_filled(rings.owned, 0)
    step, row, count = 0, gl.cast(0, gl.int64), 0
    HELD: gl.constexpr = DIM <= TILE and VALUE_DIM <= TILE and work.scoring.softcap is None  # these fit the registers
    if HELD:
        held_keys, held_values = _in_registers(owned.key_tiles, FIRST), _in_registers(owned.value_tiles, FIRST)
    for tile in range(tiles.end - 1, tiles.begin - 1, -1):
        for head in range(work.first_head, work.end_head):
            # Form the weights. Registers have room for them only once they are rounded.
            stage = acquire_filled(rings.queries, step)
            own_keys = held_keys if HELD else rows_of(tile_at(owned.key_tiles, opaque_zero(step)), FIRST)
            scores = warpgroup_mma_wait(0, [start_matching(own_keys, tile_at(buffers.query_tiles, stage))])
            weights, sloped = _weigh(work, rings, scores, tile, stage, None, FIRST)
            weights, sloped = weights.to(dtype), sloped.to(dtype)

            # Add to the values' gradient, and meanwhile form the scores'.
            zero = opaque_zero(tile)  # a second one, or the first product's descriptors would be kept for later ones
            own_values = held_values if HELD else rows_of(tile_at(owned.value_tiles, zero), FIRST)
            grad_tile = tile_at(buffers.grad_tiles, stage)
            if work.scoring.softcap is None:
                weighing = start_matching(own_values, grad_tile)
                value_sum = _start_adding(value_gradient, weights, grad_tile)
                grad_weights = warpgroup_mma_wait(1, [weighing])
            else:  # the weights must first make room
                value_gradient = _finished(_start_adding(value_gradient, weights, grad_tile))
                grad_weights = warpgroup_mma_wait(0, [start_matching(own_values, grad_tile)])
            grad_scores = _score_gradient(work, sloped, grad_weights, stage, rings)

            # Add to the keys' gradient, and meanwhile pass on the scores'.
            key_sum = _start_adding(key_gradient, grad_scores, tile_at(buffers.query_tiles, stage + zero))
            _pass_on(rings.exchange, step, grad_scores, FIRST)
            if work.scoring.softcap is None:
                value_gradient = _finished(value_sum)
            key_gradient = _finished(key_sum)
            release(rings.queries, stage, JOINED=True)
            if SUMS:
                if (step > 0) & (step & 1 == SIDE):
                    _sum_step(work, rings, targets, step - 1, row, count, DIM, False)
                row, count = _query_rows(work, targets, head, tile)
            step += 1
    if SUMS and (step > 0) & (step & 1 == SIDE):
        _sum_step(work, rings, targets, step - 1, row, count, DIM, False)
    _deliver_keys(work, targets, key_gradient, FIRST, DIM)
    _deliver_values(work, targets, value_gradient, FIRST, VALUE_DIM)


# At 256 features a warpgroup has registers for only one of the two gradients, so two roles share TILE keys.


@gluon.jit
def _own_words(work: Work, tile: gl.tensor) -> gl.tensor:
    keys, first = work.task.rows, work.task.first
    return words_of(
        work.mask, tile, keys.start + first, gl.arange(0, TILE, gl.SliceLayout(1, SQUARE)), keys.length - first
    )


@gluon.jit
def _differentiate_values(work: Work, rings: Rings, targets: Targets, VALUE_DIM: gl.constexpr) -> None:
    """The value side. It forms the weights, hands them over, and owns the values' gradient."""
    tiles, buffers = work.walk.tiles, rings.queries.buffers
    gradient = _zeros_for(buffers.grad_tiles)
    acquire_filled(rings.owned, 0)
    step = 0
    for tile in range(tiles.end - 1, tiles.begin - 1, -1):
        words = None if work.mask is None else _own_words(work, tile)
        for _head in range(work.first_head, work.end_head):
            stage = acquire_filled(rings.queries, step)
            key_tile = tile_at(rings.owned.buffers.key_tiles, opaque_zero(step))
            scores = warpgroup_mma_wait(0, [start_matching(key_tile, tile_at(buffers.query_tiles, stage))])
            weights, sloped = _weigh(work, rings, scores, tile, stage, words, 0)
            shared = acquire_empty(rings.handover, step)
            rings.handover.buffers.store(sloped)
            publish(rings.handover, shared)
            grad_tile = tile_at(buffers.grad_tiles, stage)
            gradient = _finished(_start_adding(gradient, weights.to(grad_tile[0].dtype), grad_tile))
            release(rings.queries, stage)
            step += 1
    _deliver_values(work, targets, gradient, 0, VALUE_DIM)


@gluon.jit
def _differentiate_keys(work: Work, rings: Rings, targets: Targets, DIM: gl.constexpr) -> None:
    """The key side. It forms the scores' gradient, and owns the keys'."""
    tiles, buffers = work.walk.tiles, rings.queries.buffers
    gradient = _zeros_for(buffers.query_tiles)
    acquire_filled(rings.owned, 0)
    step = 0
    for _tile in range(tiles.end - tiles.begin):
        for _head in range(work.first_head, work.end_head):
            stage = acquire_filled(rings.queries, step)
            value_tile = tile_at(rings.owned.buffers.value_tiles, opaque_zero(step))
            grad_weights = warpgroup_mma_wait(0, [start_matching(value_tile, tile_at(buffers.grad_tiles, stage))])
            shared = acquire_filled(rings.handover, step)
            grad_scores = _score_gradient(work, rings.handover.buffers.load(SQUARE), grad_weights, stage, rings)
            started = _start_adding(gradient, grad_scores, tile_at(buffers.query_tiles, stage))
            _pass_on(rings.exchange, step, grad_scores, 0)
            release(rings.handover, shared, JOINED=True)
            gradient = _finished(started)
            release(rings.queries, stage)
            step += 1
    _deliver_keys(work, targets, gradient, 0, DIM)


@gluon.jit
def own_gradients(
    work: Work, rings: Rings, targets: Targets,
    DIM: gl.constexpr, VALUE_DIM: gl.constexpr, SUMS: gl.constexpr, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """One of the two roles that hold the gradients of the keys and values."""
    if rings.handover is None:
        _differentiate(work, rings, targets, DIM, VALUE_DIM, SUMS, SIDE)
    elif SIDE == 0:
        _differentiate_values(work, rings, targets, VALUE_DIM)
    else:
        _differentiate_keys(work, rings, targets, DIM)
