"""CumulativeLayerNorm, RunningNorm, and the missing values of RevIN."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.support import LAYOUTS, assert_matches, assert_near

backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def cumulative_formula(x, gamma=None, beta=None):
    """In float64, and around the first value, the sums of powers are exact enough."""
    x, count = x - x[:, :1, :1].detach(), torch.arange(1, x.shape[2] + 1) * x.shape[1]
    mean, square = x.sum(1, keepdim=True).cumsum(2) / count, x.square().sum(1, keepdim=True).cumsum(2) / count
    y = (x - mean) / (square - mean.square() + 1e-8).sqrt()
    return y if gamma is None else y * gamma[:, None] + beta[:, None]


@backends
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 8, 1), (3, 17, 45), (1, 40, 1500), (3, 24, 700), (4, 33, 300)])
def test_cumulative_against_the_formula(backend, layout, shape):
    layer = normkit.CumulativeLayerNorm(shape[1])
    tensors = {
        "x": LAYOUTS[layout](torch.randn(shape) + 2),
        "gamma": torch.randn(shape[1]),
        "beta": torch.randn(shape[1]),
    }
    with normkit.backend(backend):
        assert_matches(lambda x, **own: torch.func.functional_call(layer, own, (x,)), cumulative_formula, tensors)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_cumulative_where_several_workers_share_a_stream(threads, count):
    threads(count)
    ours = lambda x: normkit.CumulativeLayerNorm(64)(x, act="silu")  # noqa: E731
    assert_matches(ours, lambda x: F.silu(cumulative_formula(x)), {"x": torch.randn(2, 64, 1100).bfloat16()})


@backends
@pytest.mark.parametrize("sizes", [[1] * 40, [13, 0, 26, 1], [300, 700]])
def test_any_cut_into_chunks_gives_the_same(backend, sizes):
    layer, x, state, outputs = normkit.CumulativeLayerNorm(48), torch.randn(3, 48, sum(sizes)) + 1e4, None, []
    with normkit.backend(backend):
        for chunk in x.split(sizes, 2):
            y, state = layer.step(chunk, state)
            outputs.append(y)
    assert_near(torch.cat(outputs, 2), cumulative_formula(x.double()))


def test_gradients_flow_through_the_state():
    def in_chunks(x):
        first, state = layer.step(x[..., :7])
        return torch.cat([first, layer.step(x[..., 7:], state)[0]], 2)

    layer = normkit.CumulativeLayerNorm(8)
    assert_matches(in_chunks, cumulative_formula, {"x": torch.randn(2, 8, 20)})


def test_an_hour_of_frames():
    x = torch.randn(1, 4, 3_600_000) + 1e3
    assert_near(normkit.CumulativeLayerNorm(4)(x)[..., -1000:], cumulative_formula(x.double())[..., -1000:])


def test_cumulative_has_asteroids_state_dict_and_refuses_anothers_state():
    layer = normkit.CumulativeLayerNorm(4)
    layer.load_state_dict({"gamma": torch.rand(4), "beta": torch.rand(4)})
    _, state = layer.step(torch.randn(2, 4, 5))
    with pytest.raises(normkit.ArgumentError, match=r"state must have shape \(3, 3\)"):
        layer.step(torch.randn(3, 4, 5), state)
    with pytest.raises(normkit.ArgumentError, match="shape"):
        layer(torch.randn(2, 5, 5))


def test_cumulative_second_derivatives():
    def penalty_gradient(function, x):
        x = x.clone().requires_grad_()
        (dx,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    x = torch.randn(2, 6, 9)
    ours, exact = penalty_gradient(normkit.CumulativeLayerNorm(6), x), penalty_gradient(cumulative_formula, x.double())
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)


def exact_statistics(norm):
    return norm.mean.double() + norm.remainders[0], norm.var.double() + norm.remainders[1]


@pytest.mark.parametrize("offset, spread", [(0, 1), (1e4, 0.1), (0, 1e-3)])
def test_running_norm_has_the_moments_of_everything_seen(offset, spread):
    norm, seen = normkit.RunningNorm((2, 3)), torch.zeros(0, 2, 3)
    for shape in ((), (1,), (5,), (0,), (4, 7), (300,)):
        x = torch.randn(*shape, 2, 3) * spread + offset
        y, seen = norm(x), torch.cat([seen, x.reshape(-1, 2, 3)])
        variance, mean = torch.var_mean(seen.double(), 0, correction=0)
        assert_near(y, (x - mean) / (variance + 1e-8).sqrt(), floor=1)
    assert norm.count == len(seen)
    torch.testing.assert_close(exact_statistics(norm)[1], variance, rtol=1e-6, atol=0)
    before = copy.deepcopy(norm.eval().state_dict())
    assert_near(norm.invert(norm(x)), x.double())
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (3, 50)])
def test_running_norm_on_batches_large_enough_for_the_kernels(shape):
    norm, batches = normkit.RunningNorm(shape), 1e4 + torch.randn(2, 2**18 // torch.Size(shape).numel(), *shape)
    norm(batches[0])
    y = norm(x := batches[1].requires_grad_())
    variance, mean = torch.var_mean(batches.detach().double().flatten(0, 1), 0, correction=0)
    assert_near(y, (x.detach().double() - mean) / (variance + 1e-8).sqrt())
    assert_near(torch.autograd.grad(y.sum(), x)[0], (variance + 1e-8).rsqrt().expand_as(x))
    norm(x.detach() * torch.nan)
    assert norm.count == 2 * len(x)


def test_running_norm_goes_on_moving_after_a_billion_samples():
    norm = normkit.RunningNorm(1)
    norm.load_state_dict(norm.state_dict() | {"mean": torch.tensor([100.0]), "count": torch.tensor(10**9)})
    for _ in range(500):
        norm(torch.full((8, 1), 103.0))
    share = 4000 / (10**9 + 4000)
    mean, variance = exact_statistics(norm)
    assert float(mean - 100) == pytest.approx(3 * share, rel=1e-4)
    assert float(variance - 1) == pytest.approx(9 * share * (1 - share) - share, rel=1e-4)
    assert {buffer.dtype for buffer in norm.bfloat16().double().buffers()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_running_norm_skips_a_batch_that_is_not_finite(bad):
    norm = normkit.RunningNorm(2, clip=1.5)
    assert norm(torch.randint(255, (50, 2), dtype=torch.uint8)).abs().max() == 1.5
    before = copy.deepcopy(norm.state_dict())
    assert norm(torch.tensor([[1.0, 2.0], [bad, 3.0]]))[0].isfinite().all()
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(normkit.ArgumentError, match=r"end in \(2,\)"):
        norm(torch.randn(2, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_running_norm_as_it_ran(reentrant):
    def gradients(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), normkit.RunningNorm(3), nn.Linear(3, 1))
        batches = [(torch.randn(4, 3) * scale).requires_grad_() for scale in (1, 10)]
        sum(call(model, x).square().sum() for x in batches).backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    repeated = gradients(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    torch.testing.assert_close(repeated, gradients(lambda model, x: model(x)))


def test_revin_leaves_out_each_missing_value():
    revin, x, mask = normkit.RevIN(3), torch.randn(4, 20, 3) * 5 + 9, torch.rand(4, 20, 3) > 0.4
    nn.init.normal_(revin.affine_bias)
    z, statistics = revin(x.masked_fill(~mask, torch.nan), mask)
    mean = (x.double() * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    variance = ((x - mean) * mask).square().sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    assert_near(z, ((x - mean) / (variance + 1e-5).sqrt() + revin.affine_bias) * mask)
    assert_near(statistics.mean, mean)


@pytest.mark.parametrize("channels, columns", [(-1, [3]), (0, [0]), (slice(1, 3), [1, 2]), ([3, 0], [3, 0])])
def test_revin_inverts_some_channels(channels, columns):
    revin, x = normkit.RevIN(4), torch.randn(2, 9, 4) * 5 + 9
    nn.init.uniform_(revin.affine_weight, 0.5, 2)
    z, statistics = revin(x)
    assert_near(revin.invert(z[..., columns], statistics, channels), x[..., columns].double())
    with pytest.raises(normkit.ArgumentError, match="among"):
        revin.invert(z[..., :1], statistics, 4)


def test_batch_renorm_is_batch_norm_while_it_warms_up():
    warming, renorm, x = normkit.BatchRenorm(4, warmup_steps=2), normkit.BatchRenorm(4), torch.randn(16, 4) + 2
    for _ in range(2):
        assert_near(warming(x), F.batch_norm(x.double(), None, None, training=True))
        renorm(x)
    assert_near(warming(x), renorm(x))
