"""Calls that compiled code repeats: they follow every change, as the long way does."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, jvp
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit
from normkit.ops import autocast
from normkit.ops.shortcuts import Shortcut
from tests.support import enters_engine

SHAPE = 2, 6, 5, 6


class NormWithActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(6)
        self.act = nn.ReLU()

    def forward(self, x):
        arguments = self.running_mean, self.running_var, self.weight, self.bias, self.training, 0.1, self.eps
        return self.act(F.batch_norm(x, *arguments))


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(6)), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


def accelerated(make):
    def pair():
        model = make()
        normkit.accelerate(model)
        return model, make()

    return pair


PAIRS = {
    "ours": lambda: (normkit.LayerNorm(6), nn.LayerNorm(6)),
    "our batch norm": lambda: (normkit.BatchNorm2d(6), nn.BatchNorm2d(6)),
    "torch's": accelerated(lambda: nn.BatchNorm2d(6)),
    "subclass": accelerated(NormWithActivation),
    "by hand": accelerated(HandWritten),
    "sequence": accelerated(lambda: nn.Sequential(nn.BatchNorm2d(6), nn.ReLU())),
}


@pytest.fixture(params=[*PAIRS, "ours, as on a GPU", "our batch norm, as on a GPU"])
def pair(request):
    """A model that has learnt its shortcut, and its twin in torch."""
    name, _, is_native = request.param.partition(", ")
    if is_native:
        request.getfixturevalue("like_a_gpu")
    ours, theirs = PAIRS[name]()
    with torch.no_grad():
        for tensor in theirs.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        ours.load_state_dict(theirs.state_dict())
        ours.eval(), theirs.eval()
        for _ in range(2):
            ours(torch.randn(SHAPE))
        yield ours, theirs


def norm_in(model):
    return model[0] if isinstance(model, nn.Sequential) else model


def assert_alike(ours, theirs, x):
    """Before a new shortcut is learnt, and after."""
    for _ in range(34):
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("shape", [SHAPE, (1, 6, 9, 6)])
def test_later_calls_skip_the_engine_and_give_the_same_bits(pair, shape):
    ours, theirs = pair
    x = torch.randn(shape)
    assert not enters_engine(lambda: ours(x))
    assert torch.equal(ours(x), copy.deepcopy(ours)(x))
    torch.testing.assert_close(ours(x), theirs.double()(x.double()).float())


CHANGES = {
    "eps": lambda model: setattr(norm_in(model), "eps", 0.5),
    "values": lambda model: norm_in(model).weight.mul_(2),
    "data": lambda model: setattr(norm_in(model).weight, "data", torch.arange(6.0)),
    "parameter": lambda model: setattr(norm_in(model), "weight", nn.Parameter(torch.arange(6.0))),
    "parametrization": lambda model: nn.utils.parametrize.register_parametrization(norm_in(model), "weight", nn.Tanh()),
    "mode": lambda model: model.train(),
    "hook": lambda model: norm_in(model).register_forward_hook(lambda *call: call[2] + 1),
    "hook on the last": lambda model: [*model.modules()][-1].register_forward_pre_hook(lambda _, args: args[0] - 1),
    "forward": lambda model: setattr(norm_in(model), "forward", torch.sin),
    "forward of the last": lambda model: setattr([*model.modules()][-1], "forward", torch.sin),
    "class of the last": lambda model: setattr([*model.modules()][-1], "__class__", nn.Tanh),
    "children": lambda model: model._modules.update(dict.fromkeys([*model._modules][-1:], nn.Tanh().eval())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_follows_a_change_of_the_model(pair, change):
    for model in pair:
        CHANGES[change](model)
    assert_alike(*pair, torch.randn(SHAPE))


def test_follows_patches_of_classes_and_functions(pair, monkeypatch):
    ours, theirs = pair
    x = torch.randn(SHAPE)
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: x.cos())
    assert_alike(ours, theirs, x)
    for model in pair:
        monkeypatch.setattr(type(norm_in(model)), "forward", lambda self, x: x.sin())
    assert_alike(ours, theirs, x)


def test_follows_a_global_hook(pair):
    with nn.modules.module.register_module_forward_hook(lambda *call: call[2] + 1):
        assert_alike(*pair, torch.randn(SHAPE))


def test_follows_the_dtype_of_the_weight():
    ours, theirs = PAIRS["by hand"]()
    x = torch.randn(SHAPE).bfloat16()
    with torch.no_grad():
        assert_alike(ours, theirs, x)
        assert_alike(ours.bfloat16(), theirs.bfloat16(), x)


def test_follows_the_input(pair):
    ours, theirs = pair
    x = torch.randn(SHAPE)
    for other in (
        x.contiguous(memory_format=torch.channels_last),
        x.transpose(2, 3)[..., :1].expand(2, 6, 6, 6),
        x[:0],
    ):
        assert_alike(ours, theirs, other)
    for wrong in (torch.randn(2, 5, 5, 5), x.to_sparse(), "text"):
        with pytest.raises((ValueError, RuntimeError, TypeError, AttributeError)):
            ours(wrong)


def test_gradients_and_transforms_take_the_long_way(pair):
    ours, theirs = pair
    x = torch.randn(SHAPE)
    with torch.enable_grad():
        assert ours(x).grad_fn is not None
    torch.testing.assert_close(jvp(ours, (x,), (x,)), jvp(theirs, (x,), (x,)))
    doubled = {name: 2 * tensor for name, tensor in ours.named_parameters()}
    torch.testing.assert_close(functional_call(ours, doubled, x), functional_call(theirs, doubled, x))
    torch.testing.assert_close(torch.jit.trace(ours, x, check_trace=False)(2 * x), theirs(2 * x))


@pytest.mark.parametrize(
    "context",
    [TorchFunctionMode, lambda: FlopCounterMode(display=False), lambda: torch.autocast("cpu"), torch.enable_grad],
)
def test_steps_aside_for_watchers(context, monkeypatch):
    monkeypatch.setattr(TorchFunctionMode, "__torch_function__", lambda _, f, __, a=(), k=None: f(*a, **k or {}))
    layer, x = normkit.LayerNorm(6), torch.randn(SHAPE)
    with torch.no_grad():
        layer(x), layer(x)
        assert layer._shortcut.take(layer, (x,), {}) is not None
        with context():
            assert layer._shortcut.take(layer, (x,), {}) is None
        with normkit.backend("reference"):
            assert layer._shortcut.take(layer, (x,), {}) is None


def test_statistics_are_updated_by_every_call_in_training(pair):
    ours, theirs = (model.train() for model in pair)
    assert_alike(ours, theirs, torch.randn(SHAPE))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def step(model, x, **keywords):
    """The output and all gradients."""
    outputs = model(x, **keywords)
    y = sum(outputs) if isinstance(outputs, tuple) else outputs
    leaves = [t for t in (x, *model.parameters(), *keywords.values()) if getattr(t, "requires_grad", False)]
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


@torch.enable_grad()
def test_training_takes_it_and_follows_what_needs_a_gradient(pair):
    ours, theirs = (model.train() for model in pair)
    for needs_dx, needs_dweight in ((True, True), (False, True), (True, False)):
        for model in pair:
            norm_in(model).weight.requires_grad_(needs_dweight)
        for _ in range(34):
            x = torch.randn(SHAPE, requires_grad=needs_dx)
            torch.testing.assert_close(step(ours, x), step(theirs, x), rtol=1e-4, atol=1e-4)
        if needs_dx and needs_dweight:
            assert not enters_engine(lambda x=x: (ours(x), theirs(x)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@torch.enable_grad()
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_updates_the_statistics_once(use_reentrant):
    layer, x = normkit.BatchNorm2d(6), torch.randn(SHAPE, requires_grad=True)
    for _ in range(3):
        layer(x)
    for _ in range(40):
        checkpoint(layer, x, use_reentrant=use_reentrant).square().sum().backward()
    assert layer.num_batches_tracked == 43


@pytest.mark.usefixtures("like_a_gpu")
def test_follows_the_dtypes_that_autocast_widens_on_a_gpu(monkeypatch):
    monkeypatch.setattr(autocast, "_widens", lambda *_: True)
    layer, x = normkit.GroupNorm(2, 6), torch.randn(SHAPE)
    with torch.autocast("cpu"):
        assert {layer(each).dtype for each in (x, x, x, x.bfloat16())} == {torch.float32}


def test_follows_a_momentum_that_is_a_tensor():
    layer, x = normkit.BatchNorm2d(6, momentum=torch.tensor(0.0)), torch.randn(SHAPE)
    for _ in range(3):
        layer(x)
    layer.momentum.fill_(1)
    layer(x)
    torch.testing.assert_close(layer.running_mean, x.mean((0, 2, 3)))


def test_follows_the_rank_where_the_axis_counts_from_the_front():
    layer = normkit.L2Norm(dim=1, clamp=True)
    for shape in (4, 6), (2, 6, 6):
        assert_alike(layer, F.normalize, torch.randn(shape))


def test_synchronizes_with_ranks_that_join_later(monkeypatch):
    layer, x, asked = normkit.SyncBatchNorm(6), torch.randn(SHAPE), []
    for _ in range(3):
        layer(x)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: asked.append(True))
    layer(x)
    assert asked


def test_is_gone_with_a_folded_norm():
    model, x = nn.Sequential(nn.Conv2d(6, 6, 1), normkit.BatchNorm2d(6)).eval(), torch.randn(SHAPE)
    for _ in range(3):
        model(x)
    assert normkit.fold(model, (x,)).changed and "_shortcut" not in vars(model[1])


def test_follows_the_keywords():
    x, other, act = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE), nn.LeakyReLU(0.1)
    layer = normkit.LayerNorm(6)

    def assert_follows(**keywords):
        for _ in range(34):
            torch.testing.assert_close(step(layer, x, **keywords), step(copy.deepcopy(layer), x, **keywords))
        assert not enters_engine(lambda: layer(x, **keywords))

    assert_follows(residual=other)
    assert_follows(residual=other.clone().requires_grad_())
    assert_follows(residual=None)
    assert_follows(skip=other, act=act)
    act.negative_slope = 0.5
    assert_follows(skip=other, act=act)
    assert_follows(skip=other, act="relu")


def test_a_step_in_place_after_the_norm_is_not_lost():
    model = NormWithActivation().eval()
    model.act = nn.ELU(inplace=True)
    theirs = copy.deepcopy(model)
    normkit.accelerate(model)
    with torch.no_grad():
        assert_alike(model, theirs, torch.randn(SHAPE))


def test_is_not_saved_and_keeps_nothing_alive(pair):
    model, file = copy.deepcopy(pair[0]), io.BytesIO()
    x = torch.randn(SHAPE)
    outputs = [model(x) for _ in range(4)]
    torch.save(model, file)
    assert Shortcut.__name__.encode() not in file.getvalue()
    held = [*map(weakref.ref, (norm_in(model).weight, x, *outputs))]
    gc.disable()
    try:
        del model, x, outputs
        assert all(reference() is None for reference in held)
    finally:
        gc.enable()
