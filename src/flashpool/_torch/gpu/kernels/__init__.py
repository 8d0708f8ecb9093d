"""Triton kernels. They neither validate nor allocate, and the planners above them choose every constant.

They use tuples, which is why they need Triton 3.6, and otherwise only pointers, masks and built-in
reductions. They keep within what Triton-Ascend documents for the A2 and A3: no unsigned type wider than a
byte, no float64, only the default ordering of atomics, and shifts only by a scalar.

The interpreter accepts Python that the compiler refuses, so a new compile-time branch needs a case in
tests/gpu/test_compile.py.
"""
