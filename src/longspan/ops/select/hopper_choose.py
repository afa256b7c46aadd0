"""The choice kernel with a register layout that plain Triton cannot ask for.

Each warp owns one consecutive stretch of the candidates. Counting the winners before a lane then
crosses warps only once, and winners are stored straight from the registers that hold them.

A program spends most of its time waiting for its counts. So where many rows are *short*, a variant with half the warps
takes those, and a processor runs twice as many of them at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.ops.select.triton_choose import choose_row
from longspan.ops.select.triton_tasks import COUNTS, STEP, Chunk, Ranges, row_range


@gluon.constexpr_function
def _stretches(size: int, run: int, warps: int) -> gl.DistributedLinearLayout:
    """Each warp holds a consecutive stretch. In it, a thread holds `run` neighbours out of every `32 * run`."""
    steps = [[1 << bit] for bit in range(size.bit_length() - 1)]
    lanes, stretch = run.bit_length() - 1, (size // warps).bit_length() - 1
    registers = steps[:lanes] + steps[lanes + 5 : stretch]
    return gl.DistributedLinearLayout(registers, steps[lanes : lanes + 5], steps[stretch:], [], [size])


@gluon.jit
def _lanes(SIZE: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SIZE, _stretches(SIZE, RUN, gl.num_warps()))


@gluon.jit
def _count_flags(flags: gl.tensor) -> gl.tensor:
    """A thread counts in floats, whose adder is otherwise idle. A warp then sums integers, in one instruction."""
    WARPS: gl.constexpr = gl.num_warps()
    ones = gl.where(flags, 1.0, 0.0).reshape(WARPS, flags.shape[0] // WARPS // 128, 32, 4)
    return gl.sum(gl.sum(gl.sum(gl.sum(ones, 1), 2).to(gl.int32), 1), 0)


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _before(counts: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """The sum of the earlier counts along the axis."""
    return gl.associative_scan(counts, AXIS, _add) - counts


@gluon.jit
def _places(flags: gl.tensor) -> gl.tensor:
    """For each flag, how many are set before it.

    A warp's stretch is cut into rows of 128 flags. A count within a row fits a byte, so up to four rows are packed into
    one word and share one scan across the warp. The totals of earlier rows and warps are added afterwards.
    """
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = flags.shape[0] // WARPS // 128
    BYTES: gl.constexpr = 4 if ROWS > 4 else ROWS
    WORDS: gl.constexpr = ROWS // BYTES
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 1, 1, 32], [WARPS, 1, 1, 1], [3, 2, 1, 0])
    totals: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0])
    byte = gl.arange(0, BYTES, gl.SliceLayout(0, gl.SliceLayout(0, gl.SliceLayout(3, layout))))
    shift = (byte * 8)[None, :][None, :, :][:, :, :, None]
    counts = gl.convert_layout(flags.to(gl.uint32).reshape(WARPS, WORDS, BYTES, 128), layout)
    packed = gl.sum(counts << shift, 2, keep_dims=True)
    within_row = _before(packed, 3) >> shift & 255

    rows = (gl.sum(packed, 3, keep_dims=True) >> shift & 255).reshape(WARPS, ROWS, 1)
    rows = gl.convert_layout(rows, totals)
    earlier = _before(rows, 1) + _before(gl.sum(rows, 1, keep_dims=True), 0)
    places = within_row + gl.convert_layout(earlier.reshape(WARPS, WORDS, BYTES, 1), layout)
    return gl.convert_layout(places.reshape(flags.shape[0]).to(gl.int32), flags.type.layout)


@gluon.jit(do_not_specialize=[*COUNTS, "divided"])
def choose_kernel(
    workspace: gl.tensor, ranges: Ranges, keys: gl.tensor, topk: gl.tensor, score_all: gl.tensor, first: gl.tensor,
    rows: gl.tensor, row_words: gl.tensor, room: gl.tensor, planned: gl.tensor, turn: gl.tensor,
    ids: gl.tensor, id_scores: gl.tensor, LIST: gl.constexpr, GROUPED: gl.constexpr, MERGED: gl.constexpr,
    divided: gl.tensor, SHORT: gl.constexpr,
) -> None:  # fmt: skip
    """If the rows are `divided`, this launch takes only the SHORT ones, or only the others."""
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    if divided != 0:
        start, end = row_range(chunk, gl.num_programs(0) - 1 - gl.program_id(0))
        if (end - start // STEP * STEP <= 4 * LIST) != SHORT:
            return
    choose_row(chunk, turn, ids, id_scores, LIST, GROUPED, MERGED, _lanes, _places, _count_flags, SHORT)


def launch_options(width: int, decoding: bool) -> dict[str, int]:
    """With few rows, most of the time goes to fetching instructions. More warps make each one's code shorter."""
    return {"num_warps": 16 if decoding else width // 256, "maxnreg": 128}
