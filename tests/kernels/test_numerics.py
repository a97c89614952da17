"""Inputs on which a careless sum goes wrong, in every layer and layout."""

import pytest
import torch

import normkit
from tests import formulas
from tests.support import DTYPES, LAYOUTS, assert_matches, assert_near

ONES = torch.ones(3, dtype=torch.float64)

# For input of shape (N, 4, H, W): the layer, and its formula.
NORMS = {
    "batch": (lambda x: normkit.BatchNorm2d(4), formulas.batch_norm),
    "instance": (lambda x: normkit.InstanceNorm2d(4, affine=True), formulas.instance_norm),
    "group": (lambda x: normkit.GroupNorm(2, 4), lambda x: formulas.group_norm(x, 2)),
    "layer": (lambda x: normkit.LayerNorm(x.shape[2:]), lambda x: formulas.layer_norm(x, dims=(-2, -1))),
    "rms": (lambda x: normkit.RMSNorm(x.shape[2:], 1e-5), lambda x: formulas.rms_norm(x, dims=(-2, -1))),
    "batch-instance": (lambda x: normkit.BatchInstanceNorm2d(4), formulas.batch_norm),
    "switchable": (lambda x: normkit.SwitchableNorm2d(4), lambda x: formulas.switchable_norm(x, ONES, ONES)),
}

each_norm = pytest.mark.parametrize("name", NORMS)
each_layout = pytest.mark.parametrize("layout", ["planar", "interleaved"])


def check(name, x, layout, device):
    build, formula = NORMS[name]
    return assert_matches(lambda x: build(x).to(device)(x), formula, {"x": LAYOUTS[layout](x)}, device)


@each_norm
@each_layout
@pytest.mark.parametrize("mean, spread", [(1000, 1), (-1e6, 10), (0, 1e-12)])
def test_offset_data(fused_device, name, layout, mean, spread):
    check(name, torch.randn(2, 4, 24, 25) * spread + mean, layout, fused_device)


@each_norm
def test_the_reference_stays_within_the_rounding_of_offset_data(name):
    x = torch.randn(2, 4, 64, 64) + 1000
    with normkit.backend("reference"):
        assert (NORMS[name][0](x)(x) - NORMS[name][1](x.double())).abs().max() < 1e-4


@pytest.mark.parametrize("name", [name for name in NORMS if name != "rms"])
@each_layout
@pytest.mark.parametrize("value", [1234.567, -1e-3, 3e15, 1.7e25, -3.3e38])
def test_constant_data_gives_exactly_the_bias(careful_device, name, layout, value):
    x = LAYOUTS[layout](torch.full((4, 4, 30, 30), value, device=careful_device))
    norm = NORMS[name][0](x).to(careful_device)
    assert not norm(x).any()
    norm.bias.data.fill_(0.3)
    assert (norm(x) == norm.bias.flatten()[0]).all()


@pytest.mark.parametrize("name", [name for name in NORMS if name != "rms"])
@each_layout
@pytest.mark.parametrize("shape, count", [((1, 4, 33, 3), 1), ((3, 4, 33, 17), 1), ((3, 4, 101, 97), 3)], ids=str)
def test_constant_data_of_every_size(threads, name, layout, shape, count):
    threads(count)
    for value in torch.logspace(-38, 38.5, 60).tolist():
        x = LAYOUTS[layout](torch.full(shape, value))
        assert not NORMS[name][0](x)(x).any(), value


@each_norm
@each_layout
@pytest.mark.parametrize("position", [0, 18, 300, 599])
def test_an_outlier_anywhere(fused_device, name, layout, position):
    x = torch.randn(2, 4, 24 * 25) + 100
    x[0, :, position] = 1e7
    check(name, x.view(2, 4, 24, 25), layout, fused_device)


@each_norm
@each_layout
def test_error_does_not_grow_with_length(name, layout):
    x = LAYOUTS[layout](torch.rand(1, 4, 1024, 1024))
    assert (NORMS[name][0](x)(x) - NORMS[name][1](x.double())).abs().max() < 5e-7


@each_norm
@each_layout
@pytest.mark.parametrize("spread", [1e20, 1e30])
def test_huge_values_are_right_on_the_cpu(name, layout, spread):
    x = LAYOUTS[layout](torch.randn(2, 4, 6, 7) * spread).requires_grad_()
    exact, dy = x.detach().double().requires_grad_(), torch.randn(x.shape)
    y, expected = NORMS[name][0](x)(x), NORMS[name][1](exact)
    assert_near(y, expected)
    assert_near(*torch.autograd.grad(y, x, dy), *torch.autograd.grad(expected, exact, dy.double()))


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer", "rms"])
@each_layout
@pytest.mark.parametrize("spread", [3e-23, 1e-25])
def test_tiny_values_are_right_without_eps(name, layout, spread):
    x = LAYOUTS[layout](torch.randn(2, 4, 6, 7) * spread)
    norm = NORMS[name][0](x)
    norm.eps = 0.0
    assert_near(norm(x), NORMS[name][1](x.double() * 1e40))  # at that scale the formula's eps is nothing


@pytest.mark.parametrize("value", [1e-20, 1e-25])
def test_a_local_response_that_underflows_is_no_plausible_number(value):
    assert normkit.functional.local_response_norm(torch.full((1, 3, 1), value), 3, k=0.0).isnan().all()


@each_norm
def test_huge_values_never_give_plausible_zeros(careful_device, name):
    x = torch.randn(2, 4, 6, 7) * 1e20
    y = NORMS[name][0](x).to(careful_device)(x.to(careful_device)).cpu()
    assert (~y.isfinite() | ((y - NORMS[name][1](x.double())).abs() < 1e-5)).all()


@each_norm
def test_squares_are_not_summed_in_float16(fused_device, name):
    check(name, (torch.randn(2, 4, 6, 7) * 1e4).half(), "planar", fused_device)


def test_two_close_bfloat16_values(careful_device):
    x = torch.tensor([[100], [100.5]], dtype=torch.bfloat16, device=careful_device)
    assert normkit.BatchNorm1d(1).to(careful_device)(x).flatten().tolist() == [-1, 1]


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_parameter_gradients_count_every_row(careful_device, name, dtype):
    x = torch.randn(4096, 64).to(careful_device, dtype)
    norm = {"batch": normkit.BatchNorm1d(64), "group": normkit.GroupNorm(1, 1), "layer": normkit.LayerNorm(64)}[name]
    norm.to(careful_device, dtype)(x.t()[:1, None] if name == "group" else x).sum().backward()
    assert (norm.bias.grad == 4096).all()


@pytest.mark.parametrize(
    "build", [lambda: normkit.GroupNorm(4, 4), lambda: normkit.LayerNorm(1)], ids=["group", "layer"]
)
def test_one_element_groups_give_the_bias_and_no_gradient(careful_device, build):
    norm, x = build().to(careful_device), (torch.randn(3, 4, 1, 1) * 100).to(careful_device).requires_grad_()
    norm.bias.data.fill_(0.7)
    y = norm(x)
    y.backward(torch.randn_like(y))
    assert (y == norm.bias[0]).all() and not x.grad.any() and not norm.weight.grad.any()


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer"])
@each_layout
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_reach_their_own_group_alone(careful_device, name, layout, value):
    x = torch.randn(2, 4, 5, 7)
    x[1, 2, 3, 4] = value
    y = NORMS[name][0](x).to(careful_device)(LAYOUTS[layout](x).to(careful_device)).cpu()
    expected = NORMS[name][1](x.double())
    assert torch.equal(y.isnan(), expected.isnan())
    assert_near(y.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("act", [name for name in formulas.ACTIVATIONS if name])
@each_layout
def test_activations_at_the_extremes(fused_device, act, layout):
    z = torch.tensor([torch.nan, torch.inf, -1e4, -100, -20, -6, -3, -1e-3, 0, 1e-3, 3, 6, 20, 100, 1e4])
    x = LAYOUTS[layout](z.expand(1, 2, -1).contiguous()).to(fused_device)
    y = normkit.BatchNorm1d(2, eps=0).to(fused_device).eval()(x, act=act)[0, 0].cpu()
    assert y[0].isnan() and y[1] == (6 if act == "relu6" else torch.inf)
    torch.testing.assert_close(y[2:].double(), formulas.ACTIVATIONS[act](z[2:].double()), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("fill", [lambda x: x + 1000, lambda x: x * 1e20, lambda x: x * 0 + 1234.567])
@each_layout
def test_channel_norm(layout, fill):
    x = LAYOUTS[layout](fill(torch.randn(2, 40, 5, 7)))
    assert_near(normkit.ChannelNorm(40)(x), formulas.channel_norm(x.double()))


@each_layout
def test_offset_data_behind_padding(fused_device, layout):
    x, mask = torch.randn(2, 4, 300) + 1e6, torch.arange(300).expand(2, -1) >= torch.tensor([[297], [40]])
    ours = lambda x, mask: normkit.functional.instance_norm(x, mask=mask)  # noqa: E731
    assert_matches(ours, formulas.instance_norm, {"x": LAYOUTS[layout](x), "mask": mask}, fused_device)
