"""Checks the kernels, `accelerate` and `save_memory` on this platform, with nothing but normkit's own dependencies.

Run it twice with one NUMBA_CACHE_DIR. With --warm, it also checks that Numba was not needed. --wide adds half
precision and another layout, and --threads shares one layer among threads.
"""

import argparse
import copy
import faulthandler
import platform
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

import normkit

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LAYERS = {
    "BatchNorm2d": ((8,), (8, 13, 13)),
    "GroupNorm": ((2, 8), (8, 13, 13)),
    "LayerNorm": ((75,), (20, 75)),
    "RMSNorm": ((75, 1e-6), (20, 75)),
}


def step(model, x, dy, **keywords):
    y = model(x, **keywords)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], dy), *model.buffers()


def assert_near(found, exact, tolerance):
    for ours, theirs in zip(found, exact, strict=True):
        error = (ours.double() - theirs).abs().max()
        assert error <= tolerance * max(1, theirs.abs().max()), error


def check_layer(name, dtype=torch.float32, layout=torch.contiguous_format, act=None):
    arguments, shape = LAYERS[name]
    ours, exact = getattr(normkit, name)(*arguments), getattr(nn, name)(*arguments).double()
    for parameter in ours.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    exact.load_state_dict(ours.state_dict())
    if act is not None:
        exact.register_forward_hook(lambda _module, _inputs, y: getattr(F, act)(y))
    for samples in (2, 2, 2, 64):  # the third call takes the shortcut, and the last torch's threads
        x = (torch.randn(samples, *shape) + 3).to(dtype).contiguous(memory_format=layout).requires_grad_()
        dy = torch.randn_like(x)
        found = step(ours, x, dy, act=act)
        assert_near(found, step(exact, x.double().contiguous(), dy.double().contiguous()), TOLERANCES[dtype])
    assert found[0].grad_fn.name() == "FusedBackward" and ours._shortcut.take is not None


def check_rule():
    """In float64 the rule runs in torch's operators, and otherwise from a tape."""
    ours = normkit.SwitchableNorm2d(8)
    exact = copy.deepcopy(ours).double()
    for x, dy in torch.randn(3, 2, 4, 8, 13, 13):
        found = step(ours, x.requires_grad_(), dy, act="silu")
        assert_near(found, step(exact, x.double(), dy.double(), act="silu"), TOLERANCES[torch.float32])
    assert found[0].grad_fn.name() == "FusedBackward"


def check_tool(tool):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 3, 16, 16, requires_grad=True)
    report = tool(model, (x,))
    assert report.changed == ["1", "4"] if tool is normkit.accelerate else report.peak_after
    for dy in torch.randn(3, 4, 8, 14, 14):
        assert_near(step(model, x, dy), step(exact, x.double(), dy.double()), 1e-3)


def check_threads():
    """Those with and without gradients keep replacing each other's shortcuts."""
    x, accelerated = torch.randn(2, 8), nn.Sequential(nn.LayerNorm(8), nn.ReLU())
    normkit.accelerate(accelerated)
    layer, expected = normkit.LayerNorm(8), F.layer_norm(x, (8,))

    def serve(number):
        with torch.set_grad_enabled(number % 2 == 0):
            return all(
                torch.allclose(model(x).relu(), expected.relu(), atol=1e-5) for model in [layer, accelerated] * 2000
            )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--warm", "--wide", "--threads"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("error", normkit.FallbackWarning)
    torch.set_num_threads(2)
    torch.manual_seed(0)

    for name in LAYERS:
        check_layer(name)
    check_rule()
    for tool in (normkit.accelerate, normkit.save_memory):
        check_tool(tool)
    if options.wide:
        check_layer("BatchNorm2d", torch.bfloat16, torch.channels_last, "silu")
        check_layer("LayerNorm", torch.float16, act="gelu")
    if options.threads:
        check_threads()
    assert not (options.warm and "numba" in sys.modules), "a kernel was not found in the cache"
    print("passed:", sys.platform, platform.machine(), "Python", sys.version.split()[0], "torch", torch.__version__)


if __name__ == "__main__":
    main()
