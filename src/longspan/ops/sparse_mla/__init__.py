"""Attention over a list of key ids per query, with values that are a prefix of the keys."""
