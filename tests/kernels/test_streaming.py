"""Results that go past the caches are the same to the bit, wherever a vector happens to begin."""

import sys

import pytest
import torch

from normkit import functional as F
from normkit.backends.cpu import CPU
from normkit.backends.cpu.call import builtin, machine
from normkit.spec.families import CHANNELWISE, ROWWISE
from tests.support import interleave

CALLS = {
    "rows": lambda x, other: sum(F.rms_norm(x, x.shape[-1], residual=other)),
    "planar": lambda x, other: F.batch_norm(x, None, None, training=True, skip=other, act="relu"),
    "channels-last": lambda x, other: CALLS["planar"](interleave(x), interleave(other)),
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_dtypes_on_the_cpu(kind, dtype, monkeypatch):
    shapes = (8, 64, 128), (7, 67, 77)
    inputs = [[torch.randn(shape).to(dtype).requires_grad_() for _ in range(2)] for shape in shapes]

    def results():
        outputs = [CALLS[kind](*pair) for pair in inputs]
        return [(y, *torch.autograd.grad(y, pair, y)) for y, pair in zip(outputs, inputs, strict=True)]

    usual = results()
    monkeypatch.setattr(machine, "last_cache_bytes", lambda: 0)
    for family in (ROWWISE, CHANNELWISE):
        monkeypatch.setitem(CPU.forward, family, builtin.make_launcher(family, False))
        monkeypatch.setitem(CPU.backward, family, builtin.make_launcher(family, True))
    torch.testing.assert_close(results(), usual, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_size_of_the_cache_is_plausible():
    assert 2**19 <= machine.last_cache_bytes() <= 2**33 or machine.last_cache_bytes() == machine.UNKNOWN
