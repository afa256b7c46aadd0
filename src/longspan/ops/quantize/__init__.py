"""Quantising indexer queries and keys to fp8."""
