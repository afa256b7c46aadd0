"""Where keys live, and values and queries with them: the one place that tells the forms of storage apart.

- *Packed*: [tokens, heads, features]. Offsets cut the tokens into sequences. Sequences -1 and B stand for the tokens
  before and after the offsets, which see nothing and are seen by nothing.
- *Padded*: [sequences, tokens, heads, features]. Each sequence has a cache of its own, and uses one span of it.
- *Paged*: [pages, tokens, heads, features]. A row of a table lists a sequence's pages, which then act as its padded
  cache. Taken as packed, the tokens are those of all the table's rows, or with no table those of all the pages.

A kernel finds a sequence's `Span`, asks for one head's `Rows`, and loads tiles of those with `tiles.py`.

A *slot* numbers a tile of tokens among those of all sequences. Packed sequence `s` owns the slots from
`offsets[s] // TILE + s + 1`. That leaves every sequence enough slots and a few spare ones, so the host can size a grid
without reading the offsets.
"""

from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div
from longspan.device.tiles import PagedRows, Rows, is_paged


class Strided(NamedTuple):
    """A packed or padded tensor with its strides, as one kernel argument."""

    base: tl.tensor
    sequence_stride: tl.tensor  # 0 when packed: all sequences share one cache
    token_stride: tl.tensor
    head_stride: tl.tensor
    feature_stride: tl.tensor


class Paged(NamedTuple):
    """A paged tensor with its strides and table, as one kernel argument."""

    base: tl.tensor
    page_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    feature_stride: tl.tensor
    page_bits: tl.tensor  # a page has 2^page_bits tokens
    table: (
        tl.tensor
    )  # contiguous int32 [sequences, width], of pages and -1. Without one, any pointer: None upsets Triton 3.6
    width: tl.tensor


Form = TypeVar("Form", Strided, Paged)


class Packing(NamedTuple):
    """Which of a tensor's tokens belong to each sequence."""

    bounds: tl.tensor  # packed: offsets [B + 1]; padded: spans [B, 2]; None if a sequence has all the tokens
    padded: tl.tensor  # 1 or None, which are constants inside a tuple. Triton 3.6's interpreter takes no bool there


class Span(NamedTuple):
    """One sequence's tokens."""

    sequence: tl.tensor
    start: tl.tensor  # int64, along the tensor's token axis
    length: tl.tensor


def strided(tensor: Tensor) -> Strided:
    """A [tokens, features] tensor counts as packed, with one head."""
    strides = tensor.stride()
    if len(strides) == 2:
        return Strided(tensor, 0, strides[0], 0, strides[1])
    return Strided(tensor, *strides) if len(strides) == 4 else Strided(tensor, 0, *strides)


def paged(tensor: Tensor, table: Tensor | None = None) -> Paged:
    """A [pages, tokens, features] tensor has one head."""
    page_stride, token_stride, *head_stride, feature_stride = tensor.stride()
    page_bits, lookup = tensor.shape[1].bit_length() - 1, (tensor, 0) if table is None else (table, table.shape[1])
    return Paged(tensor, page_stride, token_stride, sum(head_stride), feature_stride, page_bits, *lookup)


def with_alignment_shown(operand: Form, tensor: Tensor) -> Form:
    """Triton sees only multiples of 16 in a stride, and would load heads of 72 features one by one.

    So strides that follow from such a head's size become constants.
    """
    heads, features = tensor.shape[-2:]
    if features % 16 != 8 or operand.head_stride != features:
        return operand
    token_stride = operand.token_stride
    if token_stride == heads * features and heads % 2:
        token_stride = tl.constexpr(token_stride)
    return operand._replace(token_stride=token_stride, head_stride=tl.constexpr(features))


def through_a_table(stages: int) -> int:
    """The stages that load as many tiles ahead as `stages` do without a table. Triton spends half on its entries."""
    return 2 * stages - 1


def packing_of(tensor: Tensor, bounds: Tensor | None) -> Packing:
    return Packing(bounds, 1 if tensor.dim() == 4 else None)


def slot_count(tensor: Tensor, bounds: Tensor | None, tile: int) -> int:
    """How many slots cover the tensor with tiles of `tile` tokens."""
    if tensor.dim() == 4:
        return tensor.shape[0] * ceil_div(tensor.shape[1], tile)
    tokens = tensor.shape[0]
    return ceil_div(tokens, tile) if bounds is None else tokens // tile + bounds.shape[0] + 1


def new_gradient(tensor: Tensor) -> Tensor:
    """Room for a gradient that is written slot by slot. No slot covers a padded cache's tokens outside its span."""
    return tensor.new_zeros(tensor.shape) if tensor.dim() == 4 else tensor.new_empty(tensor.shape)


@triton.jit
def locate_slot(
    packing: Packing, sequences: tl.tensor, slot: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slot's sequence, and its first token within that sequence. A spare slot begins past the sequence's end."""
    if packing.padded is not None:
        sequence, first = slot % sequences, slot // sequences * TILE
    else:
        sequence = slot * 0
        first_slot = 0
        if packing.bounds is not None:  # bisect for the last sequence whose slots begin at or before this one
            sequence -= 1
            highest = sequences
            while sequence < highest:
                middle = (sequence + highest + 1) >> 1
                middle_slot = tl.load(packing.bounds + middle) // TILE + middle + 1
                reached = middle_slot <= slot
                sequence = tl.where(reached, middle, sequence)
                first_slot = tl.where(reached, middle_slot, first_slot)
                highest = tl.where(reached, highest, middle - 1)
        first = (slot - first_slot) * TILE
    return sequence, first


@triton.jit
def within_offsets(sequence: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """False for the two sequences that stand for the tokens outside the offsets."""
    return (sequence >= 0) & (sequence < sequences)


@triton.jit
def span_of(packing: Packing, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> Span:
    """`tokens` is the size of the tensor's token axis."""
    if packing.bounds is None:
        start, end = tokens * 0, tokens
    elif packing.padded is not None:
        inside, pair = within_offsets(sequence, sequences), packing.bounds + 2 * sequence
        start, end = tl.load(pair, inside, 0), tl.load(pair + 1, inside, 0)
    else:
        start = tl.load(packing.bounds + sequence, sequence >= 0, 0)
        end = tl.load(packing.bounds + sequence + 1, sequence < sequences, tokens)
    return Span(sequence, start.to(tl.int64), end - start)


@triton.jit
def flat_start(packing: Packing, span: Span, tokens: tl.tensor) -> tl.tensor:
    """The span's first token in a contiguous tensor of the same form, with padded caches laid end to end."""
    start = span.start
    if packing.padded is not None:
        start += span.sequence.to(tl.int64) * tokens
    return start


@triton.jit
def _pages_of_head(tensor: Paged, head: tl.tensor, sequence: tl.tensor) -> PagedRows:
    base = tensor.base + tl.cast(head, tl.int64) * tensor.head_stride
    table = tensor.table + tl.cast(sequence, tl.int64) * tensor.width
    return PagedRows(base, tensor.token_stride, tensor.feature_stride, tensor.page_stride, tensor.page_bits, table)


@triton.jit
def tokens_in_span(tensor: Strided, span: Span, head: tl.tensor) -> Rows:
    """One head of a sequence. Row 0 is the span's first token. In pages, a span starts at 0."""
    if is_paged(tensor):
        rows = _pages_of_head(tensor, head, span.sequence)
    else:
        cache = tensor.base + span.sequence.to(tl.int64) * tensor.sequence_stride
        base = cache + span.start * tensor.token_stride + tl.cast(head, tl.int64) * tensor.head_stride
        rows = Rows(base, tensor.token_stride, tensor.feature_stride)
    return rows


@triton.jit
def tokens_of_head(tensor: Strided, head: tl.tensor) -> Rows:
    """One head of a packed tensor. Row `i` is token `i`."""
    if is_paged(tensor):
        rows = _pages_of_head(tensor, head, 0)
    else:
        base = tensor.base + tl.cast(head, tl.int64) * tensor.head_stride
        rows = Rows(base, tensor.token_stride, tensor.feature_stride)
    return rows


@triton.jit
def heads_of_token(tensor: Strided, token: tl.tensor, first_head: tl.tensor) -> Rows:
    """One token of a packed tensor. Row 0 is `first_head`."""
    offset = tl.cast(token, tl.int64) * tensor.token_stride + tl.cast(first_head, tl.int64) * tensor.head_stride
    return Rows(tensor.base + offset, tensor.head_stride, tensor.feature_stride)


@triton.jit
def pair_addresses(tensor: Strided, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where the features of each (token, head) pair of a packed tensor begin. Both are int64."""
    return tensor.base + (tokens * tensor.token_stride + heads * tensor.head_stride)
