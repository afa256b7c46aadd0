"""Keeping the scores' gradient within float16's range.

A backward rounds that gradient to the inputs' dtype for its products. In float16 it would overflow under loss
scaling and vanish under a small upstream gradient, well before the results do. So it is multiplied by a *lift*,
a power of two chosen from a bound on it, and the products are divided by the same.

The other dtypes have float32's range. Their kernels get None for the bounds, and compile without any of this.
"""

import torch
import triton
import triton.language as tl


def needs_lift(dtype: torch.dtype) -> bool:
    return dtype == torch.float16


@triton.jit
def lift_for(bound: tl.tensor) -> tl.tensor:
    """The largest power of two, up to 2^40, that keeps `bound` below 2^15."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23 & 255) - 126  # bound < 2^exponent
    return ((tl.minimum(15 - exponent, 40) + 127) << 23).to(tl.float32, bitcast=True)
