from functools import partial

import pytest
import torch

import normkit
from normkit import functional as F
from normkit.backends.cpu import CPU
from normkit.ops.launch import WITH_STATISTICS, launch
from normkit.spec.families import CHANNELWISE
from normkit.spec.options import Channelwise
from tests import formulas
from tests.support import DTYPES, LAYOUTS, assert_matches, interleave, padding_mask

METHODS = {
    "batch": (lambda x, **rest: F.batch_norm(x, None, None, training=True, **rest), formulas.batch_norm),
    "instance": (lambda x, **rest: F.instance_norm(x, **rest), formulas.instance_norm),
    "group": (lambda x, **rest: F.group_norm(x, 3, **rest), lambda x, **rest: formulas.group_norm(x, 3, **rest)),
}


def check(method, shape, device, dtype=torch.float32, layout="planar", dy="planar", act=None, **options):
    parameter_dtype = options.get("parameters", torch.float32)
    tensors = {
        "x": LAYOUTS[layout]((torch.randn(shape) * 2 + 1).to(dtype)),
        "weight": (torch.randn(shape[1]) * 2).to(parameter_dtype),
        "bias": torch.randn(shape[1]).to(parameter_dtype),
        "skip": torch.randn(shape).to(options["skip"]) if "skip" in options else None,
        "mask": padding_mask(shape) if options.get("mask") else None,
    }
    if tensors["mask"] is not None:
        for name in ("x", "skip"):
            if tensors[name] is not None:
                tensors[name].masked_fill_(~tensors["mask"].unsqueeze(1), torch.nan)
    function, formula = METHODS[method]
    return assert_matches(partial(function, act=act), partial(formula, act=act), tensors, device, LAYOUTS[dy])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("shape", [(5, 3, 7), (2, 18, 7, 7), (1, 6, 37, 19), (2, 3, 5, 6, 11), (3, 69, 4, 4)], ids=str)
def test_shapes(fused_device, method, layout, shape):
    y = check(method, shape, fused_device, layout=layout)
    assert y.stride() == LAYOUTS[layout](torch.empty(shape)).stride()


@pytest.mark.parametrize("method", ["batch", "group"])
@pytest.mark.parametrize("shape", [(9, 21), (70, 33, 1, 1)], ids=str)
def test_one_position(device, method, shape):
    check(method, shape, device)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 3, 211, 191), (67, 3, 23, 29), (4, 150, 13, 17), (5, 24, 41, 43)], ids=str)
def test_work_split_over_threads(threads, method, layout, count, shape):
    threads(count)
    with normkit.backend("cpu"):
        check(method, shape, "cpu", layout=layout, act="relu", skip=torch.float32, mask=shape[0] > 4 and count == 3)


@pytest.mark.parametrize("act", [name for name in formulas.ACTIVATIONS if name])
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_activations(device, act, layout):
    check("group", (2, 6, 5, 7), device, layout=layout, act=act)


@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("act", ["relu", "silu"])
def test_dtypes(fused_device, layout, dtype, act):
    parameters = dtype if act == "relu" else torch.float32
    y = check("batch", (3, 18, 5, 7), fused_device, dtype, layout, act=act, skip=dtype, parameters=parameters)
    assert y.dtype == dtype


def test_wider_skip_promotes_the_output(careful_device):
    assert check("batch", (3, 6, 9), careful_device, torch.bfloat16, skip=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dy", LAYOUTS)
def test_layouts_of_x_and_dy_are_independent(device, layout, dy):
    check("instance", (1, 4, 5, 6), device, layout=layout, dy=dy, skip=torch.float32)


def test_expanded_x_and_dy(fused_device):
    x = torch.randn(1, 6, 5, 1).expand(4, 6, 5, 3)
    assert_matches(*METHODS["batch"], {"x": x}, fused_device, lambda dy: dy[:, :1, :, :1].expand(dy.shape))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_mask_keeps_nan_padding_out(device, method, layout):
    y = check(method, (3, 6, 5, 11), device, layout=layout, act="silu", skip=torch.float32, mask=True)
    assert not y[-1].any()


def test_mask_over_the_samples_of_2d_input(device):
    check("batch", (12, 6), device, mask=True)


@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("mask", [False, True])
def test_eval(device, layout, mask):
    shape, mean, variance = (3, 18, 5, 7), torch.randn(18), torch.rand(18) + 0.1
    tensors = {"x": LAYOUTS[layout](torch.randn(shape)), "weight": torch.randn(18), "bias": torch.randn(18)}
    assert_matches(
        lambda x, **rest: F.batch_norm(x, mean.to(device), variance.to(device), act="relu", **rest),
        lambda x, **rest: formulas.eval_batch_norm(x, mean.double(), variance.double(), act="relu", **rest),
        {**tensors, "skip": torch.randn(shape), "mask": padding_mask(shape) if mask else None},
        device,
    )


@pytest.mark.parametrize("wanted", ["x", "weight", "bias", "skip"])
def test_a_single_gradient(fused_device, wanted):
    shapes = {"x": (2, 6, 9), "weight": (6,), "bias": (6,), "skip": (2, 6, 9)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}

    def given(function, convert):
        fixed = {name: convert(tensor) for name, tensor in tensors.items() if name != wanted}
        return partial(function, act="silu", **fixed)

    function, formula = METHODS["group"]
    ours = given(function, lambda tensor: tensor.to(fused_device))
    assert_matches(ours, given(formula, torch.Tensor.double), {wanted: tensors[wanted]}, fused_device)


def test_leaky_relu_module_gives_its_slope(fused_device):
    ours = partial(METHODS["batch"][0], act=torch.nn.LeakyReLU(0.3))
    exact = lambda x: torch.nn.functional.leaky_relu(formulas.batch_norm(x), 0.3)  # noqa: E731
    assert_matches(ours, exact, {"x": torch.randn(4, 3, 5)}, fused_device)


@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_same_bits_every_time(threads, layout):
    threads(3)
    norm, x = normkit.GroupNorm(4, 24), LAYOUTS[layout](torch.randn(5, 24, 33, 35)).requires_grad_()

    def results():
        y = norm(x, act="silu")
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], x)

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(5))


def test_only_kernels_run_and_nothing_is_copied():
    norm, x = normkit.BatchNorm2d(8), interleave(torch.randn(4, 8, 6, 6)).requires_grad_()
    saved = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = norm(x, act="silu")
        torch.autograd.grad(y, x, x)
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert all("empty" in name or "detach" in name for name in operators), operators
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 3 * 8] == [x.data_ptr()]


@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize(("per_sample", "groups"), [(False, 0), (True, 0), (True, 3)])
def test_a_call_repeats_to_the_bit_from_its_statistics(per_sample, groups, layout):
    options = Channelwise(per_sample, eps=1e-5, groups=groups)
    operands = {
        "x": LAYOUTS[layout](torch.randn(3, 18, 7, 5) + 1000),
        "weight": torch.randn(18),
        "bias": torch.randn(18),
    }
    first = launch(CPU, CHANNELWISE, options, operands, WITH_STATISTICS)
    given, fixed = operands | {"statistics": first["statistics"]}, options._replace(fixed=True)
    assert torch.equal(launch(CPU, CHANNELWISE, fixed, given, ())["y"], first["y"])
    given["statistics"][1] += 1
    assert not torch.allclose(launch(CPU, CHANNELWISE, fixed, given, ())["y"], first["y"])


@pytest.mark.parametrize("count", [1, 3])
def test_many_samples_of_small_planes(threads, count):
    threads(count)
    with normkit.backend("cpu"):
        check("batch", (1091, 5, 3, 3), "cpu", act="relu", skip=torch.float32, mask=count == 3)


@pytest.mark.parametrize(
    "method, shape, layout, count",
    [
        ("batch", (130, 3, 8101), "planar", 2),
        ("batch", (2, 4, 524309), "planar", 4),
        ("group", (1, 6, 524309), "planar", 2),
        ("instance", (2, 18, 58271), "interleaved", 2),
    ],
)
def test_units_so_large_that_workers_share_them(threads, method, shape, layout, count):
    threads(count)
    with normkit.backend("cpu"):
        check(method, shape, "cpu", layout=layout, act="relu", skip=torch.float32)
