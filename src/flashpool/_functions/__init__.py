"""The public functions that take tensors and arrays alike: their signatures and their help."""
