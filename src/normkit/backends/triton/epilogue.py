"""What is fused after any norm: y = act(z + skip)·gate_act(gate), with z = norm·scale + shift.

`GATE_ACT` is None where no gate multiplies the output.
"""

import triton
import triton.language as tl

from normkit.backends.triton.activation import activate
from normkit.backends.triton.memory import Block


@triton.jit
def finished(z: Block, gate: Block, negative_slope: Block, ACT: tl.constexpr, GATE_ACT: tl.constexpr) -> Block:
    """`z` includes the skip."""
    y = activate(z, z, negative_slope, ACT)[0]
    if GATE_ACT is not None:
        y *= activate(gate, gate, negative_slope, GATE_ACT)[0]
    return y


@triton.jit
def differentiated(
    z: Block, gate: Block, dy: Block, negative_slope: Block, ACT: tl.constexpr, GATE_ACT: tl.constexpr
) -> tuple[Block, Block, Block]:
    """The gradients of z, of the gate and of the negative slope."""
    dgate = dy
    if GATE_ACT is not None:
        factor, dgate = activate(gate, dy * activate(z, z, negative_slope, ACT)[0], negative_slope, GATE_ACT)
        dy *= factor
    return activate(z, dy, negative_slope, ACT)[1], dgate, tl.where(z > 0, 0.0, dy * z)
