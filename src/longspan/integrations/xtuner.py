"""xtuner's DSA operators, under its `DSATopKIndicesProtocol` and `SparseMLAProtocol`."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from longspan.core.checks import FLOATS, check_int, check_not_empty, check_tensor
from longspan.integrations import recipe
from longspan.integrations.host_checks import check_query_chunk_size
from longspan.integrations.routing import takes
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla import api as mla

__all__ = ["SparseMLAOutputs", "dsa_topk_indices", "install", "patch", "sparse_mla"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class _SequenceContext(Protocol):
    def packed_causal_query_ranges(self, query_len: int, device: torch.device) -> tuple[Tensor, Tensor]: ...


class SparseMLAOutputs(NamedTuple):
    raw_output: Tensor
    softmax_lse: Tensor


def install() -> None:
    """`patch` every DSA layer that this process builds from now on. Call it in the trainer's config file."""
    # The class has moved between xtuner's versions, and this module has always imported it.
    config = import_module("xtuner.v1.model.moe.glm52").DSAMLAConfig
    build = config.build
    if getattr(build, "patches_with_longspan", False):
        return

    @functools.wraps(build)
    def build_patched(*args: Any, **options: Any) -> torch.nn.Module:
        return patch(build(*args, **options))

    config.build = build_patched
    config.build.patches_with_longspan = True


def patch(model: _Model) -> _Model:
    """Make the DSA layers of an xtuner model use these functions. It is changed in place and returned.

    A layer built with one of xtuner's kernels keeps it for the calls that longspan has no kernel for. One built
    with `"torch"` has none to keep: that code holds more memory than longspan's reference.
    """
    slots = [
        (module, name, getattr(module, backend, "torch"), function, either)
        for module in model.modules()
        for name, backend, function, either in (
            ("dsa_topk_indices_func", "indexer_backend", dsa_topk_indices, _select_with_either),
            ("sparse_mla_func", "sparse_mla_backend", sparse_mla, _attend_with_either),
        )
        if name in vars(module)
    ]
    if not slots:
        raise ValueError(f"model must hold an xtuner DSA attention layer, got a {type(model).__name__} without one")
    for module, name, backend, function, either in slots:
        theirs = getattr(module, name)
        if getattr(theirs, "func", None) is not either:
            setattr(module, name, function if backend == "torch" else functools.partial(either, theirs))
    return model


def dsa_topk_indices(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    seq_ctx: _SequenceContext,
    *,
    index_head_dim: int,
    index_topk: int,
    query_chunk_size: int | None = None,
) -> Tensor:
    """Each query's best keys in its own packed sequence.

    Args:
        q: `[1, S, H, D]`, this rank's queries.
        k: `[1, Sk, D]`, the keys of every sequence-parallel rank.
        weights: `[1, S, H]`.
        query_chunk_size: the most rows to score at once; defaults to the recipe's setting.

    Returns:
        int32 ids `[S, 1, min(index_topk, Sk)]`, ascending, then -1.
    """
    check_tensor("q", q, (1, "tokens", "heads", "dim"), FLOATS)
    check_tensor("k", k, (1, "keys", q.shape[3]), FLOATS)
    check_tensor("weights", weights, q.shape[:3], FLOATS)
    check_int("index_head_dim", index_head_dim, 1)
    check_int("index_topk", index_topk, 1)
    if query_chunk_size is not None:
        check_query_chunk_size(query_chunk_size)
    starts, ends = seq_ctx.packed_causal_query_ranges(q.shape[1], q.device)
    width = min(index_topk, k.shape[1])
    ids = select_topk(
        q[0],
        k[0],
        weights[0],
        starts,
        ends,
        max(width, 1),  # without keys the width is 0, which the selector refuses
        scale=index_head_dim**-0.5,
        query_chunk_size=recipe.query_chunk_size() if query_chunk_size is None else query_chunk_size,
    )
    return ids[..., :width]


def sparse_mla(
    q: Tensor, kv: Tensor, indices: Tensor, scaling: float | None, value_dim: int | None = None
) -> SparseMLAOutputs:
    """`longspan.sparse_mla` with its natural-log `lse`. `scaling` defaults to `D ** -0.5`, and `value_dim` to `D`."""
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("q", q, 2)
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    value_dim = q.shape[2] if value_dim is None else value_dim
    return SparseMLAOutputs(*mla.sparse_mla(q, kv, indices, scale=scale, value_dim=value_dim, return_lse=True))


def _select_with_either(theirs: Callable[..., Tensor], q: Tensor, k: Tensor, *args: Any, **options: Any) -> Tensor:
    ours = takes("select_topk", q, *q.shape[-2:], options["index_topk"])
    return (dsa_topk_indices if ours else theirs)(q, k, *args, **options)


def _attend_with_either(
    theirs: Callable[..., SparseMLAOutputs],
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scaling: float | None,
    value_dim: int | None = None,
    **options: Any,
) -> SparseMLAOutputs:
    ours = takes("sparse_mla", q, q.shape[-1], q.shape[-1] if value_dim is None else value_dim)
    return (sparse_mla if ours else theirs)(q, kv, indices, scaling, value_dim=value_dim, **options)
