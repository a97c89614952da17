"""Numba kernels with explicit vectors, run on torch's thread pool.

simd/                             the vector language, and its compiler
call/                             a whole call in compiled code, and the disk cache
rowwise/, channelwise/, across/   the kernels of each family
epilogue.py                       what is fused after any of them
plans.py                          which kernels serve which call

Only compiling imports Numba. A process that finds its kernels in the cache does without it.
"""
