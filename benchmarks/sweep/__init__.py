"""Seeded random shapes for each operator, timed against the best fused attention in torch or against a bound."""
