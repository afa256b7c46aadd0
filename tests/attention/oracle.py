"""Dense attention over one [Tq, Tk] mask, in its inputs' dtype. It shares no code with longspan."""

import torch


def dense_mask(q, k, cu_seqlens_q=None, cu_seqlens_k=None, key_spans=None, causal=False, window=None):
    """Padded caches count as laid end to end."""
    offsets = [0, len(q)] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    if k.dim() == 4:
        spans = [(0, k.shape[1])] * len(k) if key_spans is None else key_spans.tolist()
        spans = [(b * k.shape[1] + start, b * k.shape[1] + end) for b, (start, end) in enumerate(spans)]
    else:
        shared = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        bounds = [0, len(k)] if shared is None else shared.tolist()
        spans = [(bounds[b], bounds[b + 1]) for b in range(len(bounds) - 1)]

    mask = torch.zeros(len(q), k.shape[:-2].numel(), dtype=torch.bool, device=q.device)
    for b, (start, end) in enumerate(spans):
        block = mask[offsets[b] : offsets[b + 1], start:end].fill_(True)
        diagonal = block.shape[1] - block.shape[0]
        if causal:
            block.tril_(diagonal)
        if window and window[0] >= 0:
            block.triu_(diagonal - window[0])
        if window and window[1] >= 0:
            block.tril_(diagonal + window[1])
    return mask


def range_mask(q_ranges, k_ranges, queries, keys):
    mask = torch.zeros(queries, keys, dtype=torch.bool, device=q_ranges.device)
    for rows, columns in zip(q_ranges.tolist(), k_ranges.tolist(), strict=True):
        mask[slice(*rows), slice(*columns)] = True
    return mask


def _for_each_head(x, heads):
    return x.flatten(0, -3).repeat_interleave(heads // x.shape[-2], 1)


def masked_probabilities(q, k, mask, sink=None, scale=None, softcap=None):
    """[Tq, H, Tk], and the log-sum-exp."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits = torch.einsum("qhd,khd->qhk", q, _for_each_head(k, q.shape[1])) * scale
    if softcap is not None and softcap > 0:
        logits = softcap * torch.tanh(logits / softcap)
    return softmax_with_sinks(logits.masked_fill(~mask[:, None], -torch.inf), sink)


def masked_attention(q, k, v, mask, sink=None, scale=None, softcap=None):
    probabilities, lse = masked_probabilities(q, k, mask, sink, scale, softcap)
    return torch.einsum("qhk,khd->qhd", probabilities, _for_each_head(v, q.shape[1])), lse


def softmax_with_sinks(logits, sink):
    """Over the last axis of [tokens, heads, keys]. Rows with nothing visible give 0 and -inf."""
    tokens, heads, keys = logits.shape
    if sink is not None:
        logits = torch.cat([logits, sink.reshape(-1, heads).T.expand(tokens, -1, -1).to(logits.dtype)], -1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return logits.softmax(-1).masked_fill(empty, 0)[..., :keys], lse


def dense_attention(q, k, v, sink=None, scale=None, softcap=None, **layout):
    return masked_attention(q, k, v, dense_mask(q, k, **layout), sink, scale, softcap)
