"""Gluon pieces for sm_90, and the one place that knows how Triton versions name them."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from longspan.device.folds import thread_sums
from longspan.device.maths import INFINITY, tanh

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in 3.8
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

# Layouts in shared memory: of a 16-bit operand of the tensor cores, and of a plain vector.
OPERAND = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def product_layout(columns: int, warpgroups: int = 1) -> gl.NVMMADistributedLayout:
    """A 64-row accumulator, of which one instruction covers `columns`. Several warpgroups divide the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, warpgroups], [16, columns, 16])


@gluon.constexpr_function
def _sector_layout(columns: int, warpgroups: int) -> gl.DistributedLinearLayout:
    """A [64, columns] accumulator with four neighbouring columns in a thread.

    A matrix product gives each thread columns c, c + 1, c + 8 and c + 9. Swapping two of them with the next lane
    gives this layout.
    """
    share = columns // warpgroups
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2]] + [[0, 1 << bit] for bit in range(4, share.bit_length() - 1)] + [[8, 0]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]] + [[0, share]] * (warpgroups - 1),
        block_bases=[],
        shape=[64, columns],
    )


@gluon.jit
def opaque_zero(counter: gl.tensor) -> gl.tensor:
    """0 for any `counter` >= 0, in a form that the compiler cannot hoist out of the counter's loop.

    Index a buffer with it, and the buffer's dozens of matrix descriptors are computed where they are used. Hoisted,
    they would fill the registers and spill.
    """
    return gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [counter], gl.int32, is_pure=True, pack=1)


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """The same float32 values. Arithmetic on them cannot be moved above this point."""
    return gl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [values], gl.float32, is_pure=False, pack=1)


@gluon.jit
def await_other_warpgroup() -> None:
    """Wait for its `signal_other_warpgroup`, at a hardware barrier that Triton leaves free. Calls must alternate."""
    gl.inline_asm_elementwise("bar.sync 8, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def signal_other_warpgroup() -> None:
    gl.inline_asm_elementwise("bar.arrive 8, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _rescaling_code(count: int) -> str:
    """Its operands are `count` results, values and factors. A thread's two rows have the factors 0 and 2."""
    copies = "".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.eq.f32 p, ${2 * count}, 1.0; setp.eq.and.f32 p, ${2 * count + 2}, 1.0, p;"
    return f"{{ .reg .pred p; {copies} {test} vote.sync.all.pred p, p, -1; @p bra.uni same; {products} same: }}"


@gluon.constexpr_function
def _float_operands(results: int, arguments: int) -> str:
    return ",".join(["=&f"] * results + ["f"] * arguments)


@gluon.jit
def rescaled(product: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """A warpgroup's accumulator times a factor for each row. A warp whose factors are all 1 skips the work."""
    COUNT: gl.constexpr = product.shape[1] // 2
    factors = gl.convert_layout(factors, gl.SliceLayout(1, product.type.layout))[:, None]
    constraints: gl.constexpr = _float_operands(COUNT, 2 * COUNT)
    return gl.inline_asm_elementwise(_rescaling_code(COUNT), constraints, [product, factors], gl.float32, False, COUNT)


@gluon.jit
def advance_sums(running_sums: gl.tensor, rescale: gl.tensor, weights: gl.tensor) -> gl.tensor:
    """A softmax's `thread_sums` after one more tile. Threads then need not meet before the last one."""
    own_sums = thread_sums(weights)
    return gl.fma(running_sums, gl.convert_layout(rescale, gl.SliceLayout(1, own_sums.type.layout))[:, None], own_sums)


@gluon.jit
def fast_tanh(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """For inputs of `dtype`. The hardware's tanh is good to 11 bits, which is enough for bfloat16 but not float16."""
    if dtype == gl.bfloat16:
        result = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
    else:
        result = tanh(x)
    return result


@gluon.jit
def widened(tile: gl.tensor) -> gl.tensor:
    """As float32. A plain cast from bfloat16 would have the values rounded one by one, by a slow instruction."""
    if tile.dtype == gl.bfloat16:
        code: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        result = gl.inline_asm_elementwise(code, "=r,=r,r", [tile], gl.float32, is_pure=True, pack=2)
    else:
        result = tile.to(gl.float32)
    return result


@gluon.jit
def hide_outside(scores: gl.tensor, low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """A product with -inf outside each row's columns `low..high`, both included.

    Two bits of a column's number depend on the thread. With those moved to the bounds, the rest are constants, which
    take no registers.
    """
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    own, constant = column & 6, column & ~6
    low, high = pinned_int(low[:, None] - own), pinned_int(high[:, None] - own)
    return gl.where((constant >= low) & (constant <= high), scores, -INFINITY)


@gluon.jit
def hide_unmarked(scores: gl.tensor, words: gl.tensor) -> gl.tensor:
    """A product of 64 columns with -inf where a row's int64 word lacks the column's bit. See `hide_outside`."""
    column = gl.arange(0, 64, gl.SliceLayout(0, scores.type.layout))[None, :]
    own, constant = column & 6, column & ~6
    low, high = pinned_int(words.to(gl.int32)[:, None] >> own), pinned_int((words >> 32).to(gl.int32)[:, None] >> own)
    return gl.where(gl.where(constant < 32, low, high) & (1 << (constant & 31)) != 0, scores, -INFINITY)


@gluon.jit
def pinned_int(values: gl.tensor) -> gl.tensor:
    """The same int32 values, in a form that the compiler cannot merge with the arithmetic that follows."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.int32, is_pure=True, pack=1)


@gluon.constexpr_function
def copy_layout(warps: int) -> gl.BlockedLayout:
    """Eight threads copy 128 consecutive bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def copy_rows(
    target: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor, FEATURES: gl.constexpr = 512
) -> None:
    """Start copying from the addresses `rows`. Absent rows, and features from FEATURES on, arrive as zeros."""
    features = gl.arange(0, target.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    wanted = present[:, None] & (features < FEATURES) if FEATURES < target.shape[1] else present[:, None]
    copy_async(target, rows[:, None] + features, wanted)


@gluon.jit
def copies_landed() -> None:
    """Wait until the tensor cores may read all that this role has copied."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()  # the copies are ordinary stores, and the tensor cores read through another path
    barrier()


@gluon.jit
def store_product(
    base: gl.tensor, stride: gl.tensor, count: gl.tensor, tile: gl.tensor, FEATURES: gl.constexpr = 512
) -> None:
    """Store an accumulator's first `count` rows and FEATURES columns, in whole 32-byte sectors."""
    layout: gl.constexpr = _sector_layout(tile.shape[1], gl.num_warps() // 4)
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    features = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    present = (rows < count) & (features < FEATURES) if FEATURES < tile.shape[1] else rows < count
    gl.store(base + rows * stride + features, gl.convert_layout(tile.to(base.dtype.element_ty), layout), present)


@gluon.jit
def prefetch(addresses: gl.tensor) -> None:
    """Bring the addresses' 128-byte lines into L2."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_run(addresses: gl.tensor, wanted: gl.tensor, BYTES: gl.constexpr) -> None:
    """Bring BYTES from each wanted address into L2. Addresses and BYTES are multiples of 16.

    A warp issues its threads' requests one after another, so spread them over the warps.
    """
    code: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; }"
    operands = [addresses, wanted.to(gl.int32), BYTES]
    gl.inline_asm_elementwise(code, "=r,l,r,r", operands, gl.int32, is_pure=False, pack=1)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if Triton could not tell that its rows can be read 16 bytes at a time."""
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % 16 or any(stride % 16 for stride in outer):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
