"""Arithmetic that Triton lacks, or does less exactly by default."""

import triton
import triton.language as tl

from longspan.core.backends import interpreting

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)  # in float32
INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    """A matrix product summed in float32, never through TF32."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        result = tl.dot(left, right, accumulator, input_precision="ieee")
    else:
        result = tl.dot(left, right, accumulator)
    return result


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """Keeps NaN, which a plain `tl.maximum` drops on a GPU."""
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def inverse_of_power(power: tl.tensor) -> tl.tensor:
    """Exactly `1 / power`, for a float32 power of two from 2^-126 to 2^126, in one instruction."""
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to about float32's precision. Near 0 it uses a series, since the exponential form cancels there."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    far = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.09, x + x * square * series, far)
