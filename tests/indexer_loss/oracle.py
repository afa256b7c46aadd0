"""The indexer loss over dense [S, Sk] tables, in its inputs' dtype. It shares no code with longspan."""

import torch

from tests.attention.oracle import softmax_with_sinks
from tests.select.oracle import dense_scores


def _slots(keys, indices, starts, ends):
    """Each row's key per slot, and whether the slot is in use."""
    if indices is None:
        key = torch.arange(keys, device=starts.device).expand(len(starts), -1)
        return key, (key >= starts[:, None]) & (key < ends[:, None])
    ids = indices[:, 0].long()
    return ids.clamp(0, keys - 1), (ids >= 0) & (ids < keys)


def attention_probabilities(
    q, kv, *, scale, indices=None, starts=None, ends=None, sink=None, pool_size=1, pool_starts=None
):
    """[S, H, slots], and the log-sum-exp."""
    logits = torch.einsum("tghd,jgd->tghj", q.unflatten(1, (kv.shape[1], -1)), kv).flatten(1, 2) * scale
    pool_starts = torch.arange(len(kv), device=q.device) if pool_starts is None else pool_starts
    pool, used = _slots(len(pool_starts), indices, starts, ends)
    key = pool_starts.long()[pool, None] + torch.arange(pool_size, device=q.device)
    key, used = key.flatten(1), (used[..., None] & (key >= 0) & (key < len(kv))).flatten(1)
    logits = logits.take_along_dim(key.clamp(0, len(kv) - 1)[:, None], 2)
    probabilities, lse = softmax_with_sinks(logits.masked_fill(~used[:, None], -torch.inf), sink)
    return probabilities.unflatten(2, (-1, pool_size)).sum(3), lse


def dense_loss(index_q, index_k, weights, q, kv, *, index_scale=None, **options):
    dtype = index_q.dtype
    key, used = _slots(len(index_k), *map(options.get, ("indices", "starts", "ends")))
    target = attention_probabilities(q.to(dtype), kv.to(dtype), **options)[0].sum(1).detach()
    p = (target / target.sum(1, keepdim=True)).where(used, 0)
    scores = dense_scores(index_q, index_k, weights, index_scale, dtype=dtype).gather(1, key)
    log_softmax = scores.masked_fill(~used, -torch.inf).where(used.any(1, keepdim=True), 0).log_softmax(1)
    return (torch.xlogy(p, p) - p * log_softmax.where(used, 0)).sum(1)
