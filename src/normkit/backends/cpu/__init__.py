"""Numba kernels with explicit vectors, run on torch's thread pool.

simd/                             the vector language, and its compiler
call/                             a whole call in compiled code, and the disk cache
rowwise/, channelwise/, across/   the kernels of each family
epilogue.py                       what is fused after any of them
tape/                             pooling rules, recorded and run without Python
plans.py                          which kernels serve which call

Only compiling imports Numba. A process that finds its kernels in the cache does without it.
"""

from normkit.backends.backend import KernelBackend
from normkit.spec.operands import ARGUMENTS

CPU = KernelBackend(
    "cpu",
    "normkit.backends.cpu.call.builtin",
    families="""
        rowwise channel_norm cumulative channelwise plane_moments plane_affine rule recorded update local_response
    """,
    operands=f"""
        x branch_scale residual weight bias scale shift skip prelu gate mask segments mean variance centre moments state
        floor running_mean running_var num_batches_tracked skipped_updates {" ".join(row.name for row in ARGUMENTS)}
    """,
    options="""
        normalized_shape eps divisor groups unit_offset out_dtype act negative_slope gate_act gate_first sum_dtype
        round_to per_sample fixed momentum x_is_output num_segments size alpha beta k tape floored
    """,
)
