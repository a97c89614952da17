import contextlib
import copy

import torch
from torch import nn

import normkit
from normkit.memory.peak import peak_bytes
from normkit.memory.values import Rebuilt, Slot

SHAPE = (8, 16, 12, 12)
UNIT = 4 * 8 * 16 * 12 * 12  # the bytes of one activation


class Net(nn.Module):
    """`body(self, x)` between two convolutions. The second saves what the body gives."""

    def __init__(self, body, **parts):
        super().__init__()
        self.first, self.last, self.body = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 2, 1), body
        for name, part in (parts or {"norm": nn.BatchNorm2d(16)}).items():
            setattr(self, name, part)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 0.1, 0.5)

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


def twins(model):
    saving = copy.deepcopy(model)
    normkit.save_memory(saving)
    return model, saving


def rebuilds_its_input(output):
    """Whether the convolution that gave `output` does."""
    saved = output.grad_fn._raw_saved_input.data
    return isinstance(saved, Slot) and isinstance(saved.source.value, Rebuilt)


def held_bytes(forward):
    """What is still allocated when `forward` has returned."""
    marker, results = 2**26, []
    return peak_bytes(lambda: (results.append(forward()), torch.empty(marker // 4)), torch.device("cpu")) - marker


def step(model, x, around=contextlib.nullcontext):
    """The output, the gradients and the buffers."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_(x.is_floating_point())
    with around():
        y = model(x)
    y.float().square().sum().backward()
    return [y, x.grad, *[parameter.grad for parameter in model.parameters()], *model.buffers()]


def assert_same(expected, found):
    for index, (old, new) in enumerate(zip(expected, found, strict=True)):
        assert (old is None and new is None) or torch.equal(old, new), f"result {index} differs"


def units_saved(model, x=None, around=contextlib.nullcontext):
    """Checks that `save_memory` changes no bit of a step, and counts the activations that are no longer held."""
    x, (plain, saving) = torch.randn(SHAPE) if x is None else x, twins(model)
    assert_same(step(plain, x, around), step(saving, x, around))
    with around():
        before, after = (held_bytes(lambda twin=twin: twin(x)) for twin in (plain, saving))
    return round((before - after) / UNIT * 2) / 2
