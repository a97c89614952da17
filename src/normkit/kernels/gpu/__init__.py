"""Triton kernels. They use no atomics and never wait for the host, so results repeat and CUDA graphs can hold them.

A pointer argument may be None, which Triton resolves at compile time. Program ids are widened to 64 bits before any
offset is formed.
"""
