"""Users' own methods, and those that normkit writes in the same way."""

import copy
import pickle
from functools import partial

import pytest
import timm.layers
import torch
from timm.layers.grn import GlobalResponseNorm
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit import extend, internals
from normkit.compile.backend import backend
from normkit.extend import Pooling, Running
from tests import formulas
from tests.support import LAYOUTS, assert_matches, assert_near, operators_in, padding_mask


def test_a_rule_may_close_over_a_parameter(device):
    def ours(x, weight):
        return extend.run_rule(lambda planes: Pooling(planes.mean, weight * planes.inverse_spread(1e-5)), x)

    assert_matches(ours, formulas.instance_norm, {"x": torch.randn(3, 4, 9), "weight": torch.randn(4)}, device)


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, fullgraph=True, backend="aot_eager")])
def test_rules_of_one_name_stay_apart(wrap):
    def scaling(factor):
        @extend.pooling_rule
        def standardize(planes):
            return Pooling(0.0, factor)

        return standardize

    first, second, x = scaling(2.0), scaling(3.0), torch.randn(2, 4, 9)
    assert_near(wrap(lambda x: extend.run_rule(first, x) + extend.run_rule(second, x))(x), 5 * x.double())
    assert_near(
        normkit.functional.batch_norm(x, None, None, training=True, scale=x[..., :1] * 0 + 1),
        formulas.batch_norm(x.double()),
    )


REGIONS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: partial(checkpoint, f, use_reentrant=True),
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "compiled inside": lambda f: REGIONS["checkpoint"](REGIONS["compiled"](f)),
    "compiled outside": lambda f: torch.compile(REGIONS["checkpoint"](f), backend="aot_eager"),
}


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("is_given", [True, False], ids=["as a tensor", "by closure"])
def test_a_rule_sees_the_running_statistics_before_its_update(region, is_given):
    torch.compiler.reset()
    running = Running(torch.zeros(4), torch.full((4,), 4.0), None, None, 0.5)

    def rule(planes, *given):
        return Pooling(planes.mean, planes.variance / (given[0] if given else running.variance), tracked=planes.pool(0))

    def layer(x):
        return extend.run_rule(rule, x, [running.variance] * is_given, running=running).sin()

    x = (torch.randn(8, 4, 5) * 3 + 2).requires_grad_()
    exact, layer = x.detach().double().requires_grad_(), region(layer)
    if region is REGIONS["compiled outside"]:  # such a graph needs the buffers as it left them
        layer(x).sum().backward(), layer(x).sum().backward()
    else:
        (layer(x) + layer(x)).sum().backward()
    mean, variance = formulas.moments(exact, formulas.validity(exact, None), [2])
    moved = 2 + exact.detach().var((0, 2)).unsqueeze(1) / 2
    sum(((exact - mean) * variance / stored).sin() for stored in (4, moved)).sum().backward()
    torch.testing.assert_close(x.grad.double(), exact.grad, atol=1e-3, rtol=1e-4)
    assert_near(running.variance, (moved.squeeze() + exact.detach().var((0, 2))) / 2)


@pytest.mark.parametrize("build", [lambda: normkit.BatchRenorm(4), lambda: normkit.spectral_norm(nn.Linear(4, 4))])
def test_a_replay_that_finds_nothing_raises(build, monkeypatch):
    monkeypatch.setattr(internals, "open_checkpoints", list)  # as if torch had changed its private state
    y = checkpoint(build(), torch.randn(8, 4, requires_grad=True), use_reentrant=False)
    with pytest.raises(RuntimeError, match="first run cannot be found"):
        y.sum().backward()


def test_no_operator_adds_up_the_gradient_of_the_input():
    norm, x = normkit.GlobalResponseNorm(4), torch.randn(2, 4, 99, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.autograd.grad(norm(x), x, x)
    large = [event.name for event in profile.events() if [2, 4, 99] in event.input_shapes and "aten::" in event.name]
    assert large == []


def test_backward_in_parts_and_twice():
    norm, x = normkit.BatchInstanceNorm1d(4), torch.randn(2, 4, 9, requires_grad=True)
    loss, exact = norm(x).sin().sum(), x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(formulas.batch_norm(exact).sin().sum(), exact)
    for wanted in (norm.weight, x, norm.gate, x):
        (found,) = torch.autograd.grad(loss, wanted, retain_graph=True)
    assert_near(found, expected)


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda planes: planes.mean, "must return a Pooling"),
        (lambda planes: Pooling(planes.mean.t(), 1.0, tracked=planes), r"centre must broadcast to \(2, 4\)"),
        (lambda planes: Pooling(planes.mean, 1.0), "moments to track"),
    ],
)
def test_a_bad_rule_is_named_and_changes_nothing(rule, message):
    layer = extend.TrackingLayer(4)
    with pytest.raises(normkit.ArgumentError, match=message):
        extend.run_rule(rule, torch.randn(2, 4, 9), running=layer.running())
    assert layer.num_batches_tracked == 0


def randomized(layer):
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer


def assert_layer(layer, formula, x, device="cpu", **keywords):
    """With the gradients of the input and of every parameter."""
    layer.to(device)

    def ours(x, **parameters):
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in keywords.items()}
        return torch.func.functional_call(layer, parameters, x, moved)

    return assert_matches(
        ours, formula, {"x": x, **{name: p.detach().cpu() for name, p in layer.named_parameters()}}, device
    )


@pytest.mark.parametrize("r_max, d_max", [(3, 5), (1.2, 0.3), (1, 0)])
@pytest.mark.parametrize("momentum", [0.2, None])
def test_batch_renorm(careful_device, r_max, d_max, momentum):
    norm = randomized(normkit.BatchRenorm(4, momentum=momentum))
    mean, spread = torch.zeros(4, 1).double(), torch.full((4, 1), 1 + 1e-5).double().sqrt()
    norm.r_max, norm.d_max = r_max, torch.tensor(float(d_max))

    def exact(x, weight, bias):
        nonlocal mean, spread
        batch_mean, variance = formulas.moments(x, formulas.validity(x, None), [0, 2])
        batch_spread, share = (variance + 1e-5).sqrt(), momentum or 1 / (step + 1)
        r, d = (batch_spread / spread).clamp(1 / r_max, r_max), ((batch_mean - mean) / spread).clamp(-d_max, d_max)
        mean, spread = mean + share * (batch_mean.detach() - mean), spread + share * (batch_spread.detach() - spread)
        return formulas.finish(r.detach() * (x - batch_mean) / batch_spread + d.detach(), weight, bias, act="silu")

    for step in range(3):
        assert_layer(norm, exact, torch.randn(3, 4, 7) * (step + 0.5) + 1, careful_device, act="silu")
    x = torch.randn(3, 4, 7)
    assert_layer(norm.eval(), lambda x, **rest: formulas.finish((x - mean) / spread, **rest), x, careful_device)


@pytest.mark.parametrize(
    "shape, sizes",
    [((8, 4, 3), [4, 4]), ((12, 4, 70), [4, 4, 4]), ((9, 4, 3), [4, 4, 1]), ((9, 4), [4, 5]), ((3, 4), [3])],
)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_ghost_batch_norm(shape, sizes, layout):
    norm, x, skip = randomized(normkit.GhostBatchNorm(4, 4)), LAYOUTS[layout](torch.randn(shape)), torch.randn(shape)

    def exact(x, **parameters):
        runs = zip(x.split(sizes), skip.split(sizes), strict=True)
        return torch.cat([formulas.batch_norm(run, skip=added, act="relu", **parameters) for run, added in runs])

    assert assert_layer(norm, exact, x, act="relu", skip=skip).stride() == x.stride()
    variance = torch.ones(4).double()
    for run in x.double().split(sizes):
        variance += 0.1 * (run.transpose(0, 1).flatten(1).var(1) - variance)
    assert_near(norm.running_var, variance)
    with pytest.raises(normkit.ArgumentError, match="skip must have shape"):
        norm(x, skip=skip[:-1])
    assert norm.num_batches_tracked == len(sizes)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ghost_batch_norm_skips_a_bad_run_alone(momentum, backend):
    norm, theirs, x = (
        normkit.GhostBatchNorm(4, 2, momentum=momentum),
        nn.BatchNorm1d(4, momentum=momentum),
        torch.randn(8, 4, 80),
    )
    x[2, 0, 0] = torch.nan
    with normkit.backend(backend):
        norm(x)
    for run in (x[:2], x[4:6], x[6:]):
        theirs(run)
    torch.testing.assert_close(norm.state_dict(), theirs.state_dict())
    assert norm.skipped_updates.tolist() == [1, 0]


@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("act", [None, "silu"])
def test_the_threshold_comes_before_the_activation_and_lets_nan_through(layout, act):
    norm, x = randomized(normkit.FilterResponseNorm(37)), LAYOUTS[layout](torch.randn(3, 37, 9, 5))

    def exact(x, weight, bias, tau):
        z = formulas.finish(x / (x.square().mean((2, 3), keepdim=True) + 1e-5).sqrt(), weight, bias)
        return formulas.ACTIVATIONS[act](torch.maximum(z, tau[:, None, None]))

    assert_layer(norm, exact, x, act=act)
    x[0, 1, 0, 0] = torch.nan
    assert norm(x, act=act).isnan().sum() == 45
    norm.tau.data[2] = torch.nan
    assert norm(x, act=act).isnan().sum() == 4 * 45


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("act", [None, "relu", "gelu"])
@pytest.mark.parametrize("shape", [(3, 37, 9, 5), (1, 3, 150, 151)], ids=str)
def test_the_threshold_is_fused_with_a_skip_an_activation_and_a_mask(dtype, layout, act, shape):
    norm, mask = randomized(normkit.FilterResponseNorm(shape[1])), padding_mask(shape)
    tensors = {name: LAYOUTS[layout](torch.randn(shape).to(dtype)) for name in ("x", "skip")}
    valid = formulas.validity(tensors["x"], mask)

    def ours(x, skip, **parameters):
        return torch.func.functional_call(norm, parameters, (x,), {"skip": skip, "act": act, "mask": mask})

    def exact(x, skip, weight, bias, tau):
        squares = (x * valid).square().sum((2, 3), keepdim=True) / valid.sum((2, 3), keepdim=True).clamp_min(1)
        z = formulas.finish(x / (squares + 1e-5).sqrt(), weight, bias)
        return formulas.ACTIVATIONS[act](torch.maximum(z, tau[:, None, None]) + skip) * valid

    tensors |= {name: parameter.detach() for name, parameter in norm.named_parameters()}
    assert_matches(ours, exact, tensors)
    assert "maximum" not in operators_in(lambda: ours(**tensors))


def test_the_threshold_comes_before_a_scale_and_a_prelu():
    norm, x, scale = randomized(normkit.FilterResponseNorm(5)), torch.randn(3, 5, 9, 5), torch.randn(3, 5, 1, 1)

    def exact(x, weight, bias, tau):
        z = formulas.finish(x / (x.square().mean((2, 3), keepdim=True) + 1e-5).sqrt(), weight, bias)
        return nn.functional.leaky_relu(torch.maximum(z, tau[:, None, None]) * scale, 0.25)

    assert_layer(norm, exact, x, scale=scale, act=nn.PReLU(5))


@pytest.mark.parametrize("way", ["layer", "accelerate", "backend"])
def test_values_on_the_threshold_share_their_gradient_as_in_timm(way):
    theirs, x = timm.layers.FilterResponseNormTlu2d(4), torch.randn(2, 4, 5, 7).relu().requires_grad_()
    ours = normkit.FilterResponseNorm(4) if way == "layer" else copy.deepcopy(theirs)
    if way == "accelerate":
        normkit.accelerate(ours)
    call = torch.compile(ours, backend=backend) if way == "backend" else ours
    exact = x.detach().double().requires_grad_()
    expected = torch.autograd.grad(theirs.double()(exact).exp().sum(), [exact, *theirs.parameters()])
    for found, wanted in zip(torch.autograd.grad(call(x).exp().sum(), [x, *ours.parameters()]), expected, strict=True):
        assert_near(found, wanted, floor=4)
    assert "maximum" not in operators_in(lambda: call(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_masked", [False, True])
def test_filter_and_global_response_norm(careful_device, dtype, is_masked):
    x, mask = torch.randn(3, 4, 5, 6).to(dtype), padding_mask((3, 4, 5, 6)) if is_masked else None
    x[0, 1] = 0
    valid = formulas.validity(x, mask)

    def filter_response(x, weight, bias, tau):
        squares = (x * valid).square().sum((2, 3), keepdim=True) / valid.sum((2, 3), keepdim=True).clamp_min(1)
        return torch.maximum(formulas.finish(x / (squares + 1e-5).sqrt(), weight, bias), tau[:, None, None]) * valid

    def global_response(x, weight, bias):
        length = (x * valid).norm(dim=(2, 3), keepdim=True)
        return (formulas.finish(x * length / (length.mean(1, keepdim=True) + 1e-6), weight, bias) + x) * valid

    assert_layer(randomized(normkit.FilterResponseNorm(4)), filter_response, x, careful_device, mask=mask)
    assert_layer(randomized(normkit.GlobalResponseNorm(4)), global_response, x, careful_device, mask=mask)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (normkit.FilterResponseNorm(4), timm.layers.FilterResponseNormTlu2d(4)),
        (normkit.GlobalResponseNorm(4), GlobalResponseNorm(4, channels_last=False)),
        (normkit.GlobalResponseNorm(4, channels_last=True), GlobalResponseNorm(4)),
    ],
    ids=str,
)
def test_timms_checkpoints_load(ours, theirs):
    ours.load_state_dict(randomized(theirs).state_dict())
    x, scale = torch.randn(2, 4, 5, 4), torch.randn(2, 1, 1, 4)
    torch.testing.assert_close(ours(x, skip=x, scale=scale), theirs(x) * scale + x)


def test_the_authors_global_response_checkpoints_load():
    norm, gamma = normkit.GlobalResponseNorm(4), torch.randn(1, 1, 1, 4)
    norm.load_state_dict({"gamma": gamma, "beta": -gamma})
    assert torch.equal(norm.weight, gamma.flatten()) and torch.equal(norm.bias, -gamma.flatten())


def test_revin(careful_device):
    revin, x = randomized(normkit.RevIN(4)).to(careful_device), torch.randn(3, 20, 4) * 5 + 100
    parameters = {name: parameter.detach().cpu() for name, parameter in revin.named_parameters()}
    mean, spread = x.double().mean(1, keepdim=True), (x.double().var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    assert_matches(
        lambda x, **given: torch.func.functional_call(revin, given, x)[0],
        lambda x, affine_weight, affine_bias: affine_weight * (x - mean) / spread + affine_bias,
        {"x": x, **parameters},
        careful_device,
    )
    z, statistics = revin(x.to(careful_device))
    revin(torch.randn(5, 9, 4, device=careful_device))  # leaves no trace
    torch.testing.assert_close(revin.invert(z[:, -7:], statistics).cpu(), x[:, -7:])
    with pytest.raises(normkit.ArgumentError, match="that forward gave for this batch"):
        revin.invert(z[:2], statistics)


def test_dynamic_tanh():
    norm, x, residual = randomized(normkit.DynamicTanh(6)), torch.randn(3, 6), torch.randn(3, 6)
    assert_layer(norm, lambda x, alpha, weight, bias: weight * torch.tanh(alpha * x) + bias, x.bfloat16())
    torch.testing.assert_close(norm(x, residual=residual), (norm(x + residual), x + residual))


@pytest.mark.parametrize("norm", [normkit.DynamicTanh(8), normkit.RMSNorm(8, 1e-5, bias=True)], ids=["tanh", "rms"])
def test_torchs_encoder_does_not_take_it_for_a_layer_norm(norm):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    layer.norm1, layer.norm2 = norm, copy.deepcopy(norm)
    expected = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("target", ["batch-renorm", "ghost-batch", "filter-response"])
def test_swap_to_a_new_method_and_back(target):
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), randomized(nn.BatchNorm1d(4))), torch.randn(6, 4, 9)
    weight, expected = model[1].weight, model(x)
    assert normkit.swap(model, "batch", target, ghost_size=2).changed == ["1"] and model[1].weight is weight
    assert not torch.allclose(pickle.loads(pickle.dumps(model))(x), expected)
    normkit.swap(model, target, "batch")
    torch.testing.assert_close(model(x), expected)


def test_swap_to_dynamic_tanh_and_back():
    model, x = nn.Sequential(randomized(nn.LayerNorm(4))), torch.randn(6, 4)
    expected = model(x)
    assert "new parameters" in str(normkit.swap(model, "layer", "dynamic-tanh"))
    torch.testing.assert_close(model(x), model[0].weight * torch.tanh(x / 2) + model[0].bias)
    normkit.swap(model, "dynamic-tanh", "layer")
    torch.testing.assert_close(model(x), expected)


def test_batch_renorm_folds():
    model, x = nn.Sequential(nn.Linear(4, 4), randomized(normkit.BatchRenorm(4))), torch.randn(6, 4)
    model(x)
    expected = model.eval()(x)
    assert normkit.fold(model, (x,)).changed == ["1"]
    torch.testing.assert_close(model(x), expected)
