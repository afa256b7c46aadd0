"""Exact GPU operators for long-context models, with no queries x keys buffer."""

from longspan import nn
from longspan.ops.attention.api import attention
from longspan.ops.select.api import causal_ranges, select_topk
from longspan.ops.swiglu.api import swiglu, swiglu7

__all__ = ["attention", "causal_ranges", "nn", "select_topk", "swiglu", "swiglu7"]
