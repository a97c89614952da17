"""What `save_memory` does about weights under autocast, dropout and pooling, and about habits that once broke it."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import normkit
from normkit.memory import storage
from tests.memory.support import UNIT, Net, assert_same, held_bytes, step, twins

AUTOCAST = functools.partial(torch.autocast, "cpu")


def perceptron():
    return nn.Sequential(*[layer for _ in range(4) for layer in (nn.LayerNorm(256), nn.Linear(256, 256))])


@pytest.mark.parametrize("frozen", [False, True])
def test_no_copy_of_a_weight_is_held_even_inside_autocast(frozen):
    (plain, saving), x = twins(perceptron().requires_grad_(not frozen)), torch.randn(4, 256, requires_grad=True)
    assert_same(step(plain, x, AUTOCAST), step(saving, x, AUTOCAST))
    with AUTOCAST():
        assert held_bytes(lambda: saving(x)) < 2 * 256 * 256 < held_bytes(lambda: plain(x)) / 4


def test_a_weight_that_is_used_twice_adds_its_gradients_as_under_autocast():
    linear = nn.Linear(128, 128)
    (plain, saving), x = twins(nn.Sequential(linear, nn.Tanh(), linear, nn.Tanh(), linear)), torch.randn(8, 128)
    assert_same(step(plain, x, AUTOCAST), step(saving, x, AUTOCAST))


def test_an_optimizer_may_step_before_backward_under_autocast():
    found = []
    for model in twins(nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))):
        x = torch.ones(8, 128, requires_grad=True)
        with AUTOCAST():
            loss = model(x).float().square().sum()
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.SGD(model.parameters(), 1.0).step()
        found += torch.autograd.grad(loss, x)
    assert torch.equal(*found)


@pytest.mark.parametrize("change", [lambda weight: weight.detach().mul_(2), lambda weight: weight.data.mul_(2)])
def test_any_other_change_of_a_weight_before_backward_raises(change):
    _, saving = twins(perceptron())
    with AUTOCAST():
        loss = saving(torch.randn(4, 256)).sum()
    change(saving[3].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_adapters_keep_their_shared_input_and_a_bit_for_each_value():
    def body(self, x):
        return sum(adapter(F.dropout(y, 0.1)) for y in [self.norm(x)] for adapter in self.adapters)

    adapters = nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(3))
    (plain, saving), x = twins(Net(body, norm=nn.BatchNorm2d(16), adapters=adapters)), torch.randn(8, 16, 12, 12)
    assert_same(step(plain, x), step(saving, x))
    assert held_bytes(lambda: plain(x)) - held_bytes(lambda: saving(x)) > 5.8 * UNIT


def test_pooling_keeps_narrow_indices():
    (plain, saving), x = twins(Net(lambda self, x: F.max_pool2d(x, 3, 1, 1))), torch.randn(8, 16, 12, 12)
    assert_same(step(plain, x), step(saving, x))
    assert held_bytes(lambda: plain(x)) - held_bytes(lambda: saving(x)) == pytest.approx(1.5 * UNIT, rel=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_checkpoints(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], checkpoint(self[0], x, use_reentrant=reentrant), use_reentrant=reentrant)

    (plain, saving), x = twins(Checkpointed(perceptron(), perceptron().append(nn.Dropout()))), torch.randn(64, 256)
    assert_same(step(plain, x, AUTOCAST), step(saving, x, AUTOCAST))


def test_a_loop_over_frames_looks_up_each_once(monkeypatch):
    class Recurrent(nn.Linear):
        def forward(self, x):
            state = torch.zeros(4, 8)
            for frame in super().forward(x).unbind(0):
                state = (frame * state.sigmoid() + state).tanh()
            return state

    def count_layouts(frames):
        made.clear()
        saving(torch.randn(frames, 4, 8)).sum().backward()
        return len(made)

    made, of, (_, saving) = [], storage.Layout.of, twins(Recurrent(8, 8))
    monkeypatch.setattr(storage.Layout, "of", lambda tensor: made.append(None) or of(tensor))
    assert count_layouts(400) <= 4.1 * count_layouts(100)


def test_backward_in_inference_mode():
    found = []
    for model in twins(perceptron()):
        loss = model(torch.ones(8, 256).cumsum(1)).square().sum()
        with torch.inference_mode():
            found.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_same(*found)


def test_compiled_autograd():
    models = twins(perceptron())
    with torch._dynamo.config.patch(compiled_autograd=True):
        for model in models:
            torch.compile(lambda loss: loss.backward(), backend="eager")(model(torch.ones(8, 256).cumsum(1)).sum())
    torch.compiler.reset()
    torch.testing.assert_close(*[model[3].weight.grad for model in models])


def test_a_write_through_dlpack_is_noticed():
    def body(self, x):
        y = self.norm(x)
        from_dlpack(to_dlpack(y.detach())).clamp_(-0.5, 0.5)
        return y

    (plain, saving), x = twins(Net(body)), torch.randn(8, 16, 12, 12)
    assert_same(step(plain, x), step(saving, x))


def test_an_interrupted_call_does_not_keep_the_model():
    def interrupt(self, x):
        raise KeyboardInterrupt

    model = Net(interrupt)
    normkit.save_memory(model)
    with pytest.raises(KeyboardInterrupt):
        model(torch.randn(8, 16, 12, 12))
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None
    twins(perceptron())[1](torch.randn(2, 256))  # which clears the recorder away
    assert not torch.overrides._get_current_function_mode_stack()
