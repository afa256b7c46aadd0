"""Adding a [64, 64] product into float32 sums at the full speed of L2's atomics.

That speed needs each instruction to cover whole 128-byte lines. A matrix product gives each thread columns c, c + 1,
c + 8 and c + 9. So the sums store each run of 16 columns in an order that puts those four side by side. One swap
between the lanes of two rows then completes the lines. At the end, `finish_sums` puts the columns back in order.
"""

import torch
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


@triton.jit(do_not_specialize=["runs"])
def _finish_kernel(result: tl.tensor, sums: tl.tensor, runs: tl.tensor, scale: tl.tensor, RUNS: tl.constexpr) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = run * 16 + tl.arange(0, 16)[None, :]
    values = (tl.load(sums + place, run < runs) * scale).reshape(RUNS, 4, 2, 2).permute(0, 2, 1, 3).reshape(RUNS, 16)
    tl.store(result + place, values.to(result.dtype.element_ty), run < runs)


def finish_sums(sums: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """The contiguous sums with their columns in order, scaled and rounded."""
    result, runs = sums.new_empty(sums.shape, dtype=dtype), sums.numel() // 16
    launch(_finish_kernel, ceil_div(runs, RUNS), sums.device, result, sums, runs, scale, RUNS)
    return result
