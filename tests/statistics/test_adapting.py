import copy

import pytest
import timm
import torch
from torch import nn

import normkit
from tests.models import with_random_statistics
from tests.support import assert_near

NORMS = [nn.BatchNorm2d, nn.SyncBatchNorm, normkit.BatchNorm2d, normkit.BatchRenorm, timm.layers.BatchNormAct2d]


def adapted(norm, x, prior):
    share, (variance, mean) = len(x) / (len(x) + prior), torch.var_mean(x, (0, 2, 3), correction=0)
    pooled = share * mean + (1 - share) * norm.running_mean
    squares = share * (variance + mean**2) + (1 - share) * (norm.running_var + norm.running_mean**2)
    scale = norm.weight / (squares - pooled**2 + norm.eps).sqrt()
    y = (x - pooled[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]
    return y.relu() if hasattr(norm, "act") else y


@pytest.mark.parametrize("training, prior", [(False, 16), (False, 0), (True, 3)])
@pytest.mark.parametrize("kind", NORMS)
def test_it_pools_the_batch_with_the_running_statistics_and_stores_nothing(kind, training, prior):
    norm, x = with_random_statistics(kind(4)).train(training), torch.randn(2, 4, 3, 5).add(2).requires_grad_()
    exact, before, wide = copy.deepcopy(norm).double(), copy.deepcopy(norm.state_dict()), x.double()
    with normkit.adapting(norm, prior=prior):
        y = norm(x)
    assert_near(y, expected := adapted(exact, wide, prior))
    found = torch.autograd.grad(y.sin().sum(), (x, norm.weight))
    for gradient, wanted in zip(found, torch.autograd.grad(expected.sin().sum(), (wide, exact.weight)), strict=True):
        assert_near(gradient, wanted, "gradient", floor=2)
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


def test_a_single_row_and_a_fused_activation():
    model, x = normkit.Sequential(normkit.BatchNorm1d(3), nn.ReLU()).eval(), torch.tensor([[2.0, -2.0, 0.0]])
    with normkit.adapting(model, prior=1):
        assert_near(model(x), (x.double() / 2 / (0.5 + x**2 / 4 + 1e-5).sqrt()).relu())
    with pytest.raises(normkit.ArgumentError, match="prior above 0"), normkit.adapting(model, prior=0):
        model(x)


@pytest.mark.parametrize(
    "norm, prior, message",
    [
        (nn.GroupNorm(1, 3), 1, "found no norm"),
        (normkit.SwitchableNorm2d(3), 1, "only="),
        (nn.BatchNorm2d(3), -1, "prior"),
    ],
)
def test_what_cannot_work_is_refused_at_once(norm, prior, message):
    with pytest.raises(normkit.ArgumentError, match=message), normkit.adapting(norm, prior=prior):
        pytest.fail("the block ran")
