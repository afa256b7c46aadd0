"""Settings of the GLM-5.2 training recipe. The operators never read them."""

import os

VARIABLE = "INDEXER_TOPK_QUERY_CHUNK_SIZE"
DEFAULT_QUERY_CHUNK_SIZE = 8192


def query_chunk_size() -> int | None:
    """The selector's `query_chunk_size`: 8,192, or `INDEXER_TOPK_QUERY_CHUNK_SIZE`, where 0 gives None (no limit)."""
    text = os.environ.get(VARIABLE)
    if text is None:
        return DEFAULT_QUERY_CHUNK_SIZE
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{VARIABLE} must be a positive integer, or 0 for no row limit, got {text!r}")
    return int(text) or None
