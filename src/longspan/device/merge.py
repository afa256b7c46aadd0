"""Merging attention results that programs computed over separate shares of the keys."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import finish_softmax, shift_for

TILE_ELEMENTS = 4096  # splits x features that one program holds


@triton.jit
def merge_row(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    row: tl.tensor, head: tl.tensor, first: tl.tensor, splits: tl.tensor, part: tl.tensor,
    VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one part of a row's features, from its `splits` partial results, which begin at `first`.

    That is a softmax over the splits, whose logits are their `lse`. The sink joins here, once.
    """
    places, real = first + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    features = part * FEATURES + tl.arange(0, FEATURES)
    logits = tl.load(partial_lse + places, real, -INFINITY)
    present = real[:, None] & (features[None, :] < VALUE_DIM)
    outputs = tl.load(partial_out + places[:, None] * VALUE_DIM + features[None, :], present, 0.0)
    sink_logit = -INFINITY if sink is None else tl.load(sink + head).to(tl.float32)

    top = tl.max(logits)
    weights = tl.exp(logits - shift_for(top))
    normaliser, row_lse = finish_softmax(top * LOG2_E, tl.sum(weights), sink_logit)
    output = tl.sum(outputs * weights[:, None], 0) * normaliser
    tl.store(out + row * VALUE_DIM + features, output.to(out.dtype.element_ty), features < VALUE_DIM)
    tl.store(lse + row, row_lse, part == 0)


@triton.jit(do_not_specialize=["splits", "heads"])
def _merge_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    splits: tl.tensor, heads: tl.tensor, VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """For rows that all have the same number of splits."""
    parts = tl.cdiv(VALUE_DIM, FEATURES)
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    merge_row(
        out, lse, sink, partial_out, partial_lse, row, row % heads, row * splits, splits, part,
        VALUE_DIM, SPLITS, FEATURES,
    )  # fmt: skip


def merge_splits(
    out: Tensor, lse: Tensor, sink: Tensor | None, partial_out: Tensor, partial_lse: Tensor, most_splits: int
) -> None:
    """Fill `out` and `lse` from float32 [tokens, heads, splits, dim] and [tokens, heads, splits] without sinks.

    All are contiguous. `most_splits` is a fixed power of two, so that one compiled kernel serves every count.
    """
    tokens, heads, splits, value_dim = partial_out.shape
    features = min(TILE_ELEMENTS // most_splits, padded(value_dim))
    launch(
        _merge_kernel, tokens * heads * ceil_div(value_dim, features), out.device,
        out, lse, sink, partial_out, partial_lse, splits, heads, value_dim, most_splits, features,
    )  # fmt: skip
