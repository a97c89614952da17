"""Activations and their derivatives. All of them pass NaN through."""

import triton
import triton.language as tl

from normkit.backends.triton.memory import Block


@triton.jit
def activate(z: Block, dy: Block, negative_slope: Block, ACT: tl.constexpr) -> tuple[Block, Block]:
    """The activation of z, and dy times its derivative. The compiler drops the half that is not used."""
    if ACT == "relu":
        y, dz = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, dy)
    elif ACT == "relu6":
        y, dz = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z)), tl.where((z <= 0) | (z >= 6), 0.0, dy)
    elif ACT == "leaky_relu":
        factor = tl.where(z > 0, 1.0, tl.cast(negative_slope, tl.float32))
        y, dz = z * factor, dy * factor
    elif ACT == "silu":
        gate = tl.sigmoid(z)
        y, dz = z * gate, dy * gate * (1 + z * (1 - gate))
    elif ACT == "gelu":
        gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        y, dz = z * gate, dy * (gate + z * 0.3989422804014327 * tl.exp(-0.5 * z * z))
    elif ACT == "gelu_tanh":
        gate = tl.sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))
        y, dz = z * gate, dy * gate * (1 + z * (1 - gate) * (1.5957691216057308 + 0.21406444881780073 * z * z))
    elif ACT == "hardswish":
        y = z * tl.where(z <= -3, 0.0, tl.where(z >= 3, 1.0, (z + 3) * (1 / 6)))
        dz = tl.where(z <= -3, 0.0, tl.where(z >= 3, dy, dy * (z * (1 / 3) + 0.5)))
    elif ACT == "sigmoid":
        y = tl.sigmoid(z)
        dz = dy * y * tl.sigmoid(-z)
    else:
        y, dz = z, dy
    return y, dz
