"""Fused kernels, one package for each backend. Each makes a *launcher* for one direction of a family:

    results = launcher(options, operands, wanted)

Operands and results go by their names in `spec/operands.py`. `wanted` names the operands whose gradients are needed.
Forward gives `statistics` only if something is wanted. A launcher returns None, with nothing changed, for a call that
it cannot serve. It keeps no reference to the tensors and no state between calls, so threads can share it.
"""
