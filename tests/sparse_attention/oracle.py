"""Sparse attention as dense attention over all keys, in its inputs' dtype. It shares no code with longspan."""

import torch

from tests.attention.oracle import softmax_with_sinks
from tests.sparse_mla.oracle import id_counts


def key_counts(keys, indices, block_size=1, ends=None):
    """[S, G or 1, keys]: how many of a row's runs hold each key."""
    begun = id_counts(indices, keys).cumsum(-1)
    over = torch.nn.functional.pad(begun, (min(block_size, keys), 0))[..., :keys]
    before_end = True if ends is None else torch.arange(keys, device=indices.device) < ends[:, None, None]
    return (begun - over) * before_end


def run_probabilities(q, k, indices, block_size=1, ends=None, scale=None, sink=None):
    """[S, H, keys], and the log-sum-exp. A key that is named n times has log(n) added to its logit."""
    counts = key_counts(len(k), indices, block_size, ends).repeat_interleave(q.shape[1] // indices.shape[1], 1)
    dots = torch.einsum("sghd,kgd->sghk", q.unflatten(1, (k.shape[1], -1)), k).flatten(1, 2)
    logits = dots * (q.shape[2] ** -0.5 if scale is None else scale) + counts.clamp(min=1).to(q.dtype).log()
    return softmax_with_sinks(logits.masked_fill(counts == 0, -torch.inf), sink)


def dense_sparse_attention(q, k, v, **options):
    probabilities, lse = run_probabilities(q, k, **options)
    return torch.einsum("sghk,kgd->sghd", probabilities.unflatten(1, (k.shape[1], -1)), v).flatten(1, 2), lse
