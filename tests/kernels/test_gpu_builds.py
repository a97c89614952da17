"""What the Triton kernels cost, counted from their compiled code and their launches. No GPU is needed."""

import json
import os
import re
from pathlib import Path

import pytest

import normkit
from tests.support import run_python

pytest.importorskip("triton", reason="Triton is not installed")

SWEEPS = {"moments", "apply", "gradient_sums", "input_gradient", "wide_moments"}
STREAMING = SWEEPS | {"forward", "backward", "wide_sums"}
H100_PROCESSORS, BYTES_IN_FLIGHT = 132, 32768


def compiling(expression):
    """Its value in a process where Triton compiles, and does not interpret."""
    code = f"import json; from tests.kernels.gpu_builds import *; print(json.dumps({expression}))"
    return json.loads(run_python(code, timeout=3600, env={**os.environ, "TRITON_INTERPRET": "0"}))


def assert_lean(build):
    assert build["spills"] == build["atomics"] == 0 and build["registers"] <= 128, build  # so four sweeps are resident
    if build["kernel"] not in STREAMING:
        return
    assert build["loop_float64"] == 0 and build["float64"] <= 48, build
    assert build["loop"] == 0 or build["divisions"] == 0, build
    if not build["call"].startswith("odd"):
        assert build["wide_loads"] > 0 and build["half_loads"] == build["narrow_stores"] == 0, build
        if build["kernel"] in SWEEPS:
            in_flight = 4 * 32 * build["warps"] * build["wide_loads"] * 16
            assert in_flight >= BYTES_IN_FLIGHT // (2 if build["call"].startswith("masked 49x49") else 1), build
            has_two_dtypes = build["call"].startswith(("modulated", "everything"))
            assert build["exchanges"] == 0 or has_two_dtypes, build


@pytest.fixture(scope="module")
def few():
    return compiling("[received(), list(builds('sm_90', few_calls())), all_variants(), needless_variants()]")


def test_typical_kernels_are_lean(few):
    for build in few[1]:
        assert_lean(build)


def test_the_work_fills_the_gpu_once(few):
    for build in few[1]:
        if build["kernel"] in STREAMING:
            assert build["programs"] >= H100_PROCESSORS, build
        if build["kernel"] in SWEEPS:
            assert build["programs"] <= 4 * H100_PROCESSORS, build
    assert next(build["programs"] for build in few[1] if build["kernel"] == "average_sets") == 24  # one a channel


def test_three_launches_each_way(few):
    assert sum(build["call"] == "batch 7x7" for build in few[1]) == 6


def test_the_driver_gets_each_argument_in_its_place(few):
    (moments_grid, moments), (_, merge), (apply_grid, apply) = few[0]
    assert moments_grid == apply_grid == [512, 128]
    buffers = ["running_mean", "running_var", "num_batches_tracked", "skipped_updates"]
    assert moments[0] == "x" and moments[2:4] == [1, 2048] and 49 in moments
    assert merge[1:5] == buffers and merge[5] == moments[1] and merge[7:] == [2048, 1, 0.5, 0, 0]
    assert apply[:9] == ["x", "weight", "bias", "y", merge[0], *buffers] and apply[9] == merge[6]
    assert apply[-4:] == [0.25, pytest.approx(0.01), 0, 0]


def test_varying_lengths_compile_few_variants(few):
    for name, counts in few[2].items():
        assert max(counts.values()) <= 4, (name, counts)
    assert few[3] == []


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(target):
    builds = compiling(f"list(builds({target!r}, all_calls()))")
    sources = "".join(path.read_text() for path in (Path(normkit.__file__).parent / "backends/triton").glob("*.py"))
    kernels = set(re.findall(r"\b(?:launch|_sweep)\(\s*(?:\w+\.)?(?!self|kernel|options)(\w+),", sources))
    assert {build["kernel"] for build in builds} == kernels
    for build in builds if target == "sm_90" else ():
        assert_lean(build)
