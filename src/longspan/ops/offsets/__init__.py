"""The offsets of packed sequences: made safe to index with, or turned into each token's causal range."""
