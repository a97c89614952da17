from functools import partial

import pytest
import torch

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import DTYPES, LAYOUTS, assert_matches, assert_near

SHAPES = [(2, 7, 5), (2, 19, 9, 7), (3, 40, 23, 29), (1, 1, 6), (2, 5, 1, 1), (1, 3, 4, 5, 6)]


@pytest.fixture(params=["cpu", "reference", "native"], autouse=True)
def _backend(request):
    with normkit.backend(request.param):
        yield


def check_local_response(x, **options):
    formula = partial(formulas.local_response_norm, **options)
    return assert_matches(lambda x: F.local_response_norm(x, **options), formula, {"x": x})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("size", [1, 2, 5, 50])
def test_local_response_windows(layout, shape, size):
    check_local_response(LAYOUTS[layout](torch.randn(shape) * 3), size=size, alpha=0.3, beta=0.6, k=2.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_local_response_dtypes(dtype):
    assert check_local_response((torch.randn(2, 19, 9, 7) * 50).to(dtype), size=5).dtype == dtype


def test_even_window_leans_as_torchs():
    y = F.local_response_norm(torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1), 2, alpha=2.0, beta=1.0, k=0.0)
    assert_near(y.flatten(), torch.tensor([1, 2 / 5, 3 / 13, 4 / 25], dtype=torch.float64))


@pytest.mark.parametrize("shape", [(1, 5, 4), (1, 5, 4, 4)], ids=str)
def test_local_response_does_not_square_in_float16(shape):
    y = normkit.LocalResponseNorm(3)(torch.full(shape, 300.0, dtype=torch.float16))
    assert y[0, 2].flatten()[0].item() == pytest.approx(53.35, abs=0.02)


def test_a_huge_channel_leaves_those_outside_its_window_exact():
    x = torch.randn(1, 12, 20)
    x[:, 2] = 1e15
    assert_near(F.local_response_norm(x, 3, 1.0)[:, 4:], formulas.local_response_norm(x.double(), 3, 1.0)[:, 4:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e20])
def test_local_response_never_hides_an_overflow(value):
    x = torch.ones(1, 7, 3)
    x[0, 3, 1] = value
    y = F.local_response_norm(x, 3)
    assert y.isnan().nonzero().tolist() == [[0, 2, 1], [0, 3, 1], [0, 4, 1]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape[1] > 3] + [(6, 9)], ids=str)
def test_channel_norm(layout, shape):
    tensors = {"x": LAYOUTS[layout](torch.randn(shape)), "weight": torch.randn(shape[1]), "bias": torch.randn(shape[1])}
    y = assert_matches(lambda x, **rest: F.channel_norm(x, **rest), formulas.channel_norm, tensors)
    assert layout == "gaps" or y.stride()[:2] == tensors["x"].stride()[:2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("_backend", ["cpu", "reference"], indirect=True)  # `native` rounds as torch does
def test_channel_norm_dtypes(dtype):
    x = torch.randn(2, 19, 9, 7).to(dtype)
    assert assert_matches(lambda x: F.channel_norm(x), formulas.channel_norm, {"x": x}).dtype == dtype
