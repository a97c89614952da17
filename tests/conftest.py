import importlib.util
import os
from pathlib import Path

import pytest
import torch

import normkit

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Processes that tests start must find the same source tree.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(normkit.__file__).parents[1]), str(Path(__file__).parents[1])])

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
CPU = pytest.param(("cpu", "cpu"), id="cpu")
TRITON = pytest.param(("triton", "cuda" if HAS_GPU else "cpu"), id="triton", marks=[needs_triton, pytest.mark.gpu])
REFERENCE = pytest.param(("reference", "cpu"), id="reference")
NATIVE = pytest.param(("native", "cpu"), id="native")
ON_GPU = [pytest.param(("auto", "cuda"), id="auto-cuda", marks=pytest.mark.gpu)] if HAS_GPU else []


def _forced(request):
    """Forces a backend, which then raises rather than fall back, and gives the device for it."""
    name, device = request.param
    with normkit.backend(name):
        yield device


fused_device = pytest.fixture(_forced, name="fused_device", params=[CPU, TRITON])
cpu_or_native = pytest.fixture(_forced, name="cpu_or_native", params=[CPU, NATIVE])
careful_device = pytest.fixture(_forced, name="careful_device", params=[CPU, TRITON, REFERENCE])
device = pytest.fixture(_forced, name="device", params=[CPU, TRITON, REFERENCE, NATIVE, *ON_GPU])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Gives a function that sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True, scope="session")
def _interpreter_rounds_like_a_gpu():
    """Triton's interpreter truncates to bfloat16, where the hardware rounds to nearest."""
    if HAS_GPU or importlib.util.find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target):
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, target)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    InterpreterBuilder.cast_impl = rounding_cast


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.heavy)])
def either_backend(request):
    """For tests of what is called, where the kernels for so many kinds of call would take minutes to compile."""
    with normkit.backend(request.param):
        yield request.param
