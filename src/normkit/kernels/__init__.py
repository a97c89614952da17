"""Fused kernels, one package for each backend, with the same file names and classes in each.

A *plan* is built once for a signature (options, shapes, strides, dtypes, device) that `normkit.ops` has checked.

    plan = Plan(options, *tensors)
    y, statistics, *more = plan.forward(for_backward, *tensors)
    gradients = plan.backward(needs, dy, statistics, *tensors)    # one for each tensor; None unless needed

A plan keeps no reference to the tensors it was built from and no state between calls, so threads can share it.
"""
