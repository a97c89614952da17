"""Triton kernels. They use no atomics and never wait for the host, so results repeat and CUDA graphs can hold them.

Every kernel begins with two arguments. `at` holds a pointer for each operand, result and scratch table that the launch
sees, and None for the rest, which Triton resolves at compile time. `INDEX` is the type of all sizes and offsets: 32
bits unless the call needs 64.
"""
