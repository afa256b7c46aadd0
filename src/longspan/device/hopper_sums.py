"""Adding a [64, 64] product into float32 sums at the full speed of L2's atomics.

That speed needs each instruction to cover whole 128-byte lines. A matrix product gives each thread columns c, c + 1,
c + 8 and c + 9. So the sums store each run of 16 columns in an order that puts those four side by side. One swap
between the lanes of two rows then completes the lines. At the end, `finish_sums` puts the columns back in order.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.launch import ceil_div, launch

LINES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [1, 0], [0, 32], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)
RUNS = 256  # of 16 columns, per program of `finish_sums`


@gluon.jit
def add_rows(rows: gl.tensor, present: gl.tensor, tile: gl.tensor) -> None:
    """`rows` [64, 1], in the layout LINES, are the addresses of the tile's rows."""
    tile = gl.convert_layout(tile.reshape(64, 4, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, 64), rows.type.layout)
    gl.atomic_add(rows + gl.arange(0, 64, gl.SliceLayout(0, rows.type.layout))[None, :], tile, present, sem="relaxed")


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
        if tile.shape[1] > 64:
            left, right = gl.split(tile.reshape(64, 2, tile.shape[1] // 2).permute(0, 2, 1))
            add_tile(base, count, left, FIRST, WIDTH)
            add_tile(base, count, right, FIRST + tile.shape[1] // 2, WIDTH)
        else:
            line = gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
            inside = gl.arange(0, 64, gl.SliceLayout(0, LINES))[None, :] < WIDTH - FIRST
            if count >= 64:  # masked atomics cost a branch each, unless the mask is known when compiling
                add_rows(base + FIRST + line * WIDTH, inside, tile)
            else:
                add_rows(base + FIRST + line * WIDTH, inside & (line < count), tile)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _finish_kernel(
    result: tl.tensor, sums: tl.tensor, tokens: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes RUNS runs of one head."""
    IN_A_ROW: tl.constexpr = sum_width(DIM) // 16
    head, block = (tl.program_id(0) % heads).to(tl.int64), (tl.program_id(0) // heads).to(tl.int64)
    run, column = block * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, 16)[None, :]
    token, feature = run // IN_A_ROW, run % IN_A_ROW * 16 + column
    values = tl.load(sums + (head * tokens * IN_A_ROW + run) * 16 + column, token < tokens) * scale
    values = values.reshape(RUNS, 4, 2, 2).permute(0, 2, 1, 3).reshape(RUNS, 16).to(result.dtype.element_ty)
    tl.store(result + (token * heads + head) * DIM + feature, values, (token < tokens) & (feature < DIM))


def finish_sums(sums: Tensor, like: Tensor, scale: float = 1.0) -> Tensor:
    """Sums of `sums_shape` as a tensor `like` that one: with their columns in order, scaled and rounded."""
    result, (heads, tokens, width) = like.new_empty(like.shape), sums.shape
    programs = ceil_div(tokens * width // 16, RUNS) * heads
    launch(_finish_kernel, programs, sums.device, result, sums, tokens, heads, scale, like.shape[-1], RUNS)
    return result
