"""The DeepSeek Sparse Attention top-k selector."""
