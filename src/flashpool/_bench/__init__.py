"""The benchmark: flashpool beside PyTorch, other engines and the memory floor."""
