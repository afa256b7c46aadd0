"""The operators on a serving engine's paged caches, for inference."""

from longspan.ops.attention.paged import attention
from longspan.ops.pages.api import write_index_keys, write_latents
from longspan.ops.select.paged import select_topk
from longspan.ops.sparse_mla.paged import sparse_mla

__all__ = ["attention", "select_topk", "sparse_mla", "write_index_keys", "write_latents"]
