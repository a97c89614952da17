"""What is particular to the Triton backend. The tests of results run on it through the `device` fixtures."""

import contextlib
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import normkit
from normkit import functional as F
from tests import formulas
from tests.kernels import test_channelwise, test_fused_planes, test_fused_rows
from tests.support import DTYPES, LAYOUTS, assert_matches, assert_near

pytest.importorskip("triton", reason="Triton is not installed")

import triton
import triton.language as tl

from normkit.backends.triton import device
from normkit.backends.triton.operands import ByName
from normkit.backends.triton.sizes import Divisor
from tests.kernels.gpu_interpreter import audited, replanned

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def _triton():
    with normkit.backend("triton"):
        yield


@pytest.fixture
def as_h100():
    """Without a GPU, splits the work as for 132 multiprocessors, and audits every access."""
    with audited(processors=132) if DEVICE == "cpu" else contextlib.nullcontext():
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("as_h100")
@pytest.mark.parametrize(
    "method, shape, layout, dtype, mask",
    [
        ("batch", (24, 3, 7, 7), "planar", torch.bfloat16, False),  # vectors straddle samples too
        ("batch", (8, 3, 14, 14), "planar", torch.float16, True),
        ("instance", (8, 3, 7, 7), "planar", torch.bfloat16, True),
        ("instance", (2, 4, 9), "planar", torch.bfloat16, False),  # the shortest planes that straddle
        ("group", (1, 3, 1100), "planar", torch.float32, True),
        ("group", (1, 3, 301), "planar", torch.bfloat16, False),  # no vectors
        ("batch", (3, 24, 7, 11), "interleaved", torch.bfloat16, True),
        ("group", (2, 72, 70), "interleaved", torch.float16, False),
        ("batch", (300, 6), "planar", torch.float32, False),
    ],
    ids=str,
)
def test_planes_split_over_programs(method, shape, layout, dtype, mask):
    test_channelwise.check(method, shape, DEVICE, dtype, layout, act="silu", skip=dtype, mask=mask)


@st.composite
def calls_of_planes(draw):
    positions = draw(st.one_of(st.integers(2, 70), st.sampled_from([196, 257, 784, 1031])))
    shape = draw(st.sampled_from([2, 3, 8, 20])), 3 * draw(st.sampled_from([1, 2, 4, 8])), positions
    dtype, layout = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(list(LAYOUTS)))
    options = {
        "dtype": dtype,
        "layout": layout,
        "mask": draw(st.booleans()),
        "act": draw(st.sampled_from([None, "silu"])),
    }
    return draw(st.sampled_from(["batch", "group"])), shape, options | ({"skip": dtype} if draw(st.booleans()) else {})


@needs_interpreter
@pytest.mark.heavy
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(calls_of_planes(), st.sampled_from([1, 5, 132]))
def test_any_planes_on_any_gpu(call, processors):
    method, shape, options = call
    with audited(processors):
        test_channelwise.check(method, shape, "cpu", **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("as_h100")
def test_modulations_of_planes_that_share_vectors():
    planes = 4, 6, 1
    test_fused_planes.check(test_fused_planes.NORMS["group"], (4, 6, 13), "planar", DEVICE, scale=planes, prelu=(6,))


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_plane_takes_nothing_from_the_neighbours_in_its_vectors(value):
    x, dy = torch.randn(2, 2, 4, 49, device=DEVICE).bfloat16()
    x[:, ::2], dy[:, ::2] = value, value
    y = F.instance_norm(x.requires_grad_())
    exact = x.detach()[:, 1::2].cpu().double().requires_grad_()
    expected = formulas.instance_norm(exact)
    assert_near(y[:, 1::2], expected)
    assert_near(torch.autograd.grad(y, x, dy)[0][:, 1::2], *torch.autograd.grad(expected, exact, dy[:, 1::2].cpu()))


@pytest.mark.gpu
@pytest.mark.usefixtures("as_h100")
@pytest.mark.parametrize("divisor, shape, groups", [("std", (2, 1, 5000), 1), ("rms", (2, 9, 200), 2)], ids=str)
def test_rows_split_over_programs(divisor, shape, groups):
    tensors = test_fused_rows.draw(shape, "weight residual", scale=(2, 1, shape[-1]))
    test_fused_rows.check(divisor, tensors, DEVICE, **{"groups": groups} if groups > 1 else {})


@pytest.mark.gpu
@pytest.mark.usefixtures("as_h100")
def test_channel_norm_in_vectors_of_positions():
    pair = test_fused_planes.CHANNEL_NORMS["channel"]
    test_fused_planes.check(pair, (3, 70, 24), "planar", DEVICE, scale=(3, 70, 1), skip=(3, 70, 24))


@pytest.mark.gpu
@pytest.mark.usefixtures("as_h100")
@pytest.mark.parametrize("samples, channels", [(5, 9), (300, 2)])
def test_the_update_of_instance_norm_is_all_or_nothing(samples, channels):
    norm = normkit.InstanceNorm1d(channels, momentum=None, track_running_stats=True).to(DEVICE)
    x = LAYOUTS["interleaved"](torch.randn(samples, channels, 3) + 5)
    mask = torch.ones(samples, 3, dtype=torch.bool)
    mask[1, 1:] = False  # too short to count
    counted = x[mask.all(1)].double()
    norm(x.to(DEVICE), mask=mask.to(DEVICE))
    x[-1, -1, 0] = torch.inf
    norm(x.to(DEVICE), mask=mask.to(DEVICE))
    assert_near(norm.running_mean, counted.mean(2).mean(0))
    assert_near(norm.running_var, counted.var(2).mean(0))
    assert norm.num_batches_tracked == 1 and norm.skipped_updates.tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [normkit.GroupNorm(2, 4), normkit.LayerNorm(24)], ids=str)
def test_the_bits_do_not_depend_on_the_address(norm):
    x = torch.randn(2, 4, 24, device=DEVICE)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert shifted.data_ptr() % 16 and torch.equal(norm.to(DEVICE)(x), norm(shifted))


@pytest.mark.parametrize("bits", [32, 64])
def test_reciprocals_divide_exactly(bits):
    largest = 2 ** (bits - 1) - 1
    for divisor in *range(1, 300), *[2**power + step for power in range(9, bits - 1) for step in (-1, 0, 1)], largest:
        _, multiplier, shift = Divisor(divisor).reciprocal(bits)
        assert -(2 ** (bits - 1)) <= multiplier < 0
        for dividend in 0, divisor - 1, divisor, largest, largest - largest % divisor - 1, largest - largest % divisor:
            assert 2 * dividend * (multiplier + 2**bits) >> bits + shift == dividend // divisor


@needs_interpreter
@pytest.mark.parametrize(
    "read, written, complaint",
    [(6, 4, "beyond every tensor"), (4, 2, "written twice"), (4, 4, "both read and written"), (2**30, 0, "overflow")],
)
def test_the_audit_finds_planted_faults(read, written, complaint):
    @triton.jit
    def copy(at, INDEX: tl.constexpr, read, written):
        program, lanes = tl.program_id(0), tl.arange(0, 4)
        tl.store(at.y + program * written + lanes, tl.load(at.x + program * read + lanes))

    x, is_huge = torch.zeros(8), complaint == "overflow"
    at = ByName(x=x, y=x if complaint == "both read and written" else torch.zeros(8))
    with audited(1, last_program_only=is_huge), pytest.raises(Exception, match=complaint):
        copy[2 + is_huge,](at, tl.int32, read, written)


@needs_interpreter
def test_sizes_of_64_bits_give_the_same_results():
    with replanned(device, "LARGEST_NARROW_OFFSET", 0), audited(processors=1):
        test_channelwise.check("group", (4, 6, 9), "cpu", torch.bfloat16, mask=True)
        tensors = test_fused_rows.draw((2, 3, 8), "weight", scale=(2, 1, 8))
        test_fused_rows.check("std", tensors)


@needs_interpreter
@pytest.mark.parametrize("elements", [2**30, 2**31 + 2**24], ids=["32 bits", "64 bits"])
@pytest.mark.parametrize("kind", ["rows", "planar", "interleaved"])
def test_the_last_program_of_a_huge_call_reaches_its_end(kind, elements):
    """The tensors are address space only: nothing touches more than their last pages."""
    samples = elements // (1024 * 49)
    x = torch.empty(samples, 1024, 49, dtype=torch.bfloat16)
    if kind != "planar":
        x = x.view(samples, 49, 1024) if kind == "rows" else x.view(samples, 49, 1024).mT
    norm = partial(F.layer_norm, normalized_shape=1024) if kind == "rows" else partial(F.group_norm, num_groups=256)
    with audited(processors=10**6, last_program_only=True) as launches:
        y = norm(x.requires_grad_())
        torch.autograd.grad(y, x, x.detach())
    assert {"x", "y", "dy", "dx"} <= set().union(*[launch.ends for launch in launches])


@needs_interpreter
def test_strides_alone_may_need_64_bits():
    x = torch.empty(3, 2**30 + 8, dtype=torch.bfloat16)[:, :8].copy_(torch.randn(3, 8))
    with audited(processors=1):
        assert_matches(lambda x: F.layer_norm(x, 8), formulas.layer_norm, {"x": x})


@pytest.mark.gpu
@pytest.mark.parametrize("value", [0.0, 1234.567])
def test_wide_rows_of_offset_and_constant_data(value):
    x = torch.full((2, 9000), value) + torch.randn(9000) * torch.tensor([[0], [1]])
    y = assert_matches(lambda x: normkit.functional.layer_norm(x, 9000), formulas.layer_norm, {"x": x}, DEVICE)
    assert not y[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 31])
def test_the_threads_of_a_narrow_row_agree_on_its_centre(width):
    """Each holds one value, which compiled code fuses into the sum."""
    x = torch.randn(40, width) + 1000
    assert_matches(lambda x: F.layer_norm(x, width), formulas.layer_norm, {"x": x}, DEVICE)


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
