"""Dense selector scores and a stable sort. It shares no code with longspan."""

import torch


def dense_scores(q, k, weights, scale=None, k_scale=None, dtype=torch.float64):
    dots = torch.einsum("thd,jd->thj", q.to(dtype), k.to(dtype)) * (scale or q.shape[-1] ** -0.5)
    scores = (weights.to(dtype)[..., None] * dots.relu()).sum(1)
    return scores if k_scale is None else scores * k_scale.to(dtype)


def score_error_bounds(q, k, weights, scale=None, k_scale=None):
    """How far each of a backend's scores may be from the true one, as docs/select.md derives it."""
    _, heads, dim = q.shape
    share = (dim + heads + 4) * 2**-22 + (dim * 2**-12 if q.dtype == torch.float8_e4m3fn else 0)
    q, k, weights = (x.double().abs() for x in (q, k, weights))
    return share * dense_scores(q, k, weights, scale, None if k_scale is None else k_scale.abs())


def stable_topk(scores, starts, ends, topk):
    """int32 [S, 1, topk]: ascending ids, then -1."""
    scores = scores.cpu().masked_fill(scores.cpu().isnan(), -torch.inf) + 0.0
    ids = torch.full((len(scores), 1, topk), -1, dtype=torch.int32)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        start, end = max(start, 0), max(end, 0)
        best = scores[row, start:end].sort(descending=True, stable=True).indices[:topk]
        ids[row, 0, : len(best)] = best.sort().values + start
    return ids.to(starts.device)


def assert_best_within_rounding(ids, scores, starts, ends, tolerance=1e-5, bounds=0.0):
    """`ids` are well formed, and no key left out beats a chosen one by more than rounding.

    That is `tolerance` times the row's largest magnitude, plus each score's own `bounds`.
    """
    ids = ids[:, 0].long()
    key = torch.arange(scores.shape[1], device=ids.device)
    in_range = (key >= starts[:, None]) & (key < ends[:, None])
    expected_count = in_range.sum(1, keepdim=True)
    assert torch.equal(ids >= 0, torch.arange(ids.shape[1], device=ids.device) < expected_count)
    assert (ids >= -1).all() and ((ids[:, 1:] > ids[:, :-1]) | (ids[:, 1:] == -1)).all()

    chosen = torch.zeros(len(ids), len(key) + 1, dtype=torch.bool, device=ids.device).scatter_(1, ids + 1, True)
    chosen = chosen[:, 1:]
    assert not (chosen & ~in_range).any()
    worst_chosen = (scores + bounds).where(chosen, torch.inf).amin(1)
    best_left = (scores - bounds).where(in_range & ~chosen, -torch.inf).amax(1)
    assert (best_left <= worst_chosen + 2 * tolerance * scores.where(in_range, 0).abs().amax(1)).all()


def assert_scores_within(ids, scores, exact, bounds):
    """The scores that came with `ids`."""
    exact, bounds = (x[:, None].gather(2, ids.long().clamp(min=0)) for x in (exact, bounds))
    off = ~torch.where(ids < 0, scores == -torch.inf, (scores - exact).abs() <= bounds)
    assert not off.any(), f"scores are off by up to {((scores - exact) / bounds)[off].abs().max():.3g} of their bounds"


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
