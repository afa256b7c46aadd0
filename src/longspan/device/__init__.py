"""Pieces that kernels share. Importing these loads Triton."""
