"""Triton kernels. They neither validate nor allocate, and the planners above them choose every constant."""
