import collections
import types

import numpy as np
import pytest
import torch
from torch import nn

import normkit
from normkit import state


class Cache:
    def __init__(self):
        self.layers = [types.SimpleNamespace(keys=torch.zeros(1))]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.steps, self.histogram = nn.Linear(3, 3), torch.zeros(()), np.zeros(2)
        self.frames, self.counts, self.nested = collections.deque(maxlen=2), collections.Counter(a=1), {"seen": [[]]}
        self.cache, self.generator = Cache(), torch.Generator()

    def forward(self, x):
        self.linear.weight.data.clamp_(-0.01, 0.01)
        self.linear.bias.data = self.linear.bias.data * 2
        self.steps += 1
        self.histogram += 1
        self.counts["a"] += 1
        self.frames.append(x)
        self.nested["seen"][0].append(x)
        self.cache.layers[0].keys = x
        self.linear(x + torch.randn(3, generator=self.generator)).sum().backward()

    def summary(self):
        tensors = *self.parameters(), self.linear.bias.grad, self.steps, self.cache.layers, self.generator.get_state()
        return repr((tensors, self.linear.weight.grad, self.histogram, self.frames, self.counts, self.nested))


def test_a_trial_run_leaves_no_trace():
    model = Restless()
    model.linear.bias.grad = torch.ones(3)
    before = model.summary()
    with state.untouched(model):
        model(torch.ones(3))
        assert model.summary() != before
    assert model.summary() == before


def test_a_change_to_a_tensor_too_large_to_copy_is_reported(monkeypatch):
    monkeypatch.setattr(state, "_MOST_BYTES_COPIED", 20)
    model = Restless()
    with pytest.raises(normkit.ArgumentError, match=r"shape \(3, 3\) in place"), state.untouched(model):
        model(torch.ones(3))


def test_an_example_may_hold_a_cache_with_a_history():
    class Appending(nn.LayerNorm):
        def forward(self, x, cache):
            cache.layers[0].keys = cache.layers[0].keys.add_(1) * 2
            return super().forward(x) + cache.layers[0].keys

    cache, source = Cache(), torch.ones(1, requires_grad=True)
    keys = cache.layers[0].keys = source * 3
    state.Example.of((torch.zeros(3), cache)).run(Appending(3)).sum().backward()
    assert cache.layers[0].keys is keys and keys.item() == 3 and source.grad is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_part_is_untouched_too():
    model = nn.Sequential(torch.jit.script(nn.BatchNorm1d(3)))
    mean = model[0].running_mean
    with state.untouched(model):
        model(torch.randn(4, 3) + 1)
        model.eval()
    assert model[0].training and model[0].running_mean is mean and not mean.any()
