"""The formulas in plain torch: the specification of every kernel, and the last fallback.

Everything here runs on any device, is differentiable to any order, and computes in at least float32. The formula of
a family takes its options and its operands by name, and gives its results by name.
"""
