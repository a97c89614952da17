"""A rule that is played from a tape gives what it gives in torch's operators."""

import copy
import random

import pytest
import torch

import normkit
from normkit import extend
from normkit.extend import Moments, Pooling
from tests.support import assert_matches, assert_near, operators_in

STEPS = [
    "a + b", "a - 2 * b", "1 - a", "a * b", "a / (b.abs() + 1)", "-a", "(a.square() + 1).rsqrt()", "a.sigmoid()",
    "(a.abs() + 1).sqrt()", "a.clamp(-0.5, 0.7)", "a.clamp_min(b)", "torch.where(a > b, a, 0.5)", "a.relu()",
    "torch.addcmul(a, a, b, value=0.5)", "(-a.square()).exp()", "a.mean(0, keepdim=True).expand_as(b)",
    "a.sum(1, keepdim=True) * 0.1 + b", "a.softmax(0)", "(a.abs() + 1).pow(-1.5)", "a.detach() * b", "a[:1] + b",
    "torch.cat([a[:, 2:], b[:, :2]], 1)", "torch.stack([a, b], 2).sum(2)", "a.t().contiguous().t() + b.mean()",
    "a.unflatten(1, (2, -1)).mean(2, keepdim=True).expand(-1, -1, a.shape[1] // 2).flatten(1)", "a[:, 1, None] * b",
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
