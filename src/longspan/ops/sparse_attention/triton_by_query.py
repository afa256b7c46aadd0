"""The backward in which a program owns some of one query's keys, and adds its terms to theirs with atomics.

It moves fewer bytes than `triton_by_key.py` when many heads share short runs.
"""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.cache import band_width
from longspan.device.launch import ceil_div, launch, padded
from longspan.device.scatter import scatter_add
from longspan.device.tiles import Rows, gather_rows
from longspan.device.visits import keys_at, list_of_row
from longspan.ops.sparse_attention.problem import Problem
from longspan.ops.sparse_attention.triton_backward import Terms, add_product, backward_in_chunks
from longspan.ops.sparse_attention.triton_tasks import ID_COUNTS, config_of, divide, id_arguments


@triton.jit(do_not_specialize=[*ID_COUNTS, "groups", "band_tiles"])
def _by_query_kernel(
    sums: tl.tensor, terms: Terms, band_tiles: tl.tensor,
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor, tokens: tl.tensor,
    groups: tl.tensor, GROUP_HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """All of a group's rows take one band of places before the next, so that its sums stay in L2."""
    number, key_tile = divide(tl.program_id(0), band_tiles)
    number, token = divide(number, tokens)
    group, band = divide(number, tl.cdiv(slots * BLOCK, band_tiles * KEYS))
    group, token, start = group.to(tl.int64), token.to(tl.int64), (band * band_tiles + key_tile) * KEYS
    listed = list_of_row(
        id_base, token_stride, list_stride, id_stride, ends, end_stride, slots, key_tokens, token, group
    )
    keys, present = keys_at(listed, start, KEYS, BLOCK)
    if tl.max(present.to(tl.int32)) == 0:
        return
    row = group * tokens + token
    weights = Rows(terms.weights + row * slots * (BLOCK * GROUP_HEADS), GROUP_HEADS, 1)
    sources = Rows(terms.sources + row * (GROUP_HEADS * DIM), DIM, 1)
    for feature in range(0, DIM, FEATURES):
        total = tl.zeros((KEYS, FEATURES), tl.float32)
        for first_head in range(0, GROUP_HEADS, HEADS):
            heads = first_head + tl.arange(0, HEADS)
            weight_tile = gather_rows(weights, start + tl.arange(0, KEYS), present, first_head, GROUP_HEADS, HEADS)
            total = add_product(
                total, weight_tile, gather_rows(sources, heads, heads < GROUP_HEADS, feature, DIM, FEATURES)
            )
        scatter_add(sums + group * DIM, None, groups * DIM, keys, present, feature, total, DIM)


def _add_chunk(chunk: Problem, parts: Sequence[tuple[Terms, Tensor]]) -> None:
    tiles, rows = config_of(chunk).by_query, chunk.q.shape[0] * chunk.groups
    for terms, sums in parts:
        dim, band_tiles = sums.shape[2], ceil_div(band_width(chunk.places, sums[:, 0]), tiles.keys)
        launch(
            _by_query_kernel, rows * ceil_div(chunk.places, band_tiles * tiles.keys) * band_tiles, chunk.device,
            sums, terms, band_tiles, *id_arguments(chunk), chunk.groups,
            chunk.group_heads, chunk.block_size, dim, tiles.keys, tiles.terms, min(tiles.features, padded(dim)),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


backward = partial(backward_in_chunks, add_chunk=_add_chunk)
