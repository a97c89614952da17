"""The kernels among threads, processes, other processors and the edge of memory."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import normkit
from tests import formulas
from tests.support import assert_near, run_python

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_importing_loads_no_compiler():
    loaded = run_python("import sys, normkit; print(*sys.modules)").split()
    assert not {"numba", "triton", "rich", "matplotlib", "sklearn", "torch._dynamo"} & set(loaded)


def test_a_launcher_outlives_the_variables_that_python_clears_at_exit():
    code = """
import sys, torch, normkit
norm = lambda x: normkit.functional.rms_norm(x, [4], eps=0.0)
norm(torch.ones(4))
vars(sys.modules["normkit.backends.cpu.call.builtin"]).clear()
print(norm(torch.full([4], 3.0)).sum().item())
"""
    assert run_python(code, env={**os.environ, "PYTHONMALLOC": "debug"}) == "4.0\n"  # which overwrites freed memory


@on_x86
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "AVX2", reason="the other tests run that build")
@pytest.mark.parametrize(
    "names",
    [
        "(test_shapes and not fused) or all_dtypes or tails or mask_keeps",
        pytest.param("dtypes or shapes or extremes or everything_at_once", marks=pytest.mark.heavy),
    ],
    ids=["typical", "many"],
)
def test_kernels_compiled_for_avx2(names):
    features = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2"
    environment = {**os.environ, "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    selection = f"({names}) and not (runtime or triton or reference or native or gpu)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
        Path(__file__).parent,
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@on_x86
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "AVX512", reason="the other tests run that build")
def test_kernels_compile_for_avx512():
    code = """
import torch
from normkit.backends.cpu.call import loader
from normkit.backends.cpu.plans import plan_for
from normkit.backends.cpu.simd import vector
from normkit.spec import families, options

dtypes = dict.fromkeys(("x", "y", "dy", "dx"), torch.bfloat16) | {"mask": torch.bool}
calls = (families.ROWWISE, options.Rowwise((5,), 0.1, "std")), (families.CHANNELWISE, options.Channelwise(True, "silu"))
for family, chosen in calls:
    for is_backward in (False, True):
        plan = plan_for(family, chosen, dtypes, is_backward, route=is_backward)
        assert all(loader.addresses([plan.driver, *[step.kernel for step in plan.steps]]))  # never run
print(vector.LANES)
"""
    features = "+avx512f,+avx512dq,+avx512bw,+avx512vl,+avx512bf16,+avx2,+fma,+f16c"
    assert run_python(code, env={**os.environ, "NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features}) == "32\n"


@pytest.mark.parametrize(
    "target", [{}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}], ids=["own", "generic"]
)
def test_half_precision_rounds_as_torch_does(target):
    code = """
import torch, normkit
from normkit.backends.cpu.simd.vector import has_feature
flushed = 2.0**-126 if has_feature("avx512bf16") else 0  # that instruction turns subnormal numbers into zero
nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
for dtype in (torch.float16, torch.bfloat16):
    every = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    for distance in (1, 1000):
        h = normkit.functional.rms_norm(every, 65536, residual=every.roll(distance))[1]
        expected = every + every.roll(distance)
        torch.testing.assert_close(h, expected, rtol=0, atol=flushed, equal_nan=True)
    assert normkit.functional.rms_norm(torch.ones(3, dtype=dtype), 3, nans).isnan().all()
"""
    run_python(code, env=os.environ | target)


@on_linux
def test_no_kernel_touches_memory_beyond_a_tensor():
    assert run_python("from tests.kernels import guard_pages; guard_pages.main()").split() == ["intact"]


def test_other_threads_run_during_a_long_kernel(threads):
    threads(1)
    x, ticks, is_done = torch.randn(4096, 4096), [], threading.Event()
    normkit.functional.layer_norm(x)

    def tick():
        while not is_done.wait(0.0001):
            ticks.append(None)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that the other thread runs only while this one has let go of the lock
    ticker = threading.Thread(target=tick)
    try:
        ticker.start()
        before = len(ticks)
        outputs = [normkit.functional.layer_norm(x) for _ in range(8)]  # freeing one would let go of it too
        during = len(ticks) - before
    finally:
        sys.setswitchinterval(interval)
        is_done.set()
        ticker.join()
    assert during > 0 and len(outputs) == 8


def test_python_threads_share_a_layer():
    norm, inputs = (
        normkit.GroupNorm(2, 6),
        [torch.randn(2 + index, 6, 50, 60, requires_grad=True) for index in range(4)],
    )

    def step(x):
        return torch.autograd.grad(norm(x, act="relu"), x, x)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, inputs * 10))
    for x, result in zip(inputs * 10, results, strict=True):
        assert_near(result, step(x))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_data_loader_workers():
    images = torch.randn(4, 6, 100, 100)
    normkit.functional.instance_norm(images)  # starts the parent's thread pool
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(images[:, None], None, collate_fn=normkit.functional.instance_norm, **options)
    assert_near(torch.cat(list(loader)), formulas.instance_norm(images.double()))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["rowwise", "planar", "interleaved"])
def test_more_than_two_billion_elements(kind):
    block = torch.randn(8, 64, 1024).bfloat16()
    x = block.repeat(4100, 1, 1)
    if kind == "interleaved":
        x, block = x.transpose(1, 2), block.transpose(1, 2)
    assert x.numel() > 2**31
    norm = normkit.LayerNorm(1024) if kind == "rowwise" else normkit.BatchNorm1d(x.shape[1])
    exact = block.double().requires_grad_()
    expected = (formulas.layer_norm if kind == "rowwise" else formulas.batch_norm)(exact)
    y = norm(x.requires_grad_(), **({} if kind == "rowwise" else {"act": "relu"}))
    expected = expected if kind == "rowwise" else expected.relu()
    assert_near(y[-8:], expected)
    gradient = torch.autograd.grad(y, x, x.detach())[0][-8:]
    assert_near(gradient, torch.autograd.grad(expected, exact, exact.detach())[0], floor=1)
