"""Sinks: logits that join a head's softmax and carry no value. Several act as one, their log-sum-exp."""

import torch
from torch import Tensor

from longspan.core.checks import FLOATS, check_tensor


def checked_sink(sink: Tensor | None, heads: int, device: torch.device) -> Tensor | None:
    """The sinks as [n, heads]."""
    if sink is None:
        return None
    single = isinstance(sink, Tensor) and sink.dim() == 1
    check_tensor("sink", sink, (heads,) if single else ("n", heads), FLOATS, device)
    return sink[None] if single else sink


def merged_sink(sink: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """One contiguous logit per head."""
    if sink is None:
        return None
    return (sink[0].to(dtype) if sink.shape[0] == 1 else sink.to(dtype).logsumexp(0)).contiguous()


def sink_for_kernel(sink: Tensor | None) -> Tensor | None:
    """`merged_sink` for a kernel that converts to float32 itself, which saves a launch."""
    return sink.contiguous() if sink is not None and sink.shape[0] == 1 else merged_sink(sink, torch.float32)


def softmax_share(logits: Tensor, lse: Tensor) -> Tensor:
    """exp(logits - lse), and 0 rather than NaN where both are -inf."""
    return (logits - lse.masked_fill(lse == -torch.inf, 0)).exp_()


def sink_share(sink: Tensor, lse: Tensor) -> Tensor:
    """exp(sink - lse): 0 where both are -inf, and 1 where both are +inf."""
    largest = torch.finfo(lse.dtype).max
    return (sink.clamp(max=largest) - lse.clamp(-largest, largest)).exp_()


def sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """`delta` [tokens, heads] is `sum(out * grad_out) - grad_lse`; a sink takes `-probability * delta`."""
    logits = sink.to(lse.dtype)
    if len(logits) == 1:  # one sink a head is usual, and needs half the launches
        return sink_share(logits, lse).mul_(delta).sum(0, keepdim=True).neg_().to(sink.dtype).contiguous()
    total = sink_share(logits.logsumexp(0), lse).mul_(delta).sum(0)
    shares = logits.nan_to_num(torch.nan).softmax(0)  # with infinities made finite, so that equal sinks share equally
    return (shares * -total).to(sink.dtype).contiguous()
