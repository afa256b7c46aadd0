"""Argument checks whose errors are the hosts' own, where those differ from the operators'."""

from numbers import Integral

import torch


def check_query_chunk_size(rows: object) -> None:
    """vLLM-Omni and xtuner raise `ValueError` with these words, for a wrong type too."""
    if isinstance(rows, bool) or not isinstance(rows, int | torch.SymInt | Integral) or rows < 1:
        raise ValueError(f"query_chunk_size must be a positive integer, got {rows!r}")
