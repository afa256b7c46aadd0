"""Making a model's own layers batch-invariant on a CPU, so that any bit that still varies is longspan's."""

import contextlib
import inspect
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

from longspan.core.operator import Operator

# Their order of summing depends on the shape, or a vector's last elements take another formula.
VARYING = {
    "linear", "matmul", "__matmul__", "bmm", "einsum", "conv1d", "sum", "mean", "softmax", "rms_norm", "layer_norm",
    "sigmoid", "silu", "gelu", "softplus", "tanh", "exp", "log", "cos", "sin", "rsqrt", "pow",
}  # fmt: skip
LINEAR_ATTENTION = {
    "torch_chunk_gated_delta_rule": "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention": "recurrent_kimi_delta_attention",
}
FORWARD = ("attention", "paged_attention", "select_topk", "sparse_mla", "sparse_attention")


def widened(x):
    return x.double() if isinstance(x, torch.Tensor) else x


class RoundedOnce(TorchFunctionMode):
    """Computes `VARYING` in float64. What varies is then far below what rounding to float32 keeps."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        narrow = function.__name__ in VARYING and any(getattr(x, "dtype", None) == torch.float32 for x in args)
        if not narrow or "out" in kwargs:
            return function(*args, **kwargs)
        return function(
            *map(widened, args), **{name: widened(x) for name, x in kwargs.items() if name != "dtype"}
        ).float()


@contextlib.contextmanager
def watched_operators():
    """Yields a list that gets each forward call's name and problem. The operators run outside any `RoundedOnce`."""
    calls, call = [], Operator.__call__

    def watched(operator, problem):
        if operator.op.name in FORWARD:
            calls.append((operator.op.name, problem))
        with torch._C.DisableTorchFunction():
            return call(operator, problem)

    with mock.patch.object(Operator, "__call__", watched):
        yield calls


@contextlib.contextmanager
def invariant_layers():
    """Also checks that every operator is asked to be invariant."""
    with watched_operators() as calls, RoundedOnce():
        yield
    assert calls
    assert [name for name, problem in calls if not problem.batch_invariant] == []


def go_token_by_token(model, monkeypatch):
    """Linear attention then takes a decoding step's way in every call."""
    module = inspect.getmodule(type(model))
    for chunked, recurrent in LINEAR_ATTENTION.items():
        if hasattr(module, chunked):
            monkeypatch.setattr(module, chunked, getattr(module, recurrent))


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def decoded(model, ids, mask, cuts, static=False):
    """All the logits, from calls that continue a cache at each of `cuts`."""
    config, length = model.config, ids.shape[1]
    cache = transformers.StaticCache(config, length + 5) if static else transformers.DynamicCache(config=config)
    positions, logits = positions_of(torch.ones_like(ids) if mask is None else mask), []
    for first, last in zip([0, *cuts], [*cuts, length], strict=True):
        known = None if mask is None else mask[:, :last]
        step = model.eval()(
            ids[:, first:last], attention_mask=known, position_ids=positions[:, first:last], cache=cache
        )
        logits.append(step.logits)
    return torch.cat(logits, 1)
