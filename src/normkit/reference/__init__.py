"""The formulas in plain torch: the specification of every kernel, and the last fallback.

Each family has a tuple of options and a function `normalize(options, *tensors)`. Everything here runs on any
device, is differentiable to any order, and computes in at least float32.
"""
