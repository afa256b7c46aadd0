"""The sizes of what a correct attention kernel rounds, for data on which those do not show in the results.

On Gaussian data a row has many features of like size, so its largest value and PyTorch's largest error are steady
yardsticks. With an outlier channel one feature decides both, and either can come near 0 by chance.
"""

import torch


def logit_drift(q, k, scale, softcap=None):
    """The relative error of a probability that a kernel takes from float32 logits and `lse`. See docs/rules.md."""
    if not (q.numel() and k.numel()):
        return 0.0
    dots = torch.einsum("tghd,kgd->tghk", q.float().unflatten(1, (k.shape[-2], -1)), k.float().flatten(0, -3))
    return 2**-20 * max(abs(scale) * dots.abs().max().item(), softcap or 0)


def attention_terms(probabilities, q, k, v, upstream, scale):
    """The comparator's `terms`: per row, the root of the sum of the squares of the rounded terms.

    Kernels round the probabilities [tokens, heads, keys], the scores' gradient and the saved output, each
    independently. `k` and `v` are [..., key heads, dim], and `upstream` holds the gradients of out and lse.
    """
    key_shape, groups = k.shape[:-1], k.shape[-2]
    k, v = (x.double().flatten(0, -3) for x in (k, v))
    p, q, grad_out, grad_lse = (x.double().unflatten(1, (groups, -1)) for x in (probabilities, q, *upstream))

    def over_keys(weights, table):
        return torch.einsum("tghk,kgd->tghd", weights, table)

    def over_queries(weights, table):
        return torch.einsum("tghk,tghd->kgd", weights, table)

    grad_p = torch.einsum("tghd,kgd->tghk", grad_out, v)
    delta = (p * grad_p).sum(-1, keepdim=True) - grad_lse[..., None]
    # From here on, squares. `delta` comes from the saved output, so it has the roundings of that and of its weights.
    of_delta = (over_keys(p, v) * grad_out).square().sum(-1, keepdim=True) + (p * grad_p).square().sum(-1, keepdim=True)
    of_scores, of_p = (p * (grad_p - delta)).square(), p.square()
    of_q = scale**2 * (over_keys(of_scores, k.square()) + of_delta * over_keys(p, k).square())
    of_k = scale**2 * over_queries(of_scores + of_p * of_delta, q.square())
    of_sink = ((1 - p.sum(-1, keepdim=True)).square() * (of_delta + delta.square())).sum(0)
    squares = {
        "result 0": over_keys(of_p, v.square()).amax(-1).flatten(1),
        "gradient of q": of_q.amax(-1).flatten(1),
        "gradient of k": of_k.amax(-1).reshape(key_shape),
        "gradient of v": over_queries(of_p, grad_out.square()).amax(-1).reshape(key_shape),
        "gradient of sink": of_sink.max(),
    }
    squares["gradient of kv"] = squares["gradient of k"] + squares["gradient of v"]
    return {name: x.sqrt() for name, x in squares.items()}
