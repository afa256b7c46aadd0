"""Attention over runs of keys that each query names, with separate keys and values."""
