"""Packed attention with GQA, softcap, sinks and windows."""
