"""FlashAttention-4 and cuDNN frontend's DSA kernels as peers, on longspan's layouts.

A library is imported inside its contender's call, so one that is broken fails as that contender does.
"""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

FLASH, DSA = "FlashAttention-4", "cuDNN DSA"
DISTRIBUTIONS = {FLASH: "flash-attn-4", DSA: "nvidia-cudnn-frontend"}
SELECTED_ROWS = 4096  # whose scores are held at once: 2 GiB on 128K keys, and twice that in scratch
BACKWARD_HEADS = 64  # the only count that the indexer's default backward takes on Hopper


def library_of(contender: str) -> str:
    """A variant's name is its library's, and a remark in brackets."""
    return contender.partition(" (")[0]


@functools.cache
def versions() -> dict[str, str]:
    """Of the libraries that take part: those that are installed, on the Hopper GPUs that these calls are made for."""
    found = {}
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        for name, distribution in DISTRIBUTIONS.items():
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(distribution)
    return found


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, sequences: int, softcap: float | None, **options: bool
) -> Tensor:
    from flash_attn.cute import flash_attn_func

    batches = [x.unflatten(0, (sequences, -1)) for x in (q, k, v)]
    return flash_attn_func(*batches, learnable_sink=sink, softcap=softcap or 0.0, **options)[0].flatten(0, 1)


def _dsa() -> Any:
    from cudnn import deepseek_sparse_attention

    return deepseek_sparse_attention


def _lengths(ids: Tensor) -> Tensor:
    """Of rows whose padding comes last. Given them, the kernels skip it."""
    return (ids >= 0).sum((1, 2), dtype=torch.int32)


class SparseMla:
    """Attention with no sink, whose values are the keys' first 512 channels."""

    def __init__(self, q: Tensor, kv: Tensor, ids: Tensor, scale: float) -> None:
        self.q, self.kv, self.ids = q, kv[:, 0], ids[:, 0]
        self.options = {"softmax_scale": scale, "topk_length": _lengths(ids)}
        self.no_sink = q.new_full(q.shape[1:2], -torch.inf, dtype=torch.float32)  # the backward must have one

    def _attend(self) -> Any:
        return _dsa().sparse_attention_forward_wrapper(self.q, self.kv, self.ids, **self.options)

    @functools.cached_property
    def _saved(self) -> Any:
        return self._attend()

    def forward(self) -> Tensor:
        return self._attend()["out"]

    def backward(self, upstream: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        operands = self.q, self.kv, self._saved["out"], upstream, self._saved["lse"], self.no_sink, self.ids
        gradients = _dsa().sparse_attention_backward_wrapper(*operands, deterministic=deterministic, **self.options)
        return gradients["dq"], gradients["dkv"][:, None]


def selector(q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None, topk: int, rows: int) -> Callable[[], Any]:
    """On one causal sequence: the float32 scores of `rows` queries on the keys up to their last, then a radix top-k."""
    tokens, plans = len(q), {}
    offsets = [torch.full((1,), first, dtype=torch.int32, device=q.device) for first in range(0, tokens, rows)]
    lengths = torch.arange(1, tokens + 1, dtype=torch.int32, device=q.device)
    q_scale = torch.ones_like(weights)  # asked for in fp8, though float32 weights are taken to hold it already

    def select_into(ids: Tensor, first: int, last: int) -> None:
        operands = q[None, first:last], k[None, :last, None], weights[None, first:last]
        options = {"ratio": 1, "q_causal_offsets": offsets[first // rows]}
        if k_scale is not None:
            options |= {"precision": "fp8", "q_scale": q_scale[None, first:last], "k_scale": k_scale[None, :last, None]}
        scores = _dsa().indexer_forward_wrapper(*operands, **options)["scores"][0]
        if first not in plans:  # the class writes in place, where its wrapper's results would have to be joined
            plans[first] = _dsa().IndexerTopK(scores, lengths[first:last], topk, return_val=False)
        scratch = q.new_empty(plans[first].scratch_workspace_bytes(), dtype=torch.uint8)
        plans[first].execute(scores, lengths[first:last], out_indices=ids[first:last], workspace=scratch)

    def select() -> Tensor:
        ids = q.new_empty(tokens, topk, dtype=torch.int32)
        for first in range(0, tokens, rows):
            select_into(ids, first, min(first + rows, tokens))
        return ids[:, None]

    return select


def selectors(
    q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None, topk: int
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Chunks fill fewer masked scores, and one call has fewer launches. So both run, where all scores fit in 1 GiB."""
    yield f"{DSA} (in chunks)", selector(q, k, weights, k_scale, topk, SELECTED_ROWS)
    if len(q) * len(k) <= 2**28:
        yield DSA, selector(q, k, weights, k_scale, topk, len(q))


def indexer_gradients(
    trained: list[Tensor], q: Tensor, kv: Tensor, lse: Tensor, ids: Tensor, scale: float, deterministic: bool
) -> Callable[[], tuple[Tensor, ...]]:
    """The gradients of the sparse loss's sum over rows. The library gives no loss, and takes no weight for each row."""
    index_q, index_k, weights = (x.detach()[None] for x in trained)
    heads, index_scale = index_q.shape[2], index_q.shape[3] ** -0.5
    weights = (weights * index_scale).to(index_q.dtype)  # the only place for the scale, and the only dtype
    lengths, ids, one = _lengths(ids)[None], ids[None, :, 0], lse.new_ones(1)
    padding = 0 if deterministic else BACKWARD_HEADS - heads
    padded = torch.nn.functional.pad(index_q, (0, 0, 0, padding)), torch.nn.functional.pad(weights, (0, padding))

    def run() -> tuple[Tensor, ...]:
        dsa = _dsa()
        attention = q[None], kv[None, :, 0], lse[None], ids, scale
        target = dsa.sparse_attn_score_recompute_wrapper(*attention, topk_length=lengths)["target"]
        predicted = dsa.sparse_indexer_score_recompute_wrapper(index_q, index_k, weights, ids, topk_length=lengths)
        operands = *padded, index_k, target, predicted["predict"], ids, one
        options = {"deterministic": True, "deterministic_dk_planes": 128} if deterministic else {}  # a plane an SM
        gradients = dsa.indexer_backward_wrapper(*operands, loss_coeff=len(q), **options)  # its loss is the rows' mean
        grad_q, grad_weights = gradients["d_index_q"][0, :, :heads], gradients["d_weights"][0, :, :heads]
        return grad_q, gradients["d_index_k"][0], grad_weights * index_scale

    return run
