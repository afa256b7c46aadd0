"""Adding a product of 64 rows into sums at the full speed of L2's atomics.

That speed needs each instruction to cover whole 128-byte lines. A matrix product gives each thread columns c, c + 1,
c + 8 and c + 9. So the sums store each run of 16 columns in an order that puts those four side by side. One swap
between the lanes of two rows then completes the lines. At the end, `finish_sums` puts the columns back in order.

Sums are float32, or int64 in the fixed point of `scatter.py`. Those have no vector atomics, and take two swaps.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper import pinned
from longspan.device.launch import ceil_div, launch


def _layout(registers: list[list[int]], lanes: list[list[int]]) -> gl.constexpr:
    """Of [64, 32] terms, given the steps between a thread's first three registers and between its neighbours."""
    bases = [*registers, [8, 0]], [[0, 4], [0, 8], *lanes, [4, 0]], [[16, 0], [32, 0]]
    return gl.constexpr(gl.DistributedLinearLayout(*bases, block_bases=[], shape=[64, 32]))


LINES = _layout([[0, 1], [0, 2], [1, 0]], [[0, 16], [2, 0]])
_HALF_LINES = _layout([[1, 0], [0, 2], [0, 16]], [[0, 1], [2, 0]])
WIDE_LINES = _layout([[1, 0], [2, 0], [0, 16]], [[0, 1], [0, 2]])  # for int64
RUNS = 256  # of 16 columns, per program of `finish_sums`


@gluon.jit
def add_rows(rows: gl.tensor, present: gl.tensor, tile: gl.tensor, COLUMNS: gl.constexpr = 256) -> None:
    """Add the tile's first COLUMNS, a multiple of 32, at the addresses `rows` [64, 1], in LINES or WIDE_LINES."""
    HALF: gl.constexpr = tile.shape[1] // 2
    if HALF >= 32:
        left, right = gl.split(tile.reshape(64, 2, HALF).permute(0, 2, 1))
        add_rows(rows, present, left, COLUMNS)
        if COLUMNS > HALF:
            add_rows(rows + HALF, present, right, COLUMNS - HALF)
    else:
        terms = tile.reshape(64, 2, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, 32)
        if rows.dtype.element_ty == gl.int64:  # Triton would take two swaps at once through shared memory
            terms = gl.convert_layout(pinned(gl.convert_layout(terms, _HALF_LINES)), rows.type.layout)
            terms = gl.inline_asm_elementwise("cvt.rni.s64.f32 $0, $1;", "=l,f", [terms], gl.int64, True, 1)
        else:
            terms = gl.convert_layout(terms, LINES)
        columns = gl.arange(0, 32, gl.SliceLayout(0, rows.type.layout))[None, :]
        gl.atomic_add(rows + columns, terms, present, sem="relaxed")


@triton.constexpr_function
def sum_width(dim: int) -> int:
    """The columns that hold `dim` sums: whole lines."""
    return -(-dim // 32) * 32


def sums_shape(tensor: Tensor) -> tuple[int, int, int]:
    """Of the sums for a [..., heads, dim] tensor: [heads, tokens, columns], so that a tile's rows lie together."""
    return tensor.shape[-2], tensor.shape[:-2].numel(), sum_width(tensor.shape[-1])


@gluon.jit
def add_tile(base: gl.tensor, count: gl.tensor, tile: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> None:
    """Add a product's first `count` rows to consecutive rows of WIDTH sums, from column FIRST as far as they go."""
    if FIRST < WIDTH:
        line = gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
        if count >= 64:  # masked atomics cost a branch each
            add_rows(base + FIRST + line * WIDTH, None, tile, WIDTH - FIRST)
        else:
            add_rows(base + FIRST + line * WIDTH, line < count, tile, WIDTH - FIRST)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _finish_kernel(
    result: tl.tensor, sums: tl.tensor, steps: tl.tensor, tokens: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes RUNS runs of one head."""
    IN_A_ROW: tl.constexpr = sum_width(DIM) // 16
    head, block = (tl.program_id(0) % heads).to(tl.int64), (tl.program_id(0) // heads).to(tl.int64)
    run, column = block * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, 16)[None, :]
    token, feature = run // IN_A_ROW, run % IN_A_ROW * 16 + column
    values = tl.load(sums + (head * tokens * IN_A_ROW + run) * 16 + column, token < tokens).to(tl.float32) * scale
    if steps is not None:
        values *= tl.load(steps + head * tokens + token, token < tokens).to(tl.float32, bitcast=True)
    values = values.reshape(RUNS, 4, 2, 2).permute(0, 2, 1, 3).reshape(RUNS, 16).to(result.dtype.element_ty)
    tl.store(result + (token * heads + head) * DIM + feature, values, (token < tokens) & (feature < DIM))


def finish_sums(sums: Tensor, like: Tensor, scale: float = 1.0, steps: Tensor | None = None) -> Tensor:
    """Sums of `sums_shape` as a tensor `like` that one: with their columns in order, scaled and rounded.

    Sums in fixed point have contiguous `steps`, one for each row.
    """
    result, (heads, tokens, width) = like.new_empty(like.shape), sums.shape
    programs = ceil_div(tokens * width // 16, RUNS) * heads
    launch(_finish_kernel, programs, sums.device, result, sums, steps, tokens, heads, scale, like.shape[-1], RUNS)
    return result
