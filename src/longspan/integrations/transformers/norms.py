"""Llama's RMSNorm as one call to PyTorch's own, where transformers makes eight and keeps a float32 copy."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm


class _Fused(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight, dtype, shape = self.weight, hidden_states.dtype, hidden_states.shape[-1:]
        if weight.dtype == dtype:
            return rms_norm(hidden_states, shape, weight, self.variance_epsilon).to(dtype)  # autocast may widen it
        return weight * rms_norm(hidden_states, shape, None, self.variance_epsilon).to(dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class is made at run time, so a pickle names the stock one."""
        return _blank, (type(self).__bases__[-1],), self.__getstate__()


@functools.cache
def _fused(stock: Any) -> type[nn.Module]:
    return type(stock.__name__, (_Fused, stock), {"__module__": __name__})


def _blank(stock: type) -> nn.Module:
    return object.__new__(_fused(stock))


def fuse_norms(model: nn.Module, stock_model: type) -> None:
    """Changes the family's own norms. One that something else has replaced or wrapped is left as it is."""
    prefix = stock_model.__name__.removesuffix("Model")
    names = prefix + "RMSNorm", prefix.removesuffix("Text") + "RMSNorm"
    for module in model.modules():
        own: type = type(module)
        if own.__module__ == stock_model.__module__ and own.__name__ in names:
            module.__class__ = _fused(own)
