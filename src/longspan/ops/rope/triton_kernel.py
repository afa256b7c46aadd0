"""The RoPE kernel. A program takes some heads of one token, which share their angles."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.storage import Strided, strided

ELEMENTS = 4096  # per program


@triton.jit
def _features(tensor: Strided, row: tl.tensor, token: tl.tensor, head: tl.tensor, feature: tl.tensor) -> tl.tensor:
    start = tensor.base + (row * tensor.sequence_stride + token * tensor.token_stride)
    return start + (head * tensor.head_stride + feature[None, :].to(tl.int64) * tensor.feature_stride)


@triton.jit(do_not_specialize=["length", "heads"])
def _rope_kernel(
    out: Strided, x: Strided, cos: Strided, sin: Strided, length: tl.tensor, heads: tl.tensor,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, BACKWARDS: tl.constexpr,
) -> None:  # fmt: skip
    parts = tl.cdiv(heads, HEADS)
    number, head = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * HEADS + tl.arange(0, HEADS)
    row, token, head = number // length, number % length, head[:, None].to(tl.int64)
    pair, feature = tl.arange(0, WIDTH), tl.arange(0, 2 * WIDTH)
    by_pair, by_feature = (head < heads) & (pair[None, :] < PAIRS), (head < heads) & (feature[None, :] < 2 * PAIRS)
    cosine = tl.load(_features(cos, row, token, 0, pair), pair[None, :] < PAIRS).to(tl.float32)
    sine = tl.load(_features(sin, row, token, 0, pair), pair[None, :] < PAIRS).to(tl.float32)
    if BACKWARDS:
        first = tl.load(_features(x, row, token, head, pair), by_pair).to(tl.float32)
        second = tl.load(_features(x, row, token, head, PAIRS + pair), by_pair).to(tl.float32)
        turned = tl.join(first * cosine + second * sine, second * cosine - first * sine)
        tl.store(_features(out, row, token, head, feature), turned.reshape(HEADS, 2 * WIDTH), by_feature)
    else:
        both = tl.load(_features(x, row, token, head, feature), by_feature).to(tl.float32)
        first, second = both.reshape(HEADS, WIDTH, 2).split()
        tl.store(_features(out, row, token, head, pair), first * cosine - second * sine, by_pair)
        tl.store(_features(out, row, token, head, PAIRS + pair), second * cosine + first * sine, by_pair)


def rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> None:
    (batch, length, heads, _), pairs = x.shape, cos.shape[3]
    width = padded(pairs, 1)
    tile = max(ELEMENTS // (2 * width), 1)
    operands = out, x, *(angle.expand(batch, length, 1, pairs) for angle in (cos, sin))
    launch(
        _rope_kernel, batch * length * ceil_div(heads, tile), x.device,
        *map(strided, operands), length, heads, pairs, width, tile, backwards,
    )  # fmt: skip
