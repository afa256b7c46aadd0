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


def attention_probabilities(q, kv, *, scale, indices=None, starts=None, ends=None, sink=None):
    """[S, H, slots], and the log-sum-exp."""
    key, used = _slots(len(kv), indices, starts, ends)
    logits = (torch.einsum("thd,jd->thj", q, kv[:, 0]) * scale).take_along_dim(key[:, None], 2)
    return softmax_with_sinks(logits.masked_fill(~used[:, None], -torch.inf), sink)


def dense_loss(index_q, index_k, weights, q, kv, *, index_scale=None, **options):
    dtype = index_q.dtype
    key, used = _slots(len(kv), *map(options.get, ("indices", "starts", "ends")))
    target = attention_probabilities(q.to(dtype), kv.to(dtype), **options)[0].sum(1).detach()
    p = (target / target.sum(1, keepdim=True)).where(used, 0)
    scores = dense_scores(index_q, index_k, weights, index_scale, dtype=dtype).gather(1, key)
    log_softmax = scores.masked_fill(~used, -torch.inf).where(used.any(1, keepdim=True), 0).log_softmax(1)
    return (torch.xlogy(p, p) - p * log_softmax.where(used, 0)).sum(1)
