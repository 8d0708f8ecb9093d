"""Each module here adds some families of functions to the fuzzer. It defines three names.

`FAMILIES` maps each family to the names of the dtypes that it takes besides the four floats.

`Call` is a named tuple of literals that holds all that is needed to repeat a call. Its `check()` raises
unless flashpool is right, and returns whether the call was valid. At least four in five calls must be.

`block(rng, family, dtype, count)` draws a list of calls. A compile costs as much as fifteen calls, so the
calls of one block should share their kernels.
"""
