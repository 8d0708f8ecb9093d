"""Windows: sliding, adaptive and fractional ones, along the last one to three axes."""
