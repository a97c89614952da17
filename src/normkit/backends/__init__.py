"""The implementations of a norm. Any kernel backend may be absent, and `ops/select.py` chooses among the rest.

    cpu/, triton/    fused kernels, in Numba and in Triton
    native/          torch's own operators
    formula.py       the formulas of `reference/`, which serve every call

All but the last make a *launcher* for each direction of a family:

    results = launcher(options, operands, needs_grad)

Operands and results go by their names in `spec/operands.py`. `needs_grad` names the operands whose gradients are
needed; without any, forward leaves out the results that only backward reads. A launcher *declines* a call that it
cannot serve: it returns None, with nothing changed. It keeps no reference to the tensors, so threads can share it.
"""
