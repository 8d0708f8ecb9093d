"""Exact pooling operators for PyTorch, at the speed of memory."""
