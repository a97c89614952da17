"""Whatever is missing or cannot be built, a model computes what it did, and one warning names the cause."""

import json
import os
import sys
import warnings

import pytest
import torch
from torch import nn

import normkit
from normkit import cli, fallback
from normkit.backends.backend import KernelBackend
from normkit.backends.cache import cache
from normkit.backends.cpu import CPU
from normkit.backends.cpu.call import builtin
from normkit.backends.triton import TRITON
from normkit.ops.select import select
from normkit.spec.families import CHANNELWISE, ROWWISE
from normkit.spec.options import Channelwise, Rowwise
from tests.fallback.breaking import assert_trains_as, network, private_names, train
from tests.support import assert_near, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("flags", [[], pytest.param(["--compile"], marks=pytest.mark.heavy)], ids=["eager", "compiled"])
def test_each_private_name_may_go(flags):
    assert len(private_names()) > 60
    assert json.loads(run_python(f"from tests.fallback.breaking import main; main({flags})", timeout=3000)) == {}


BREAKS = {
    "no numba": ("sys.modules['numba'] = None", "numba"),
    "no llvmlite": ("sys.modules['llvmlite'] = None", "llvmlite"),
    "a newer numpy": ("import numpy; numpy.__version__ = '2.99.0'", "NumPy"),
    "a private name of numba": (
        "import numba.core.codegen as c; del c.CPUCodeLibrary._get_module_for_linking",
        "_get_module",
    ),
    "a renamed symbol": (
        "find = ctypes.CDLL.__getitem__\n"
        "ctypes.CDLL.__getitem__ = lambda library, name: find(library, name.replace('Wrap', 'Go'))",
        "THPVariable_Go",
    ),
    "an unresolved symbol": ("from normkit.backends.cpu.call import symbols as s; s._TORCH = ''", "cannot be found"),
    "DLPack 2": ("exchange(2)", "DLPack table of version 1"),
    "a null entry of DLPack": ("exchange(1)", "dltensor_from_py_object is null"),
}
IN_A_FRESH_PROCESS = """
import ctypes, sys, warnings, torch
from tests.fallback.breaking import assert_trains_as, network, train

def exchange(major):
    exchange.kept = table, name = (ctypes.c_uint64 * 7)(major), ctypes.c_char_p(b"dlpack_exchange_api")
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    torch.Tensor.__dlpack_c_exchange_api__ = new(("PyCapsule_New", ctypes.pythonapi))(table, name, None)

{damage}
import normkit, normkit.cli
expected = train(network(torch.nn))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name in ("auto", "native"):
        with normkit.backend(name):
            assert_trains_as(expected, network(normkit))
    report = normkit.accelerate(model := network(torch.nn), (torch.randn(3, 4, 5, 5),))
    assert_trains_as(expected, model)
(warning,) = [each for each in caught if each.category is normkit.FallbackWarning]
assert {cause!r} in str(warning.message) and not report.changed and {cause!r} in report.entries[0].detail
normkit.cli.main(["info", "--json"])
"""


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_compiler_or_contract(name, tmp_path):
    damage, cause = BREAKS[name]
    needs_compiling = "num" in name
    environment = os.environ | ({"NUMBA_CACHE_DIR": str(tmp_path)} if needs_compiling else {})
    info = json.loads(run_python(IN_A_FRESH_PROCESS.format(damage=damage, cause=cause), env=environment))
    assert cause in info["backends"]["cpu"] and info["backends"]["native"] is None


@pytest.fixture
def break_kernels(monkeypatch):
    """Gives a function, after which no kernel that is new to the launchers can be built."""
    train(network(normkit))
    monkeypatch.setattr(fallback, "causes", {})
    monkeypatch.setattr(fallback, "_reported", set())
    for backend in (CPU, TRITON):
        for direction in ("forward", "backward"):
            launchers = getattr(backend, direction)
            monkeypatch.setattr(backend, direction, type(launchers)(launchers.make, launchers.is_backward))

    def fail(*_):
        raise RuntimeError("LLVM is in a mood")

    torch.compiler.reset()
    cache.clear()
    yield lambda: monkeypatch.setattr(builtin, "_packed", fail)
    cache.clear()


def with_one_warning(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    (warning,) = [each for each in caught if each.category is normkit.FallbackWarning]
    assert "LLVM is in a mood" in str(warning.message)
    return result


LAYERS = {
    "batch": (lambda: normkit.BatchNorm1d(4), {"act": "silu"}),
    "eval": (lambda: normkit.BatchNorm1d(4).eval(), {"act": "relu"}),
    "rows": (lambda: normkit.LayerNorm(5), {"residual": torch.ones(3, 4, 5), "act": "gelu"}),
    "rule": (lambda: normkit.SwitchableNorm1d(4), {"mask": torch.arange(5) < torch.tensor([[5], [3], [4]])}),
    "across": (lambda: normkit.LocalResponseNorm(2), {}),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_that_cannot_be_built(break_kernels, name, when, compiled):
    (build, keywords), x = LAYERS[name], torch.randn(3, 4, 5, requires_grad=True)

    def steps(layer, call, x, between=lambda: None):
        results = []
        for _ in range(3):
            y = call(x, **keywords)
            y = sum(y) if isinstance(y, tuple) else y
            between()
            results += y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
        return [*results, *[buffer.double() for buffer in layer.buffers()]]

    exact, layer = build().double(), build()
    expected = steps(exact, exact, x.double())
    if when == "forward":
        break_kernels()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for found, wanted in zip(with_one_warning(lambda: steps(layer, call, x, break_kernels)), expected, strict=True):
        assert_near(found.float(), wanted, floor=10)


@pytest.mark.parametrize("tool", [normkit.accelerate, normkit.save_memory])
def test_a_tool_whose_kernels_fail_in_backward(break_kernels, tool):
    def gradients(model, between):
        y = model(torch.randn(3, 4, 5, 5, generator=torch.Generator().manual_seed(0)))
        between()
        return torch.autograd.grad(y.sin().sum(), [*model.parameters()]), model.state_dict()

    tool(model := network(nn if tool is normkit.accelerate else normkit))
    found = with_one_warning(lambda: gradients(model, break_kernels))
    torch.testing.assert_close(found, gradients(network(nn), list), rtol=1e-3, atol=1e-4)


def test_a_shortcut_that_cannot_be_built_leaves_the_kernels_on(break_kernels, monkeypatch):
    monkeypatch.setattr(builtin, "make_shortcut", lambda **_: int("LLVM is in a mood"))
    with_one_warning(lambda: assert_trains_as(train(network(nn)), network(normkit)))
    assert CPU.why_unavailable() is None


def test_a_forced_backend_raises_and_stays_on(break_kernels):
    break_kernels()
    layer = normkit.BatchNorm1d(4)
    with normkit.backend("cpu"), pytest.raises(normkit.BackendError, match="LLVM is in a mood"):
        layer(torch.randn(3, 4))
    assert layer.num_batches_tracked == 0 and CPU.why_unavailable() is None
    with_one_warning(lambda: layer(torch.randn(3, 4)))
    with normkit.backend("cpu"), pytest.raises(normkit.BackendError, match="LLVM is in a mood"):
        layer(torch.randn(3, 4))


def test_a_backend_gets_nothing_that_it_has_not_declared(monkeypatch):
    monkeypatch.setattr("normkit.backends.backend._kernel_backends", {})
    options = "normalized_shape eps divisor"
    plain = KernelBackend("cpu", "normkit.backends.cpu.call.builtin", families="rowwise", operands="x", options=options)
    x, rows = torch.randn(2, 4), Rowwise((4,), 1e-5, "rms")
    assert plain.forward[ROWWISE](rows, {"x": x, "weight": None}, ()) is not None
    for name, call in {"groups": (rows._replace(groups=2), {"x": x}), "skip": (rows, {"x": x, "skip": x})}.items():
        assert plain.forward[ROWWISE](*call, ()) is None and name in plain.why_unsupported(ROWWISE, *call)
    assert "no channelwise kernel" in plain.why_unsupported(CHANNELWISE, Channelwise(True), {"x": x})


@pytest.mark.parametrize(
    "x, mask, implementation, reason",
    [
        (torch.ones(2, 4), None, "kernel", ""),
        (torch.ones(2, 4).double(), None, "formula", "float64"),
        (torch.ones(0, 4), None, "formula", "empty"),
        (torch.ones(2, 4, device="meta"), None, "torch", "normkit tune"),
        (torch.ones(2, 4, device="meta"), torch.ones(2, dtype=torch.bool, device="meta"), "formula", "normkit tune"),
    ],
)
def test_select_gives_the_reason(x, mask, implementation, reason):
    choice = select(CHANNELWISE, Channelwise(False, eps=1e-5), {"x": x, "mask": mask})
    assert choice.backend.implementation == implementation and reason in choice.reason


def test_info(capsys):
    assert cli.main(["info"]) == 0
    rows = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines() if "  " in line)
    assert rows["cpu backend"].strip() == "available" and rows["torch"].strip() in torch.__version__
