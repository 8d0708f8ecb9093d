"""What pooling means, for any array library: dtypes, forms, groups, reductions and the checks on a call.

torch.compile traces most of this package, `_engine` and `_torch.fronts`, and sizes may then be symbols.
Dynamo cannot trace `hasattr` or `math.isinf` on one. In torch 2.11 it also refuses `sym_max` of constants,
`hasattr` on a built-in type, and an enum's hash or methods. So use `geometry.larger` and its neighbours.
"""
