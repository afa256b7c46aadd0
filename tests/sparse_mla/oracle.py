"""Sparse MLA as dense attention over all keys, in its inputs' dtype. It shares no code with longspan."""

import torch

from tests.attention.oracle import softmax_with_sinks


def id_counts(indices, keys):
    """[S, G, keys]: how often each row names each key."""
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    counts = places.new_zeros(*indices.shape[:2], keys + 1).scatter_add_(2, places, torch.ones_like(places))
    return counts[..., :keys]


def sparse_probabilities(q, kv, indices, scale, sink=None):
    """[S, H, keys], and the log-sum-exp. A key that is named n times has log(n) added to its logit."""
    counts = id_counts(indices, len(kv)).repeat_interleave(q.shape[1] // kv.shape[1], 1)
    logits = torch.einsum("sghd,kgd->sghk", q.unflatten(1, (kv.shape[1], -1)), kv).flatten(1, 2) * scale
    logits = (logits + counts.clamp(min=1).to(q.dtype).log()).masked_fill(counts == 0, -torch.inf)
    return softmax_with_sinks(logits, sink)


def dense_sparse_mla(q, kv, indices, scale, value_dim, sink=None):
    probabilities, lse = sparse_probabilities(q, kv, indices, scale, sink)
    out = torch.einsum("sghk,kgd->sghd", probabilities.unflatten(1, (kv.shape[1], -1)), kv[..., :value_dim])
    return out.flatten(1, 2), lse
