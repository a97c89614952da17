import importlib.util
import os
from pathlib import Path

import pytest
import torch

import normkit
from normkit import fallback
from normkit.backends.cache import cache

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Processes that tests start must find the same source tree.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(normkit.__file__).parents[1]), str(Path(__file__).parents[1])])
os.environ["PYTHONWARNINGS"] = "error:normkit falls back"  # as here, so that no fallback hides a broken kernel

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
CPU = pytest.param(("cpu", "cpu"), id="cpu")
TRITON = pytest.param(("triton", "cuda" if HAS_GPU else "cpu"), id="triton", marks=[needs_triton, pytest.mark.gpu])
AUDITED = [] if HAS_GPU else [pytest.param(("audited", "cpu"), id="audited", marks=[needs_triton, pytest.mark.heavy])]
REFERENCE = pytest.param(("reference", "cpu"), id="reference")
NATIVE = pytest.param(("native", "cpu"), id="native")
ON_GPU = [pytest.param(("auto", "cuda"), id="auto-cuda", marks=pytest.mark.gpu)] if HAS_GPU else []


def _forced(request):
    """Forces a backend, which then raises rather than fall back, and gives the device for it."""
    name, device = request.param
    if name != "audited":
        with normkit.backend(name):
            yield device
        return
    from tests.kernels.gpu_interpreter import audited

    with normkit.backend("triton"), audited(processors=132):
        yield device


cpu_or_native = pytest.fixture(_forced, name="cpu_or_native", params=[CPU, NATIVE])
fused_device = pytest.fixture(_forced, name="fused_device", params=[CPU, TRITON, *AUDITED])
careful_device = pytest.fixture(_forced, name="careful_device", params=[CPU, TRITON, REFERENCE, *AUDITED])
device = pytest.fixture(_forced, name="device", params=[CPU, TRITON, REFERENCE, NATIVE, *ON_GPU, *AUDITED])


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
def _adjusted_interpreter():
    if not HAS_GPU and importlib.util.find_spec("triton") is not None:
        from tests.kernels import gpu_interpreter

        gpu_interpreter.round_like_a_gpu()
        gpu_interpreter.hurry()


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.heavy)])
def either_backend(request):
    """For tests of what is called, where the kernels for so many kinds of call would take minutes to compile."""
    with normkit.backend(request.param):
        yield request.param


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Without kernels of its own, the CPU goes by tuning results: those for Triton's interpreter."""
    monkeypatch.setitem(fallback.causes, "cpu", "as on a GPU")
    cache.clear()
    yield
    cache.clear()
