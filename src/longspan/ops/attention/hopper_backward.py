"""Attention backward on Hopper: a program owns a tile of keys and streams the queries. See docs/hopper.md.

It forms each tile of probabilities once, so it needs five matrix products where the portable kernels need seven. In
return it adds up q's gradient with float32 atomics, whose order `hopper_order.py` fixes for deterministic calls.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from longspan.core.kernels import is_deterministic
from longspan.device.hopper import FLAT, OPERAND, barrier
from longspan.device.hopper_ring import Ring, acquire_empty, new_barriers, publish
from longspan.device.hopper_storage import Source, describe, fetch, new_tiles, readable, tile_at
from longspan.device.hopper_sums import finish_sums, sum_width, sums_shape
from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.maths import INFINITY
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, flat_start, new_gradient, slot_count, strided
from longspan.device.tiles import width_for
from longspan.device.visits import Plan, in_tiles, tile_columns, tiles_in_band
from longspan.ops.attention import hopper_configs
from longspan.ops.attention.hopper_gradients import (
    BOOST,
    BOOST_BITS,
    TILE,
    Gradients,
    KeyBuffers,
    QueryBuffers,
    Rings,
    Targets,
    Work,
    own_gradients,
    sum_queries,
)
from longspan.ops.attention.hopper_order import await_turns, pass_turns
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_backward import Outputs, Statistics
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_runs import Mask, mask_by_key
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    Walk,
    key_work,
    locate_task,
    locate_walk,
    shared_arguments,
)

PART = 128  # features; with four warpgroups, ptxas refuses a wider product
PREPARED = 4096  # elements per program of the preparing pass
FEWEST_TEAMS = 8  # so that one long sequence among short ones still makes enough programs
WAVES = 3  # of programs, at least, where the heads allow it
OVERHANG = 4  # a plan's longest task is cut if it is this many times a processor's share of the work
HANDOVER = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # of a float32 product, free of bank conflicts


@gluon.jit
def _load_queries(
    work: Work, q: Source, grad_out: Source, statistics: gl.tensor, query_tokens: gl.tensor, ring: Ring
) -> None:
    """The loader. It fills a stage for each head and tile of the queries that see the program's keys."""
    queries, tiles, buffers = work.walk.columns, work.walk.tiles, ring.buffers
    lane = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [2], [0]))
    step = 0
    for tile in range(tiles.end - 1, tiles.begin - 1, -1):
        start, stop = tile_columns(tile, work.plan, queries.length, TILE)
        first, count = queries.start + start, stop - start
        for head in range(work.first_head, work.end_head):
            # Past the last query, an infinite `lse` makes the weights 0.
            place = 2 * (gl.cast(head, gl.int64) * query_tokens + first + lane % TILE) + lane // TILE
            row_values = gl.load(statistics + place, lane % TILE < count, gl.where(lane < TILE, INFINITY, 0.0))
            stage = acquire_empty(ring, step)
            filled = ring.filled.index(stage)
            fetch(q, 0, head, first, count, tile_at(buffers.query_tiles, stage), filled)
            fetch(grad_out, 0, head, first, count, tile_at(buffers.grad_tiles, stage), filled)
            if work.lift is not None:
                row_values = gl.where(lane < TILE, row_values - BOOST_BITS, row_values * (work.lift / BOOST))
            buffers.statistics.index(stage).store(row_values)
            publish(ring, stage)
            step += 1


@gluon.jit(do_not_specialize=[*COUNTS, "team_heads", "abreast", "all_keys"])
def _backward_kernel(
    gradients: Gradients, statistics: Statistics, slots: gl.tensor, plan: Plan, mask: Mask,
    turnstiles: gl.tensor, team_heads: gl.tensor, abreast: gl.tensor, all_keys: gl.tensor,
    grad_descriptor: gl.tensor, grad_out: Strided,
    q_descriptor: gl.tensor, k_descriptor: gl.tensor, v_descriptor: gl.tensor,
    operands: Operands, sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor,
    heads: gl.tensor, group: gl.tensor, scoring: Scoring, left: gl.tensor, right: gl.tensor,
    DIM: gl.constexpr, VALUE_DIM: gl.constexpr, WIDTH: gl.constexpr, VALUE_WIDTH: gl.constexpr, KEYS: gl.constexpr,
    STAGES: gl.constexpr, EXCHANGES: gl.constexpr, REGISTERS: gl.constexpr, SUMMER_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """A program takes one slot of keys, and a *team* of query heads that read them.

    Teams start `abreast` at a time, the first slots first: under a causal mask or a plan, those are the longest.
    `turnstiles` makes the sums repeatable. It holds zeros: the programs' counter, then [slots of queries, heads].
    """
    SUMS: gl.constexpr = SUMMER_REGISTERS == 0
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    program = gl.program_id(0) if turnstiles is None else gl.atomic_add(turnstiles, 1, sem="relaxed")
    first_head = (program // (slots * abreast) * abreast + program % abreast) * team_heads
    key_head, key_heads = first_head // group, heads // group
    task = locate_task(operands, counts, plan, program // abreast % slots, KEYS, BY_KEY=True)
    keys, first = task.rows, task.first
    if first >= keys.length:
        return
    queries, band, entries = locate_walk(operands, counts, plan, task, KEYS, TILE, BY_KEY=True)
    walk = Walk(queries, band, in_tiles(entries, plan, TILE))

    dtype: gl.constexpr = operands.k.base.dtype.element_ty
    owned = Ring(
        buffers=KeyBuffers(new_tiles(k_descriptor, 1, WIDTH), new_tiles(v_descriptor, 1, VALUE_WIDTH)),
        filled=new_barriers(1, 2),  # by the keys and the values
        emptied=None,
    )
    query_ring = Ring(
        buffers=QueryBuffers(
            query_tiles=new_tiles(q_descriptor, STAGES, WIDTH),
            grad_tiles=new_tiles(grad_descriptor, STAGES, VALUE_WIDTH),
            statistics=gl.allocate_shared_memory(gl.float32, [STAGES, 2 * TILE], FLAT),
        ),
        filled=new_barriers(STAGES, 3),  # once for each buffer
        emptied=new_barriers(STAGES, 2),  # by both consumers, or both sides
    )
    exchange = Ring(
        buffers=gl.allocate_shared_memory(dtype, [EXCHANGES, KEYS, TILE], OPERAND),
        filled=new_barriers(EXCHANGES, KEYS // TILE + (turnstiles is not None)),  # by its writers, and the opener
        emptied=new_barriers(EXCHANGES, 1),  # by the role that sums the step
    )
    if KEYS == TILE:
        handover = Ring(
            buffers=gl.allocate_shared_memory(gl.float32, [TILE, TILE], HANDOVER),
            filled=new_barriers(1, 1),  # by the value side
            emptied=new_barriers(1, 1),  # by the key side
        )
    else:
        handover = None
    added = None if turnstiles is None else Ring((), new_barriers(2, 1), new_barriers(2, 1))
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    barrier()
    k, v, filled = Source(k_descriptor, operands.k), Source(v_descriptor, operands.v), owned.filled.index(0)
    token, count = keys.start + first, keys.length - first
    fetch(k, keys.sequence, key_head, token, count, tile_at(owned.buffers.key_tiles, 0), filled)
    fetch(v, keys.sequence, key_head, token, count, tile_at(owned.buffers.value_tiles, 0), filled)

    first_key = flat_start(operands.keys, keys, key_tokens) + first
    if gradients.grad_k.dtype.element_ty == gl.float32:
        owner = key_head if turnstiles is None else first_head // team_heads  # repeatable sums are a team's own
        row = owner.to(gl.int64) * all_keys + first_key
        grad_k, grad_v = gradients.grad_k + row * sum_width(DIM), gradients.grad_v + row * sum_width(VALUE_DIM)
    else:
        row = first_key * key_heads + key_head
        grad_k, grad_v = gradients.grad_k + row * DIM, gradients.grad_v + row * VALUE_DIM
    targets = Targets(gradients.query_sums, query_tokens, grad_k, grad_v, key_heads)
    lift = None if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, key_head)
    work = Work(first_head, first_head + team_heads, walk, plan, mask, task, scoring, lift)
    rings = Rings(owned, query_ring, exchange, handover, added)  # type: ignore[arg-type]
    q, upstream = Source(q_descriptor, operands.q), Source(grad_descriptor, grad_out)

    # The roles, and for each but the first its warps and registers.
    AHEAD: gl.constexpr = SUMMER_REGISTERS >= 96
    if turnstiles is not None:
        earlier = tiles_in_band(band, first - KEYS, keys.length, queries.length, KEYS, TILE)
        shared_end = gl.where(first > 0, earlier.end, 0)
        turnstiles += 1 + (queries.start // TILE + queries.sequence + 1) * heads  # the sequence's first slot
        gl.warp_specialize(
            [
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(0))),
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(1))),
                (sum_queries, (work, rings, targets, DIM, AHEAD)),
                (_load_queries, (work, q, upstream, statistics.by_row, query_tokens, query_ring)),
                (await_turns, (work, turnstiles, heads, shared_end, exchange)),
                (pass_turns, (work, turnstiles, heads, rings.added, KEYS)),
            ],
            [4, 4, 2, 1, 1],
            [REGISTERS, SUMMER_REGISTERS, 24, 24, 24],
        )
    elif SUMS:
        gl.warp_specialize(
            [
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(0))),
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(1))),
                (_load_queries, (work, q, upstream, statistics.by_row, query_tokens, query_ring)),
            ],
            [4, 2],
            [REGISTERS, 24],
        )
    elif KEYS == TILE:  # the first role gets the registers that are left, and here the value side needs fewer
        gl.warp_specialize(
            [
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(0))),
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(1))),
                (sum_queries, (work, rings, targets, DIM, AHEAD)),
                (_load_queries, (work, q, upstream, statistics.by_row, query_tokens, query_ring)),
            ],
            [4, 4, 2],
            [REGISTERS, SUMMER_REGISTERS, 24],
        )
    else:  # only as the first role does the summer keep its addresses in registers under ptxas 13
        gl.warp_specialize(
            [
                (sum_queries, (work, rings, targets, DIM, AHEAD)),
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(0))),
                (own_gradients, (work, rings, targets, DIM, VALUE_DIM, SUMS, gl.constexpr(1))),
                (_load_queries, (work, q, upstream, statistics.by_row, query_tokens, query_ring)),
            ],
            [4, 4, 2],
            [REGISTERS, REGISTERS, 24],
        )


@triton.jit(do_not_specialize=COUNTS)
def _prepare_kernel(
    statistics: tl.tensor, sums: tl.tensor, outputs: Outputs, grad_out: Strided,
    query_tokens: tl.tensor, heads: tl.tensor, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """For TOKENS tokens of one head: writes their `Statistics.by_row`, and zeroes the sums of q's gradient."""
    out, lse, grad_lse = outputs
    head, block = (tl.program_id(0) % heads).to(tl.int64), (tl.program_id(0) // heads).to(tl.int64)
    token, feature = block * TOKENS + tl.arange(0, TOKENS), tl.arange(0, width_for(VALUE_DIM))[None, :]
    row, present = token * heads + head, token < query_tokens
    wanted = present[:, None] & (feature < VALUE_DIM)
    output = tl.load(out + row[:, None] * VALUE_DIM + feature, wanted, 0.0).to(tl.float32)
    offset = (token * (grad_out.token_stride >> 3) + head * (grad_out.head_stride >> 3)) * 8  # shows its alignment
    upstream = tl.load(grad_out.base + offset[:, None] + feature, wanted, 0.0)
    # A row with no keys has an output of zeros, and must not pass on a NaN in its upstream gradient.
    delta = tl.sum(tl.where(output == 0, 0.0, output * upstream), 1) - tl.load(grad_lse + row, present, 0.0)
    place = head * query_tokens + token
    tl.store(statistics + 2 * place, base2_lse(tl.load(lse + row, present, 0.0)), present)
    tl.store(statistics + 2 * place + 1, delta, present)
    column = tl.arange(0, width_for(sum_width(DIM)))[None, :]
    tl.store(sums + place[:, None] * sum_width(DIM) + column, 0.0, present[:, None] & (column < sum_width(DIM)))


def _least_divisor(number: int, least: float) -> int:
    """The smallest divisor of `number` that reaches `least`, or the number itself."""
    return next(each for each in range(1, number + 1) if each == number or (each >= least and number % each == 0))


def _longest_task(problem: Problem, keys: int) -> float:
    """A bound on a plan's longest task, as if every query saw its keys. The unit is a processor's share of the work."""
    assert problem.key_entries is not None
    tokens, heads, _ = problem.q.shape
    return ceil_div(tokens, keys) * target_of(problem.device).processors / max(len(problem.key_entries) * heads, 1)


def _takes_pieces(problem: Problem, keys: int) -> bool:
    """Whether a plan's longest tasks are worth cutting, which sends all the keys' gradients through float32 sums."""
    return problem.key_pieces is not None and _longest_task(problem, keys) > OVERHANG


def _teams(problem: Problem, keys: int, in_pieces: bool) -> tuple[int, int]:
    """Into how many teams a key head's query heads are divided, and how many teams start abreast."""
    heads, key_heads = problem.q.shape[1], problem.k.shape[-2]
    if problem.by_key is not None and not in_pieces:
        # With few heads abreast, neighbouring tasks start close together and share their queries in L2. But the last
        # heads' long tasks must have time to end.
        return heads // key_heads, _least_divisor(heads, heads * _longest_task(problem, keys))
    teams_per_wave = target_of(problem.device).processors / ceil_div(problem.k.shape[:-2].numel(), keys)
    fewest = 1 if in_pieces else FEWEST_TEAMS
    shares = _least_divisor(heads // key_heads, max(fewest, WAVES * teams_per_wave) / key_heads)
    return shares, _least_divisor(shares * key_heads, 2 * teams_per_wave)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    (tokens, heads, dim), (key_heads, value_dim) = problem.q.shape, problem.v.shape[-2:]
    width, value_width = hopper_configs.widths_for(problem)
    config, bounds = hopper_configs.BACKWARD[width, value_width], score_bounds(problem, grad_out, grad_lse)
    q, k, v, grad_out = map(readable, (problem.q, problem.k, problem.v, grad_out))
    statistics, sums = lse.new_empty(heads, tokens, 2), lse.new_empty(sums_shape(q))
    block = PREPARED // padded(width)
    launch(
        _prepare_kernel, ceil_div(tokens, block) * heads, q.device,
        statistics, sums, Outputs(out.contiguous(), lse.contiguous(), grad_lse.contiguous()), strided(grad_out),
        tokens, heads, dim, value_dim, block,
    )  # fmt: skip

    if in_pieces := _takes_pieces(problem, config.keys):
        problem = problem._replace(key_tasks=problem.key_pieces)
    shares, abreast = _teams(problem, config.keys, in_pieces)
    turnstiles, copies, summed = None, 1, shares > 1 or in_pieces
    if is_deterministic(problem):
        turnstiles = lse.new_zeros(
            1 + slot_count(q, problem.query_offsets, TILE.value) * heads + heads, dtype=torch.int32
        )
        copies = shares
    grad_k, grad_v = (
        lse.new_zeros(key_heads, copies, *sums_shape(x)[1:]) if summed else new_gradient(x) for x in (k, v)
    )
    (slots, plan), mask = key_work(problem, config.keys), None if problem.runs is None else mask_by_key(problem)
    launch(
        _backward_kernel, slots * shares * key_heads, q.device,
        Gradients(sums, grad_k, grad_v), Statistics(statistics, bounds), slots, plan, mask,
        turnstiles, heads // key_heads // shares, abreast, k.shape[:-2].numel(),
        describe(grad_out, TILE.value, value_width, PART), strided(grad_out),
        describe(q, TILE.value, width, PART), describe(k, config.keys, width, PART),
        describe(v, config.keys, value_width, PART),
        *shared_arguments(problem, q, k, v), dim, value_dim, width, value_width, *config, num_warps=4,
    )  # fmt: skip
    del q, k, v, grad_out  # they may be copies

    if summed:
        grad_k, grad_v = (x.sum(1) if copies > 1 else x[:, 0] for x in (grad_k, grad_v))
        grad_k, grad_v = finish_sums(grad_k, problem.k), finish_sums(grad_v, problem.v)
    return finish_sums(sums, problem.q, problem.scale), grad_k, grad_v, statistics[..., 1].T
