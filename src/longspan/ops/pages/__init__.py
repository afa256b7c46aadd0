"""Paged caches: making a batch's table safe to read through, and writing tokens."""
