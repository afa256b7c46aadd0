"""The choice kernel with a register layout that plain Triton cannot ask for.

Each warp owns one consecutive stretch of the candidates. Counting the winners before a lane then
crosses warps only once, and winners are stored straight from the registers that hold them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.ops.select.triton_choose import choose_row
from longspan.ops.select.triton_score import COUNTS


@gluon.constexpr_function
def _stretches(size: int, run: int, warps: int) -> gl.DistributedLinearLayout:
    """A thread holds `run` neighbours out of every `32 * run`."""
    steps = [[1 << bit] for bit in range(size.bit_length() - 1)]
    lanes, stretch = run.bit_length() - 1, (size // warps).bit_length() - 1
    registers = steps[:lanes] + steps[lanes + 5 : stretch]
    return gl.DistributedLinearLayout(registers, steps[lanes : lanes + 5], steps[stretch:], [], [size])


@gluon.jit
def _lanes(SIZE: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SIZE, _stretches(SIZE, RUN, gl.num_warps()))


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _before(counts: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.associative_scan(counts, AXIS, _add) - counts


@gluon.jit
def _places(flags: gl.tensor) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0])
    counts = gl.convert_layout(flags.to(gl.int32).reshape(WARPS, flags.shape[0] // WARPS // 128, 128), layout)
    totals: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0])
    rows = gl.convert_layout(gl.sum(counts, 2, keep_dims=True), totals)
    earlier = _before(rows, 1) + _before(gl.sum(rows, 1, keep_dims=True), 0)
    places = _before(counts, 2) + gl.convert_layout(earlier, layout)
    return gl.convert_layout(places.reshape(flags.shape[0]), flags.type.layout)


@gluon.jit(do_not_specialize=COUNTS)
def choose_kernel(
    workspace: gl.tensor, row_step: gl.tensor, panel_step: gl.tensor, panel_start: gl.tensor, first: gl.tensor,
    starts: gl.tensor, ends: gl.tensor, range_strides: gl.tuple, keys: gl.tensor, topk: gl.tensor,
    ids: gl.tensor, id_scores: gl.tensor, LIST: gl.constexpr, GROUPED: gl.constexpr, MERGED: gl.constexpr,
) -> None:  # fmt: skip
    choose_row(
        workspace, row_step, panel_step, panel_start, first, starts, ends, range_strides, keys, topk,
        ids, id_scores, LIST, GROUPED, MERGED, _lanes, _places,
    )  # fmt: skip


def launch_options(width: int) -> dict[str, int]:
    return {"num_warps": width // 256, "maxnreg": 128}
