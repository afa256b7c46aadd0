"""Context parallelism on torch.distributed: each rank holds some tokens, and every result is the one-process one.

Every call stays outside compiled graphs. Ranks compile different graphs for their different row counts, and a
compiler could put the collectives of each in a different order.
"""

from longspan.parallel.dense import attention, range_attention
from longspan.parallel.sharding import Sharding
from longspan.parallel.sparse import indexer_loss, select_topk, sparse_mla

__all__ = ["Sharding", "attention", "indexer_loss", "range_attention", "select_topk", "sparse_mla"]
