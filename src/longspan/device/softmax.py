"""Online softmax. Running statistics are in base 2; `lse` and sinks are in natural log."""

import triton
import triton.language as tl

from longspan.device.maths import INFINITY, LARGEST, LN_2, LOG2_E


@triton.jit
def shift_for(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from logits with this maximum. It is 0 if all are -inf, where the maximum would give NaN."""
    return tl.where(maximum == -INFINITY, 0.0, maximum)


@triton.jit
def softmax_weights(
    scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor, running_max: tl.tensor, SLACK: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`advance_softmax` for a caller that takes the rows' maxima and sums in its own way."""
    new_max = tl.maximum(running_max, row_max * scale)
    if SLACK > 0:
        new_max = tl.where(new_max > running_max + SLACK, new_max, running_max)
    shift = shift_for(new_max)
    return tl.exp2(tl.fma(scores, scale, -shift[:, None])), tl.exp2(running_max - shift), new_max


@triton.jit
def advance_softmax(
    scores: tl.tensor, scale: tl.tensor, running_max: tl.tensor, running_sum: tl.tensor, SLACK: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in the base-2 logits `scores * scale` [rows, keys], with `scale` > 0.

    Returns the tile's unnormalised weights, the factor for earlier output, and the new statistics.
    The running maximum is raised only when the true one exceeds it by more than SLACK. With SLACK > 0 most factors are
    then exactly 1, and weights reach 2^SLACK.
    """
    weights, rescale, new_max = softmax_weights(scores, tl.max(scores, 1), scale, running_max, SLACK)
    return weights, rescale, new_max, running_sum * rescale + tl.sum(weights, 1)


@triton.jit
def finish_softmax(running_max: tl.tensor, running_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Join the sink (-inf for none). Returns the factor that normalises the output, and `lse`."""
    key_max = running_max * LN_2
    top = tl.minimum(tl.maximum(key_max, sink), LARGEST)  # a sink of +inf then makes the total +inf, not NaN
    top = shift_for(top)
    rescale = tl.exp(key_max - top)
    total = running_sum * rescale + tl.exp(sink - top)
    return tl.where(running_sum == 0, 0.0, rescale / total), top + tl.log(total)


@triton.jit
def base2_lse(lse: tl.tensor) -> tl.tensor:
    """What to subtract from base-2 logits for probabilities; an empty row's come out as 0."""
    return tl.where(lse == -INFINITY, INFINITY, lse * LOG2_E)
