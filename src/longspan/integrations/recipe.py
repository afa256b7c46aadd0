"""Settings of the GLM-5.2 training recipe. The operators never read them."""

import os

VARIABLE = "INDEXER_TOPK_QUERY_CHUNK_SIZE"
DEFAULT_QUERY_CHUNK_SIZE = 8192
_NO_LIMIT = ("", "0", "none", "null")


def query_chunk_size() -> int | None:
    """The selector's `query_chunk_size`: 8,192, or `INDEXER_TOPK_QUERY_CHUNK_SIZE` as xtuner reads it.

    Case and surrounding spaces do not matter. `0`, `none`, `null` and an empty value give None (no limit).
    """
    text = os.environ.get(VARIABLE)
    if text is None:
        return DEFAULT_QUERY_CHUNK_SIZE
    if text.strip().lower() in _NO_LIMIT:
        return None
    try:
        rows = int(text)
    except ValueError:
        rows = -1
    if rows < 0:
        raise ValueError(f"{VARIABLE} must be a positive integer, or 0 or none for no row limit, got {text!r}")
    return rows or None
