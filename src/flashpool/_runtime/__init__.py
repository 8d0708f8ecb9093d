"""From a call to a kernel: caches, dispatch, autograd and the operators in `torch.ops.flashpool`."""
