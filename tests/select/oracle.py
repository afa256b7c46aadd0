"""Dense selector scores and a stable sort. It shares no code with longspan."""

import torch


def dense_scores(q, k, weights, scale=None, k_scale=None, dtype=torch.float64):
    dots = torch.einsum("thd,jd->thj", q.to(dtype), k.to(dtype)) * (scale or q.shape[-1] ** -0.5)
    scores = (weights.to(dtype)[..., None] * dots.relu()).sum(1)
    return scores if k_scale is None else scores * k_scale.to(dtype)


def stable_topk(scores, starts, ends, topk):
    """int32 [S, 1, topk]: ascending ids, then -1."""
    scores = scores.cpu().masked_fill(scores.cpu().isnan(), -torch.inf) + 0.0
    ids = torch.full((len(scores), 1, topk), -1, dtype=torch.int32)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        start, end = max(start, 0), max(end, 0)
        best = scores[row, start:end].sort(descending=True, stable=True).indices[:topk]
        ids[row, 0, : len(best)] = best.sort().values + start
    return ids.to(starts.device)


def assert_best_within_rounding(ids, scores, starts, ends, tolerance=1e-5):
    """`ids` are well formed, and no key left out beats a chosen one by more than rounding."""
    ids = ids[:, 0].long()
    key = torch.arange(scores.shape[1], device=ids.device)
    in_range = (key >= starts[:, None]) & (key < ends[:, None])
    expected_count = in_range.sum(1, keepdim=True)
    assert torch.equal(ids >= 0, torch.arange(ids.shape[1], device=ids.device) < expected_count)
    assert (ids >= -1).all() and ((ids[:, 1:] > ids[:, :-1]) | (ids[:, 1:] == -1)).all()

    chosen = torch.zeros(len(ids), len(key) + 1, dtype=torch.bool, device=ids.device).scatter_(1, ids + 1, True)
    chosen = chosen[:, 1:]
    assert not (chosen & ~in_range).any()
    worst_chosen = scores.where(chosen, torch.inf).amin(1)
    best_left = scores.where(in_range & ~chosen, -torch.inf).amax(1)
    assert (best_left <= worst_chosen + 2 * tolerance * scores.where(in_range, 0).abs().amax(1)).all()


def butterflies(x):
    """The orthonormal Hadamard transform by its fast algorithm."""
    span = 1
    while span < x.shape[-1]:
        left, right = x.unflatten(-1, (-1, 2, span)).unbind(-2)
        x, span = torch.stack([left + right, left - right], -2).flatten(-3), 2 * span
    return x * x.shape[-1] ** -0.5


def scaled_for_fp8(x, rotate):
    """Each vector, rotated and rounded to its dtype, over the least power of two that fits it into fp8; and those."""
    rotated = (butterflies(x.float()) if rotate else x).to(x.dtype).double()
    needed = rotated.abs().amax(-1).clamp(min=1e-4).cpu() / 448  # a GPU would multiply by a rounded 1 / 448
    scales = needed.log2().ceil().exp2().to(x.device)
    return (rotated / scales[..., None]).float(), scales.float()
