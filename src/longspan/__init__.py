"""Exact GPU operators for long-context models, with no queries x keys buffer."""

from longspan import nn, paged, parallel
from longspan.choice import which_kernel
from longspan.integrations.transformers import patch, register
from longspan.ops.attention.api import RangePlan, attention, plan_ranges, range_attention
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.quantize.api import quantize_fp8
from longspan.ops.select.api import causal_ranges, select_topk
from longspan.ops.sparse_attention.api import sparse_attention
from longspan.ops.sparse_mla.api import sparse_mla
from longspan.ops.swiglu.api import swiglu, swiglu7

__version__ = "0.1.0"

__all__ = [
    "RangePlan",
    "attention",
    "causal_ranges",
    "indexer_loss",
    "nn",
    "paged",
    "parallel",
    "patch",
    "plan_ranges",
    "quantize_fp8",
    "range_attention",
    "register",
    "select_topk",
    "sparse_attention",
    "sparse_mla",
    "swiglu",
    "swiglu7",
    "which_kernel",
]
