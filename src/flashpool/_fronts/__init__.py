"""Maps the arguments of SciPy's and bottleneck's functions onto `pool` and `segment_pool`."""
