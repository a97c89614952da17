"""Triton kernels. They use no atomics and never wait for the host, so results repeat and CUDA graphs can hold them.

Every kernel begins with two arguments. `at` holds a pointer for each operand, result and scratch table that the launch
sees, and None for the rest, which Triton resolves at compile time. `INDEX` is the type of all sizes and offsets: 32
bits unless the call needs 64.
"""

from normkit.backends.backend import KernelBackend

TRITON = KernelBackend(
    "triton",
    "normkit.backends.triton.launchers",
    families="rowwise channel_norm channelwise plane_moments plane_affine rule update",
    operands="""
        x branch_scale residual weight bias scale shift skip prelu gate mask mean variance centre moments
        running_mean running_var num_batches_tracked skipped_updates
    """,
    options="""
        normalized_shape eps divisor groups unit_offset out_dtype act negative_slope gate_act gate_first sum_dtype
        round_to per_sample fixed momentum x_is_output
    """,
)
