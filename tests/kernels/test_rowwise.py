from functools import partial

import pytest
import torch

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import DTYPES, LAYOUTS, assert_matches, assert_near, with_gaps

METHODS = {
    "layer": (lambda x, *args, **rest: F.layer_norm(x, x.shape[-1:], *args, **rest), formulas.layer_norm),
    "rms": (lambda x, *args, **rest: F.rms_norm(x, x.shape[-1:], *args, eps=1e-5, **rest), formulas.rms_norm),
}


def parameters(method, width, dtype=torch.float32):
    names = ["weight", "bias"] if method == "layer" else ["weight"]
    return {name: torch.randn(width).to(dtype) for name in names}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 16), (70, 33), (5, 771), (2, 20011)], ids=str)
def test_shapes(device, method, shape):
    assert_matches(*METHODS[method], {"x": torch.randn(shape) + 0.5, **parameters(method, shape[-1])}, device)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("parameter_dtype", ["float32", "same", "none"])
def test_dtypes(fused_device, method, dtype, parameter_dtype):
    tensors = parameters(method, 50, dtype if parameter_dtype == "same" else torch.float32)
    tensors = {"x": torch.randn(9, 50).to(dtype), **({} if parameter_dtype == "none" else tensors)}
    assert assert_matches(*METHODS[method], tensors, fused_device).dtype == dtype


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [2, 3])
def test_more_rows_than_16_bits_count(threads, method, count):
    threads(count)
    assert_matches(*METHODS[method], {"x": torch.randn(70001, 24), **parameters(method, 24)})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tails_of_every_length(dtype):
    for width in range(3, 67):
        assert_matches(*METHODS["layer"], {"x": torch.randn(19, width).to(dtype), **parameters("layer", width)})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape, count", [((1, 70001), 3), ((67, 1003), 4), ((5, 9001), 1)], ids=str)
@pytest.mark.parametrize("frozen", [None, "x", "weight"])
def test_few_long_rows(threads, method, shape, count, frozen):
    threads(count)
    tensors = {"x": torch.randn(shape), **parameters(method, shape[-1])}
    fixed = {frozen: tensors.pop(frozen)} if frozen else {}
    function, formula = METHODS[method]
    exact = partial(formula, **{name: tensor.double() for name, tensor in fixed.items()})
    assert_matches(partial(function, **fixed), exact, tensors)


@pytest.mark.parametrize("method", METHODS)
def test_inference_on_narrow_rows(method):
    x, (function, formula) = torch.randn(1003, 40), METHODS[method]
    with torch.no_grad():
        assert_near(function(x), formula(x.double()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(fused_device, layout):
    tensors = {name: with_gaps(tensor) for name, tensor in parameters("layer", 19).items()}
    tensors["x"] = LAYOUTS[layout](torch.randn(3, 4, 19))
    assert_matches(*METHODS["layer"], tensors, fused_device, LAYOUTS[layout])


def test_several_normalized_dimensions(device):
    assert_matches(
        lambda x, weight, bias: F.layer_norm(x, [4, 5], weight, bias),
        lambda x, weight, bias: formulas.layer_norm(x, weight, bias, (-2, -1)),
        {"x": torch.randn(3, 4, 5), "weight": torch.randn(4, 5), "bias": torch.randn(4, 5)},
        device,
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("used", [(1, 1), (1, 0), (0, 1)], ids=["both", "y", "h"])
def test_residual(device, method, used):
    function, formula = METHODS[method]

    def ours(x, residual, **rest):
        outputs = function(x, residual=residual, **rest)
        return torch.cat([output for output, is_used in zip(outputs, used, strict=True) if is_used])

    def exact(x, residual, **rest):
        outputs = formula(x + residual, **rest), x + residual
        return torch.cat([output for output, is_used in zip(outputs, used, strict=True) if is_used])

    tensors = {"x": torch.randn(5, 37), "residual": torch.randn(5, 37), **(parameters(method, 37) if used[0] else {})}
    assert_matches(ours, exact, tensors, device)


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_residual_is_rounded_as_an_addition_would(fused_device, residual_dtype):
    x, residual = torch.randn(5, 37).bfloat16(), torch.randn(5, 37).to(residual_dtype)
    y, h = F.rms_norm(x.to(fused_device), 37, eps=1e-5, residual=residual.to(fused_device))
    assert h.dtype == y.dtype == residual_dtype
    assert_near(h, x.double() + residual.double())
    assert_near(y, formulas.rms_norm(h.cpu().double()))


def test_zero_weight_has_finite_gradients(fused_device):
    assert_matches(*METHODS["rms"], {"x": torch.randn(4, 20), "weight": torch.zeros(20)}, fused_device)


def test_outputs_can_be_changed_in_place():
    x = torch.randn(4, 6, 5, requires_grad=True)
    for norm in (normkit.LayerNorm(5), normkit.BatchNorm1d(6), normkit.ChannelNorm(6)):
        (in_place,), (copied,) = (torch.autograd.grad(y.sum(), x) for y in (norm(x).relu_(), norm(x).relu()))
        assert torch.equal(in_place, copied)
