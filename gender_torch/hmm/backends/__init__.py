"""Implementations of `LatticeBackend`: the torch reference, numba kernels for CPUs and Triton kernels for CUDA."""
