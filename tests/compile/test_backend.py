"""The backend with the rest of torch: options, shapes, modes, autocast, checkpoints and running statistics."""

import copy
import logging
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.compile.backend import backend
from tests.compile.support import assert_close, compiled
from tests.compile.test_models import assert_same_step, disturbed
from tests.support import operators_in, saved_by


class Block(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, **options):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), norm(4, **options)

    def forward(self, x):
        y = self.norm(self.conv(x))
        samples = y.size(0)
        return (y + x).relu().view(samples, -1)


def twins(model):
    return disturbed(model), copy.deepcopy(model)


def test_the_entry_point_leads_to_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("normkit", project["entry-points"]["torch_dynamo_backends"]["normkit"], "").load() is backend


@pytest.mark.parametrize("settings", [{"options": {"inductr": True}}, {"mode": "max-autotune"}], ids=str)
def test_a_setting_that_would_do_nothing_is_refused(settings, monkeypatch):
    with pytest.raises(Exception, match=r"no option 'inductr'|is Inductor's"):
        compiled(Block(), monkeypatch, **settings)[0](torch.randn(2, 4, 3, 3))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, normkit.BatchNorm2d])
def test_only_the_convolution_is_left_to_torch(norm, monkeypatch, caplog):
    rewritten, x = compiled(Block(norm).eval(), monkeypatch)[0], torch.randn(2, 4, 3, 3)
    with caplog.at_level(logging.INFO, "normkit.compile"):
        operators = operators_in(lambda: rewritten(x))
    assert operators <= operators_in(lambda: rewritten.conv(x))
    assert "(2, 4, 3, 3): skip, relu" in caplog.text


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, normkit.BatchNorm2d])
def test_one_graph_serves_every_size_and_follows_the_settings(norm, monkeypatch):
    model, twin = twins(Block(norm))
    rewritten, fused = compiled(twin, monkeypatch, dynamic=True)
    for shape in [(3, 4, 5, 6), (5, 4, 7, 2), (2, 4, 6, 6)]:
        assert_same_step(model, twin, rewritten, [torch.randn(shape)])
    assert fused == ["skip+relu"]
    for name, value in [("momentum", 0.5), ("eps", 0.3), ("training", False)]:
        for each in (model, twin):
            setattr(each.norm, name, value)
        assert_same_step(model, twin, rewritten, [torch.randn(2, 4, 3, 5)])


def test_rows_of_any_width_share_a_graph(monkeypatch):
    def function(x):
        return F.layer_norm(x + x, x.shape[-1:])

    rewritten, fused = compiled(function, monkeypatch, dynamic=True)
    for x in (torch.randn(3, 8), torch.randn(5, 11)):
        assert_close(rewritten(x), function(x.double()), "output")
    assert fused == ["residual"]


def test_a_cumulative_average(monkeypatch):
    model, twin = twins(Block(momentum=None))
    rewritten, _ = compiled(twin, monkeypatch)
    for _ in range(3):
        assert_same_step(model, twin, rewritten, [torch.randn(2, 4, 3, 3)])


def test_arguments_that_share_memory_only_in_a_later_call(monkeypatch):
    def function(x, other):
        y = F.layer_norm(x, (8,))
        other.add_(torch.arange(8.0))
        return y + other * 2

    rewritten, _ = compiled(function, monkeypatch)
    rewritten(torch.randn(2, 8), torch.randn(2, 8))
    ours, theirs = (x := torch.randn(2, 8)).clone(), x.clone()
    assert_close(rewritten(ours, ours[:]), function(theirs, theirs[:]), "output")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_is_seen_without_gradients(mode, monkeypatch):
    def function(x):
        h = x + x
        h[0].mul_(h[1])
        return F.layer_norm(h, (8,))

    x = torch.randn(2, 8)
    with mode():
        assert_close(compiled(function, monkeypatch)[0](x), function(x), "output")


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_the_same_dtypes(inside, monkeypatch):
    linear, norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def function(x):
        with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
            branch = linear(x)
            return norm(x + branch), F.silu(norm(branch)), F.normalize(branch), norm(branch) + x

    x = torch.randn(4, 8)
    rewritten, fused = compiled(function, monkeypatch)
    with torch.autocast("cpu", enabled=not inside):
        for y, expected in zip(rewritten(x), function(x), strict=True):
            assert y.dtype == expected.dtype
            assert_close(y, expected, "output", 2 * torch.finfo(y.dtype).eps + 1e-6)
    assert fused[:2] == ["residual", "silu"]


def test_a_hook_on_the_sum_sees_its_whole_gradient(monkeypatch):
    def function(x):
        h = x + x
        h.register_hook(lambda gradient: gradient * 3)
        return F.layer_norm(h, (8,)) * x + h

    x = torch.randn(4, 8, requires_grad=True)
    found = [torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled(function, monkeypatch)[0], function)]
    assert_close(*found, "gradient")


def test_second_derivatives(monkeypatch):
    model, x = disturbed(Block()), torch.randn(2, 4, 3, 3, requires_grad=True)
    found = []
    for function in (compiled(copy.deepcopy(model), monkeypatch)[0], model):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*found, "second derivative")


def test_a_checkpoint_is_fused_keeps_only_its_input_and_repeats_its_dropout(monkeypatch):
    def region(x):
        return F.dropout(F.layer_norm(x + x.cos(), (8,))).sin()

    def function(x):
        return checkpoint(region, x, use_reentrant=False)

    rewritten, fused = compiled(function, monkeypatch, fullgraph=True)
    x, found = torch.randn(4, 8, requires_grad=True), []
    for each in (rewritten, region):
        torch.manual_seed(0)
        found += torch.autograd.grad(each(x).sum(), x)
    assert_close(*found, "gradient")
    assert fused == ["residual"] and all(t is x or t.numel() == 0 for t in saved_by(lambda: rewritten(x))[1])


def test_running_statistics_follow_normkits_rules(monkeypatch):
    model = Block()
    rewritten, x = compiled(model, monkeypatch)[0], torch.randn(2, 4, 3, 3, requires_grad=True)
    checkpoint(rewritten, x, use_reentrant=False).sum().backward()
    once = 0.1 * model.conv(x).mean((0, 2, 3))
    assert_close(model.norm.running_mean, once, "after a checkpoint")
    assert not rewritten(x * torch.inf).isfinite().all()
    assert_close(model.norm.running_mean, once, "after an overflow")
    assert model.norm.num_batches_tracked == 1


def test_each_call_of_a_shared_norm_counts_unless_it_is_skipped(monkeypatch):
    norm, x = nn.BatchNorm2d(4), torch.randn(2, 4, 3, 3)

    def function(first, second):
        return norm(first).relu(), norm.num_batches_tracked.clone(), norm(second).relu()

    rewritten, fused = compiled(function, monkeypatch, fullgraph=True)
    assert rewritten(x, x + 1)[1] == 1 and norm.num_batches_tracked == 2 and fused == ["relu", "relu"]
    assert rewritten(x * torch.inf, x)[1] == 2 and norm.num_batches_tracked == 3


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, normkit.BatchNorm2d], ids=["torch", "normkit"])
def test_a_checkpoint_inside_the_graph_counts_once(norm, monkeypatch):
    model = Block(norm)
    rewritten, fused = compiled(lambda x: checkpoint(model, x, use_reentrant=False), monkeypatch)
    rewritten(torch.randn(2, 4, 3, 3, requires_grad=True)).sum().backward()
    assert model.norm.num_batches_tracked == 1 and fused == ["skip+relu"]


def test_a_checkpoint_inside_the_graph_may_hold_a_norm_that_is_left_to_torch(monkeypatch):
    model, twin = twins(Block().double())
    rewritten, fused = compiled(lambda x: checkpoint(twin, x, use_reentrant=False), monkeypatch)
    x = torch.randn(2, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    assert_close(*[torch.autograd.grad(each(x).square().sum(), x)[0] for each in (rewritten, model)], "gradient")
    assert fused == []


class Cumulative(nn.BatchNorm2d):
    """As timm's layers with `momentum=None`. Reading the count breaks the graph between it and the update."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        share = 1 / float(self.num_batches_tracked)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, share)


def test_a_cumulative_average_under_checkpointing_weighs_all_batches_alike(monkeypatch):
    model, batches = Block(Cumulative), [torch.randn(2, 4, 3, 3, requires_grad=True) + level for level in range(3)]
    rewritten = compiled(model, monkeypatch)[0]
    for x in batches:
        checkpoint(rewritten, x, use_reentrant=True).sum().backward()
    assert_close(model.norm.running_mean, model.conv(torch.cat(batches)).mean((0, 2, 3)), "running mean")


@pytest.mark.parametrize("where", [torch.float64, "meta"], ids=str)
def test_what_no_kernel_serves_is_left(where, monkeypatch):
    rewritten, fused = compiled(Block().to(where), monkeypatch)
    assert rewritten(torch.randn(2, 4, 3, 3).to(where)).shape == (2, 36) and fused == []


def test_transforms_inside_the_graph(monkeypatch):
    function = torch.func.vmap(torch.func.grad(lambda x: F.layer_norm(x + x.sin(), (8,)).relu().sum()))
    x = torch.randn(3, 2, 8)
    assert_close(compiled(function, monkeypatch)[0](x), function(x), "per-sample gradients")


def test_inductors_cache_tells_calls_apart_that_differ_only_in_their_options(monkeypatch):
    for eps in (1e-5, 0.5):
        model, twin = twins(nn.Sequential(normkit.BatchNorm2d(4, eps), nn.ReLU()))
        rewritten, fused = compiled(twin, monkeypatch, options={"inductor": True})
        assert_same_step(model, twin, rewritten, [torch.randn(2, 4, 3, 3)])
        assert fused == ["relu"]


@pytest.mark.heavy
def test_inductor_with_symbolic_sizes(monkeypatch):
    model, twin = twins(Block())
    rewritten, _ = compiled(twin, monkeypatch, options={"inductor": True}, dynamic=True)
    for shape, momentum in [((3, 4, 5, 6), 0.1), ((5, 4, 7, 2), 0.1), ((5, 4, 7, 2), 0.5)]:
        model.norm.momentum = twin.norm.momentum = momentum
        assert_same_step(model, twin, rewritten, [torch.randn(shape)])
