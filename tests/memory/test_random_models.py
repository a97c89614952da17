"""Small random models give torch's gradients under `save_memory`, or torch's error."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.memory.support import Net, step, twins


def hooked(a):
    if a.grad_fn is not None:  # asked first, since torch crashes if a view's node is renewed inside `register_hook`
        a.register_hook(lambda gradient: gradient if gradient is None else gradient / 2)
    return a


def planes_as_groups(a):
    """For the long run, which would meet the two ways in which `docs/memory.md` says that Instance Norm differs."""
    return F.group_norm(a.float(), a.shape[1])


def random_program(seed, instance_norm, self, x):
    """Norms, activations, products, views, hooks, unused results and writes, seen or not, on any earlier tensor."""
    draw, tensors = random.Random(seed), [x]
    steps = [
        *[lambda a, b: self.norm(a), lambda a, b: instance_norm(a), lambda a, b: F.layer_norm(a, (12,))] * 2,
        *[lambda a, b: self.first(a), lambda a, b: F.silu(a), lambda a, b: a + b, lambda a, b: a * b.tanh()] * 2,
        lambda a, b: self.bare(a.flatten(2)).view(a.shape),
        lambda a, b: F.group_norm(a.float(), 4),
        lambda a, b: F.rms_norm(a, (12,)),
        lambda a, b: self.linear(a.flatten(2)).view(a.shape),
        lambda a, b: F.dropout(a, 0.3),
        lambda a, b: F.max_pool2d(a, 3, 1, 1),
        lambda a, b: a.transpose(2, 3),
        lambda a, b: hooked(a),
        lambda a, b: (setattr(self, "logged", b.std()), a)[1],
        lambda a, b: a.relu_(),
        lambda a, b: F.silu(a, inplace=True),
        lambda a, b: F.dropout(a, 0.3, inplace=True),
        lambda a, b: a.add_(b.clone()),
        lambda a, b: (a[:, :3].mul_(2), a)[1],
        lambda a, b: (a.detach().mul_(2), a)[1],
        lambda a, b: (a.data.mul_(2), a)[1],
        lambda a, b: (a.detach().numpy().__imul__(2) if a.itemsize == 4 else None, a)[1],
        lambda a, b: (torch.neg(b.detach().to(a.dtype, copy=True), out=a.detach()), a)[1],
    ]
    for _ in range(10):
        tensors.append(draw.choice(steps)(draw.choice(tensors[-2:]), draw.choice(tensors)))
    return tensors[-1] + draw.choice(tensors)


@pytest.mark.parametrize(
    "seeds, instance_norm",
    [(range(250), F.instance_norm), pytest.param(range(250, 4000), planes_as_groups, marks=pytest.mark.heavy)],
    ids=["short", "long"],
)
def test_random_models(seeds, instance_norm):
    x, outcomes = torch.randn(4, 16, 12, 12), []
    for seed in seeds:
        parts = {"norm": nn.BatchNorm2d(16), "bare": nn.BatchNorm1d(16, affine=False), "linear": nn.Linear(144, 144)}
        plain, saving = twins(Net(functools.partial(random_program, seed, instance_norm), **parts))
        around = functools.partial(torch.autocast, "cpu", enabled=seed % 3 == 0)
        try:
            expected = step(plain, x, around)
        except RuntimeError as error:
            assert "inplace operation" in str(error), f"seed {seed}"
            with pytest.raises(RuntimeError, match="inplace operation"):
                step(saving, x, around)
            outcomes.append("error")
        else:
            size = max(tensor.abs().max() for tensor in expected[1:] if tensor is not None)
            for old, new in zip(expected, step(saving, x, around), strict=True):
                # Instance Norm adds up a transposed gradient in another order.
                assert old is new or (old - new).abs().max() <= 1e-6 * size, f"seed {seed}"
            outcomes.append("same")
    assert min(outcomes.count("error"), outcomes.count("same")) > len(seeds) / 5
