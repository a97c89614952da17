"""Per-sample gradients are right, or refused."""

import copy

import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import normkit
from normkit import extend

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

SEPARATE = {
    "layer": lambda: normkit.LayerNorm(5),
    "group": lambda: normkit.GroupNorm(2, 4),
    "instance": lambda: normkit.InstanceNorm1d(4, affine=True),
    "channel": lambda: normkit.ChannelNorm(4),
}


class Fused(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x, act="silu", skip=x)


def accelerated():
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.LayerNorm(5))
    normkit.accelerate(model)
    return model


def assert_per_sample(model, wrap):
    x, alone = torch.randn(3, 4, 5), copy.deepcopy(model).double()
    wrap(model)(x).sin().sum().backward()
    for index, sample in enumerate(x.double()):
        expected = torch.autograd.grad(alone(sample[None]).sin().sum(), list(alone.parameters()))
        found = [parameter.grad_sample[index].double() for parameter in model.parameters()]
        torch.testing.assert_close(found, list(expected), atol=1e-5, rtol=1e-5)


def under_opacus(model):
    return GradSampleModule(model, loss_reduction="sum")


@pytest.mark.parametrize("build", [*[lambda b=b: Fused(b()) for b in SEPARATE.values()], accelerated])
def test_expanded_weights(build):
    assert_per_sample(build(), lambda model: call_for_per_sample_grads(model, batch_size=3))


@pytest.mark.parametrize("norm", [normkit.BatchNorm1d(4), normkit.SwitchableNorm1d(4)], ids=["batch", "switchable"])
def test_expanded_weights_of_a_layer_that_mixes_samples(norm):
    with pytest.raises(RuntimeError, match=r"per-sample gradients|Expanded ?Weights"):
        call_for_per_sample_grads(norm, batch_size=3)(torch.randn(3, 4, 5))


@pytest.mark.parametrize(
    "build",
    [*SEPARATE.values(), lambda: normkit.FilterResponseNorm(4), lambda: normkit.SwitchableNorm1d(4, use_batch=False)],
)
def test_opacus(build):
    assert_per_sample(normkit.Sequential(build(), nn.SiLU()), under_opacus)


@pytest.mark.parametrize("build", SEPARATE.values(), ids=SEPARATE)
def test_opacus_refuses_a_fused_call(build):
    with pytest.raises(normkit.ArgumentError, match="fused with act, skip"):
        under_opacus(Fused(build()))(torch.randn(3, 4, 5))


class MeanOnly(extend.ChannelwiseLayer):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(4))

    def normalize(self, input, act, skip, mask):
        return extend.run_rule(lambda planes, bias: extend.Pooling(planes.pool(0).mean, 1.0, bias), input, [self.bias])


@pytest.mark.parametrize(
    "build",
    [
        lambda: normkit.BatchNorm1d(4, track_running_stats=False),
        lambda: normkit.SyncBatchNorm(4, track_running_stats=False),
        lambda: normkit.SwitchableNorm1d(4, track_running_stats=False),
        lambda: normkit.BatchInstanceNorm1d(4, affine=False, track_running_stats=False),
        lambda: normkit.GhostBatchNorm(4, 2, track_running_stats=False),
        MeanOnly,
    ],
)
def test_opacus_never_trains_a_layer_that_mixes_samples(build):
    with pytest.raises(normkit.ArgumentError, match="across the batch"):
        under_opacus(nn.Sequential(build()))(torch.randn(4, 4, 5))


@pytest.mark.parametrize("build", SEPARATE.values(), ids=SEPARATE)
def test_a_layer_called_on_what_its_hook_saw_computes_the_same(build):
    norm, seen, x = build(), [], torch.randn(3, 4, 5)
    with norm.register_forward_hook(lambda module, inputs, output: seen.append(inputs)):
        y = norm(x, act="relu", skip=x)
    assert torch.equal(norm(*seen[0]), y) and not torch.equal(norm(x), y)
