"""Each back end is a package with `plan(operation, problem)` and `describe()`. See `_core.contract`."""
