"""The backward in which a program owns a tile of keys, and reads every query that names one of them.

A chunk's ids are sorted, so the runs that reach into a tile stand together. Each sum is taken in that order, which
makes the gradients repeatable.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.scatter import scatter_add
from longspan.device.tiles import Rows, gather_rows
from longspan.ops.sparse_attention.problem import Problem
from longspan.ops.sparse_attention.triton_backward import Terms, add_product, backward_in_chunks
from longspan.ops.sparse_attention.triton_tasks import config_of, divide


class Runs(NamedTuple):
    """A chunk's runs in the order of their ids. There is one list for each group, or one for all."""

    ids: Tensor  # int32 [lists, tokens * slots]
    origins: Tensor  # likewise: `token * slots + slot`
    tokens: Tensor  # likewise, which spares the kernel a division
    bounds: Tensor  # int32 [lists, key tiles, 2]: the runs that reach into each tile


@triton.jit(do_not_specialize=["lists", "tokens", "slots", "key_tokens", "groups"])
def _by_key_kernel(
    sums: tl.tensor, terms: Terms, runs: Runs,
    lists: tl.tensor, tokens: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor,
    GROUP_HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, TERMS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds to one [keys, features] tile of one group's sums. Each head of each run is a term."""
    number, part = divide(tl.program_id(0), tl.cdiv(DIM, FEATURES))
    key_tiles = tl.cdiv(key_tokens, KEYS)
    group, key_tile = divide(number, key_tiles)
    own_list = (group % lists).to(tl.int64)
    bounds = runs.bounds + (own_list * key_tiles + key_tile) * 2
    first_run = tl.load(bounds)
    count = tl.load(bounds + 1) - first_run
    if count == 0:
        return
    skipped, first_row = own_list * tokens * slots + first_run, group.to(tl.int64) * tokens
    weights = terms.weights + first_row * slots * (BLOCK * GROUP_HEADS)
    sources = Rows(terms.sources + first_row * (GROUP_HEADS * DIM), DIM, 1)
    keys = key_tile * KEYS + tl.arange(0, KEYS)

    total = tl.zeros((KEYS, FEATURES), tl.float32)
    for start in range(0, count * GROUP_HEADS, TERMS):
        run, head = divide(start + tl.arange(0, TERMS), GROUP_HEADS)
        real = run < count
        origin = tl.load(runs.origins + skipped + run, real, 0)
        token = tl.load(runs.tokens + skipped + run, real, 0)
        offsets = keys[:, None] - tl.load(runs.ids + skipped + run, real, -BLOCK)[None, :]
        in_run = (offsets >= 0) & (offsets < BLOCK)
        weight_tile = tl.load(
            weights + ((origin[None, :] * BLOCK + offsets) * GROUP_HEADS + head[None, :]), in_run, 0.0
        )
        source_tile = gather_rows(sources, token * GROUP_HEADS + head, real, part * FEATURES, DIM, FEATURES)
        total = add_product(total, weight_tile, source_tile)
    # No other program adds to this tile, so the order is fixed. An atomic spares the wait for the old value.
    scatter_add(sums + group * DIM, None, groups * DIM, keys, keys < key_tokens, part * FEATURES, total, DIM)


def _sorted_runs(chunk: Problem, tile_keys: int) -> Runs:
    ids, origins = chunk.indices.transpose(0, 1).flatten(1).sort(stable=True)
    first_keys = torch.arange(0, chunk.k.shape[0], tile_keys, dtype=torch.int32, device=chunk.device)
    edges = torch.stack([(first_keys - (chunk.block_size - 1)).clamp_(min=0), first_keys + tile_keys], 1)
    bounds, origins = torch.searchsorted(ids, edges.view(1, -1).repeat(ids.shape[0], 1), out_int32=True), origins.int()
    return Runs(ids, origins, origins // chunk.indices.shape[2], bounds)


def _add_chunk(chunk: Problem, parts: Sequence[tuple[Terms, Tensor]]) -> None:
    tiles, (tokens, lists, slots), key_tokens = config_of(chunk).by_key, chunk.indices.shape, chunk.k.shape[0]
    runs = _sorted_runs(chunk, tiles.keys)
    for terms, sums in parts:
        dim = sums.shape[2]
        features = min(tiles.features, padded(dim))
        launch(
            _by_key_kernel, chunk.groups * ceil_div(key_tokens, tiles.keys) * ceil_div(dim, features), chunk.device,
            sums, terms, runs, lists, tokens, slots, key_tokens, chunk.groups,
            chunk.group_heads, chunk.block_size, dim, tiles.keys, tiles.terms, features,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


backward = partial(backward_in_chunks, add_chunk=_add_chunk)
