"""What pooling means, for any array library: dtypes, forms, groups, reductions and the checks on a call.

torch.compile traces most of this package, and sizes may then be symbols.
"""
