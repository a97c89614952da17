"""What is particular to the Triton backend. The tests of results run on it through the `device` fixtures."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import normkit
from tests import formulas
from tests.support import LAYOUTS, assert_matches, run_python

pytest.importorskip("triton", reason="Triton is not installed")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
STREAMING = {
    "forward",
    "backward",
    "wide_statistics",
    "wide_sums",
    "moments",
    "apply",
    "gradient_sums",
    "input_gradient",
}


@pytest.fixture(autouse=True)
def _triton():
    with normkit.backend("triton"):
        yield


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(target):
    code = f"from tests.kernels import gpu_builds; gpu_builds.main({target!r})"
    builds = json.loads(run_python(code, env={**os.environ, "TRITON_INTERPRET": "0"}))
    sources = "".join(path.read_text() for path in (Path(normkit.__file__).parent / "kernels/gpu").glob("*.py"))
    assert {build["kernel"] for build in builds} == set(re.findall(r"launch\(\s*(?:\w+\.)?(?!self)(\w+),", sources))
    for build in builds if target == "sm_90" else ():
        assert build["spills"] == build["atomics"] == 0, build
        if build["kernel"] in STREAMING and not build["call"].startswith("odd"):
            assert build["wide_loads"] > 0 and build["half_loads"] == 0, build


@pytest.mark.gpu
@pytest.mark.parametrize(
    "norm",
    [normkit.BatchNorm2d(4), normkit.InstanceNorm2d(4, track_running_stats=True), normkit.GroupNorm(2, 4)],
    ids=str,
)
def test_three_launches_each_way(norm, monkeypatch):
    from normkit.kernels.gpu.launch import Device

    launches, launch = [], Device.launch
    monkeypatch.setattr(Device, "launch", lambda *args, **kwargs: launches.append(launch(*args, **kwargs)))
    y = norm.to(DEVICE)(torch.randn(2, 4, 5, 6, device=DEVICE, requires_grad=True), act="relu")
    assert len(launches) == 3
    y.backward(torch.ones_like(y))
    assert len(launches) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("shape", [(1, 2, 40001), (37, 2, 1500), (2, 2, 9000)], ids=str)
def test_planes_split_over_programs(layout, shape):
    tensors = {"x": LAYOUTS[layout](torch.randn(shape) + 100), "weight": torch.randn(2), "bias": torch.randn(2)}
    batch_norm = lambda x, **rest: normkit.functional.batch_norm(x, None, None, training=True, **rest)  # noqa: E731
    assert_matches(batch_norm, formulas.batch_norm, tensors, DEVICE)
    assert_matches(
        lambda x, **rest: normkit.functional.instance_norm(x, **rest), formulas.instance_norm, tensors, DEVICE
    )


@pytest.mark.gpu
@pytest.mark.parametrize("value", [0.0, 1234.567])
def test_wide_rows_of_offset_and_constant_data(value):
    x = torch.full((2, 9000), value) + torch.randn(9000) * torch.tensor([[0], [1]])
    y = assert_matches(lambda x: normkit.functional.layer_norm(x, 9000), formulas.layer_norm, {"x": x}, DEVICE)
    assert not y[0].any()


@pytest.mark.gpu
def test_compiles_in_a_full_graph():
    norm, x = normkit.BatchNorm1d(4).to(DEVICE), torch.randn(3, 4, 5)
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    assert_matches(lambda x: compiled(x, act="silu"), lambda x: formulas.batch_norm(x, act="silu"), {"x": x}, DEVICE)
    assert norm.num_batches_tracked == 1


def test_a_family_without_a_kernel_raises():
    with pytest.raises(normkit.BackendError, match="has no local_response kernel"):
        normkit.LocalResponseNorm(3)(torch.ones(1, 4, 5, device=DEVICE))


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "auto"])
def test_a_cuda_graph_holds_the_update(name):
    norm, x = normkit.BatchNorm1d(4, momentum=None).cuda(), torch.randn(8, 4, 5, device="cuda")
    with normkit.backend(name):
        first, graph = norm(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.no_grad():  # which fails on any synchronization
            y = norm(x)
    graph.replay()
    assert torch.equal(y, first) and norm.num_batches_tracked == 2


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rowwise", "planar", "interleaved"])
def test_offsets_beyond_32_bits(kind):
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of GPU memory")
    block = torch.randn(8, 64, 1024, device="cuda").bfloat16()
    norm = (normkit.LayerNorm(1024) if kind == "rowwise" else normkit.GroupNorm(4, 64)).cuda()
    results = []
    for x in (block, block.repeat(4100, 1, 1)):
        x = LAYOUTS["planar" if kind == "rowwise" else kind](x).requires_grad_()
        y = norm(x)
        results.append((y[-8:].clone(), torch.autograd.grad(y, x, x.detach().sin())[0][-8:].clone()))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_on_the_tensors_device():
    assert_matches(
        lambda x: normkit.functional.layer_norm(x, 9), formulas.layer_norm, {"x": torch.randn(4, 9)}, "cuda:1"
    )
