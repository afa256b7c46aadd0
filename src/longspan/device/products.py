"""Products of float32 matrices on the tensor cores, at float32's accuracy.

A float32 is the exact sum of three bfloat16 *parts*, and six of the nine products of parts are large enough to matter.
Triton's own "bf16x6" works so too, but it rounds the largest floats to infinity and drops the last bits of small ones.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from longspan.device.maths import INFINITY, INTERPRETED, dot

# Each part is stored this many times larger than the one before, so that those of a small float do not underflow.
# Any more, and the smaller products could overflow where the result does not.
_GAIN = tl.constexpr(64.0)


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    """Those that a bfloat16 holds. Cutting the others off cannot overflow, as rounding would."""
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`x = high + middle / GAIN + low / GAIN^2`. If `x` is not finite, `high` is `x` and the others are NaN."""
    high = _leading_bits(x + 0.0)  # the sum of any NaN is one whose leading bits show it
    rest = (x - high) * _GAIN
    middle = _leading_bits(rest)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), ((rest - middle) * _GAIN).to(tl.bfloat16)


@triton.jit
def product_in_parts(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Tensor cores truncate their sums, so the smallest terms come first."""
    left_high, left_middle, left_low = _parts(left)
    right_high, right_middle, right_low = _parts(right)
    small = dot(left_middle, right_middle, dot(left_low, right_high, dot(left_high, right_low)))
    small = dot(left_middle, right_high, dot(left_high, right_middle, small * (1 / _GAIN)))
    # The high parts alone decide which results are infinite or NaN.
    return dot(left_high, right_high, tl.where(tl.abs(small) < INFINITY, small * (1 / _GAIN), 0.0))


@triton.jit
def fast_dot(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    """`dot`, with float32 taken in parts on sm_90. That pays only on large tiles, which other GPUs' tables lack."""
    if left.dtype == tl.float32 and not INTERPRETED and cuda_capability_geq(9) and not cuda_capability_geq(10):
        result = product_in_parts(left, right)
        if accumulator is not None:  # outside the tensor cores, whose truncations would add up over a long walk
            result += accumulator
    else:
        result = dot(left, right, accumulator)
    return result
