"""What PyTorch's own functions do to their tensors before and after an operation."""
