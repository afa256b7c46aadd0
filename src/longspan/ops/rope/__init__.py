"""RoPE in one pass, for the patched models."""
