"""A rule that is played from a tape gives what it gives in torch's operators."""

import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit
from normkit import extend
from normkit.extend import Moments, Pooling
from tests.support import assert_matches, assert_near, enters_engine, operators_in

STEPS = [
    "a + b", "a - 2 * b", "1 - a", "a * b", "a / (b.abs() + 1)", "-a", "(a.square() + 1).rsqrt()", "a.sigmoid()",
    "(a.abs() + 1).sqrt()", "a.clamp(-0.5, 0.7)", "a.clamp_min(b)", "torch.where(a > b, a, 0.5)", "a.relu()",
    "torch.addcmul(a, a, b, value=0.5)", "(-a.square()).exp()", "a.mean(0, keepdim=True).expand_as(b)",
    "a.sum(1, keepdim=True) * 0.1 + b", "a.softmax(0)", "(a.abs() + 1).pow(-1.5)", "a.detach() * b", "a[:1] + b",
    "torch.cat([a[:, 2:], b[:, :2]], 1)", "torch.stack([a, b], 2).sum(2)", "a.t().contiguous().t() + b.mean()",
    "a.unflatten(1, (2, -1)).mean(2, keepdim=True).expand(-1, -1, a.shape[1] // 2).flatten(1)", "a[:, 1, None] * b",
    "(a[:1] * b[:, :1]).sum(0) + a", "(a * b).t().sum(0)[:, None] + a", "a.clone().mul_(b).add_(a)", "(a == b) + a * b",
]  # fmt: skip


def random_rule(seed):
    chosen = random.Random(seed)
    lines = [f"a, b = b, {step}" for step in chosen.choices(STEPS, k=6)]
    lines = [
        "a, b = planes.mean * weight, planes.variance + weight",
        *lines,
        "return Pooling(a.sigmoid(), b, weight * a)",
    ]
    exec("def rule(planes, weight):\n    " + "\n    ".join(lines), namespace := {"torch": torch, "Pooling": Pooling})
    return namespace["rule"]


def is_played(rule, *arguments):
    return "unbind" not in operators_in(lambda: extend.run_rule(rule, *arguments))


def formula_of(rule):
    def formula(x, weight):
        variance, mean = torch.var_mean(x, 2, correction=0)
        centre, scale, shift, _ = rule(Moments(torch.full_like(mean, x.shape[2]), mean, variance), weight)
        return (x - centre[..., None]) * scale[..., None] + shift[..., None]

    return formula


@pytest.mark.parametrize("seed", range(60))
def test_random_rules(seed):
    rule, channels = random_rule(seed), (4, 38, 64)[seed % 3]
    x = torch.randint(-8, 9, (1 + seed % 5, channels, 8)) / 4 + 1 / 64  # with exact moments, and no mean on a kink
    tensors = {"x": x, "weight": torch.randn(channels)}
    assert is_played(rule, tensors["x"], [tensors["weight"]])
    assert_matches(lambda x, weight: extend.run_rule(rule, x, [weight]), formula_of(rule), tensors)


@pytest.mark.parametrize(
    "layer",
    [normkit.SwitchableNorm2d(4), normkit.BatchInstanceNorm2d(4), normkit.BatchRenorm(4, warmup_steps=1)],
    ids=type,
)
def test_the_built_in_rules_are_played_both_ways(layer):
    x = torch.randn(3, 4, 5, 5, requires_grad=True)
    assert not {"mul", "unbind"} & operators_in(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x))


GAIN, SETTINGS = 2.0, {"gain": 2.0}


def reads_a_number(planes):
    return Pooling(0.0, planes.variance * 0 + GAIN)


def reads_a_dict(planes):
    return Pooling(0.0, planes.variance * 0 + SETTINGS["gain"])


def test_a_rule_follows_the_globals_that_it_reads(monkeypatch):
    x = torch.randn(2, 3, 4)
    assert is_played(reads_a_number, x) and not is_played(reads_a_dict, x)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    for rule in (reads_a_number, reads_a_dict):
        assert_near(extend.run_rule(rule, x), x * 3)


@pytest.mark.parametrize(
    "rule",
    [
        lambda planes: Pooling(0.0, 2.0 if planes.mean.sum() < 0 else 5.0),
        lambda planes: Pooling(0.0, 2.0 if planes.mean.tolist()[0][0] < 0 else 5.0),
        lambda planes: Pooling(0.0, 5.0 if torch.is_inference_mode_enabled() or planes.mean.sum() > 0 else 2.0),
        lambda planes: Pooling(0.0, planes.mean.float().sign() * 1.5 + 3.5),
    ],
)
def test_what_no_tape_can_hold_runs_in_torch(rule):
    x = torch.rand(2, 3, 4)
    assert_near(extend.run_rule(rule, x), x * 5)
    assert_near(extend.run_rule(rule, -x), -x * 2)


def test_a_rule_draws_new_random_numbers_each_time():
    x, noisy = torch.ones(2, 3, 4), lambda planes: Pooling(0.0, torch.rand(planes.mean.shape, dtype=torch.float64))
    assert not torch.equal(extend.run_rule(noisy, x), extend.run_rule(noisy, x))


def test_a_step_before_backward_does_not_reach_the_gradient():
    layer, x = normkit.SwitchableNorm2d(4), torch.randn(3, 4, 5, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(copy.deepcopy(layer)(x).sin().sum(), x)
    loss = layer(x).sin().sum()
    with torch.no_grad():
        layer.weight.mul_(3)
    for create_graph in (False, True):
        assert_near(torch.autograd.grad(loss, x, retain_graph=True, create_graph=create_graph)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_tensors_of_a_rule_may_have_any_dtype_and_strides(dtype):
    rule, x = random_rule(0), torch.randn(3, 38, 8)
    tensors = {"x": x, "weight": torch.randn(38, 2).to(dtype)[:, 0]}
    assert is_played(rule, x, [tensors["weight"]])
    weight = tensors["weight"].requires_grad_()
    exact = weight.detach().double().requires_grad_()
    y, expected = extend.run_rule(rule, x, [weight]), formula_of(rule)(x.double(), exact)
    assert_near(y, expected)
    found, wanted = torch.autograd.grad(y, weight, x)[0], torch.autograd.grad(expected, exact, x.double())[0]
    assert found.dtype is dtype
    assert_near(found.float() if dtype is torch.float64 else found, wanted)


def uses_the_last(planes, *tensors):
    return Pooling(planes.mean, tensors[-1])


@pytest.mark.parametrize("count", [2, 8, 9])
def test_a_tensor_that_the_rule_ignores_gets_no_gradient(count):
    x, tensors = torch.randn(2, 3, 4), [torch.randn(3, requires_grad=True) for _ in range(count)]
    assert is_played(uses_the_last, x, tensors) == (count <= 8)
    (extend.run_rule(uses_the_last, x, tensors) * x).sum().backward()
    assert [tensor.grad is None for tensor in tensors] == [True] * (count - 1) + [False]
    assert_near(tensors[-1].grad, 4 * x.double().var(2, correction=0).sum(0))


LAYERS = {
    "switchable": lambda: normkit.SwitchableNorm2d(4),
    "batch-instance": lambda: normkit.BatchInstanceNorm2d(4),
    "renorm": lambda: normkit.BatchRenorm(4),
    "ghost": lambda: normkit.GhostBatchNorm(4, 2),
    "filter response": lambda: normkit.FilterResponseNorm(4),
    "global response": lambda: normkit.GlobalResponseNorm(4),
}


@pytest.fixture(params=LAYERS)
def twins(request):
    """A layer that has learnt its shortcut, and the same in float64, where the rule runs in torch."""
    layer, x = LAYERS[request.param](), torch.randn(4, 4, 5, 5, requires_grad=True)
    for parameter in layer.parameters():
        parameter.data.uniform_(0.2, 0.8)
    layer(x), layer(x)
    assert not enters_engine(lambda: layer(x))
    return layer, copy.deepcopy(layer).double()


def assert_step_alike(twins, shape=(4, 4, 5, 5), call=lambda layer, x: layer(x)):
    x, found = torch.randn(shape) * 2 + 1, []
    for layer, leaf in zip(twins, (x, x.double()), strict=True):
        y = call(layer, leaf.requires_grad_())
        gradients = torch.autograd.grad(y.sin().sum(), [leaf, *layer.parameters()])
        found.append([y, *gradients, *layer.state_dict().values()])
    for ours, exact in zip(*found, strict=True):
        assert_near(ours.float(), exact.double(), floor=20)


@pytest.mark.parametrize("shape", [(4, 4, 5, 5), (6, 4, 5, 5), (2, 4, 5, 5), (5, 4, 3, 3), (4, 4, 9, 9)], ids=str)
def test_a_shortcut_follows_the_shape(twins, shape):
    for each in (shape, shape, shape, shape, (4, 4, 5, 5)):
        assert_step_alike(twins, each)


def test_a_shortcut_follows_an_optimizer_beyond_the_gates_bounds(twins):
    for layer in twins:
        for parameter in layer.parameters():
            parameter.data.mul_(2)
    assert_step_alike(twins)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_a_shortcut_repeats_what_it_computed(twins, is_reentrant):
    x = torch.randn(4, 4, 5, 5) * 2 + 1
    ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    checkpoint(twins[0], ours, use_reentrant=is_reentrant).sin().sum().backward()
    twins[1](exact).sin().sum().backward()
    assert_near(ours.grad, exact.grad, floor=4)
    assert_step_alike(twins)


def test_a_dispatch_mode_that_begins_before_backward_gets_the_same_gradient(twins):
    x = torch.randn(4, 4, 5, 5) + 100
    leaves = x.requires_grad_(), x.detach().double().requires_grad_()
    losses = [layer(leaf).mul(leaf.detach() - 100).sum() for layer, leaf in zip(twins, leaves, strict=True)]
    with FlopCounterMode(display=False):
        found = torch.autograd.grad(losses, leaves)
    assert_near(*found, floor=4)


@pytest.mark.parametrize("limit", [torch.tensor(1), torch.ones(1)])
def test_a_limit_that_a_schedule_changes_in_place_is_read_at_each_call(limit):
    layer, x = normkit.BatchRenorm(4, r_max=limit.clone(), d_max=0, momentum=0.0), torch.randn(4, 4, 5, 5) * 9
    before = [layer(x) for _ in range(3)][-1]
    layer.r_max.fill_(2)
    assert_near(layer(x).std(), 2 * before.double().std())


def test_a_parameter_that_has_shrunk_under_a_shortcut_is_refused(twins):
    layer, _ = twins
    layer.weight.data = torch.ones(3)
    with pytest.raises((normkit.ArgumentError, RuntimeError), match=r"shape|size"):
        layer(torch.randn(4, 4, 5, 5, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 4, 1), (4, 1), (3, 1, 1), ()], ids=str)
def test_a_scale_and_a_shift_join_the_tape(shape, dtype):
    def ours(x, scale, shift):
        return normkit.functional.batch_norm(x, None, None, training=True, scale=scale, shift=shift, act="silu")

    def exact(x, scale, shift):
        variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
        return torch.nn.functional.silu((x - mean) / (variance + 1e-5).sqrt() * scale + shift)

    tensors = {"x": torch.randn(3, 4, 9).to(dtype), "scale": torch.randn(shape), "shift": torch.randn(3, 8, 1)[:, ::2]}
    assert_matches(ours, exact, tensors)
    assert ours(**tensors).dtype is torch.float32 and "unbind" not in operators_in(lambda: ours(**tensors))


@pytest.mark.parametrize("samples", [4, 5])
@pytest.mark.parametrize("name", ["ghost", "filter response"])
@pytest.mark.parametrize("record", ["compile", "export"])
def test_a_graph_holds_the_rule_that_a_tape_would_play(name, samples, record):
    layer, x, scale = LAYERS[name](), torch.randn(samples, 4, 5, 5), torch.randn(samples, 4, 1, 1)
    exact = copy.deepcopy(layer).double()
    torch.compiler.reset()
    if record == "compile":
        graph = torch.compile(layer, backend="aot_eager", fullgraph=True)
    else:
        layer = graph = torch.export.export(layer, (x,), {"scale": scale}).module()
    assert_near(graph(x, scale=scale), exact(x.double(), scale=scale.double()), floor=4)
    for name, buffer in exact.named_buffers():
        assert_near(layer.get_buffer(name).float(), buffer.double(), floor=1)
