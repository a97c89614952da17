"""What is rebuilt, and that it is rebuilt to the bit."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from normkit.memory import storage, values
from normkit.memory.peak import peak_bytes
from tests.memory.models import Residual, VolumeUNet
from tests.memory.support import SHAPE, UNIT, Net, assert_same, rebuilds_its_input, step, twins, units_saved

AUTOCAST = functools.partial(torch.autocast, "cpu", torch.bfloat16)
CPU = torch.device("cpu")


def channels_last():
    return torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)


class LlamaNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(12))

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(16),
    "batch without parameters": lambda: nn.BatchNorm2d(16, affine=False),
    "batch in eval": lambda: nn.BatchNorm2d(16).eval(),
    "instance": lambda: nn.InstanceNorm2d(16, affine=True, track_running_stats=True),
    "instance in eval": lambda: nn.InstanceNorm2d(16, track_running_stats=True).eval(),
    "group": lambda: nn.GroupNorm(4, 16),
    "group without parameters": lambda: nn.GroupNorm(4, 16, affine=False),
    "layer": lambda: nn.LayerNorm(12),
    "rms": lambda: nn.RMSNorm(12),
    "rms without a weight": lambda: nn.RMSNorm(12, elementwise_affine=False),
    "by hand": LlamaNorm,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("layout", [lambda: torch.randn(SHAPE), channels_last], ids=["planar", "last"])
def test_torchs_norms(name, layout):
    model = Net(lambda self, x: F.leaky_relu(self.norm(x), 0.1, inplace=True), norm=NORMS[name]())
    assert units_saved(model, layout()) >= 1


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_under_autocast(name):
    assert units_saved(Net(lambda self, x: F.silu(self.norm(x)), norm=NORMS[name]()), around=AUTOCAST) >= 1


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(name, dtype):
    model = Net(lambda self, x: self.norm(x).relu(), norm=NORMS[name]()).to(dtype)
    assert units_saved(model, torch.randn(SHAPE, dtype=dtype)) == dtype.itemsize / 4


OURS = {
    "batch": (lambda: normkit.BatchNorm2d(16), lambda self, x: self.norm(x, act="relu")),
    "batch in eval": (lambda: normkit.BatchNorm2d(16).eval(), lambda self, x: self.norm(x, act="relu")),
    "skip": (lambda: normkit.BatchNorm2d(16), lambda self, x: self.norm(x * x, act="relu", skip=self.norm(x))),
    "mask": (lambda: normkit.BatchNorm2d(16), lambda self, x: self.norm(x, mask=x.detach()[:, 0] > -1)),
    "instance": (lambda: normkit.InstanceNorm2d(16, affine=True), lambda self, x: self.norm(x).relu_()),
    "group": (lambda: normkit.GroupNorm(4, 16), lambda self, x: self.norm(x, scale=x.mean((2, 3), keepdim=True))),
    "layer": (lambda: normkit.LayerNorm(12), lambda self, x: self.norm(x)),
    "residual": (lambda: normkit.LayerNorm(12), lambda self, x: self.norm(x, residual=x.roll(1))[0]),
}


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("backend", ["cpu", "native"])
def test_our_norms(name, backend):
    norm, body = OURS[name]
    with normkit.backend(backend):
        assert units_saved(Net(body, norm=norm())) >= (backend == "cpu" or name != "mask")


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_a_tensor_that_is_itself_rebuilt(name):
    model = Net(lambda self, x: self.second(self.norm(x).relu()), norm=nn.BatchNorm2d(16), second=NORMS[name]())
    assert units_saved(model) >= 2


def test_torchs_group_norm_of_channels_last_input():
    with normkit.backend("native"):
        assert units_saved(Net(lambda self, x: self.norm(x), norm=normkit.GroupNorm(4, 16)), channels_last()) == 1


def test_a_pooling_rule():
    assert units_saved(Net(lambda self, x: self.norm(x), norm=normkit.SwitchableNorm2d(16))) == 1


@pytest.mark.gpu
def test_on_triton(fused_device):
    model = Net(lambda self, x: self.norm(x, act="relu"), norm=normkit.BatchNorm2d(16)).to(fused_device)
    plain, saving = twins(model)
    x = torch.randn(2, 16, 8, 8, device=fused_device)
    assert_same(step(plain, x), step(saving, x))
    assert rebuilds_its_input(saving(x))


AFTER_THE_NORM = {
    "nothing": (lambda y: y, 1),
    "a module": (nn.ReLU(), 1),
    "a method in place": (torch.Tensor.relu_, 1),
    "relu6 in place": (nn.ReLU6(inplace=True), 2),
    "silu in place": (nn.SiLU(inplace=True), 2),
    "gelu": (nn.GELU("tanh"), 2),
    "elu in place": (nn.ELU(0.5, inplace=True), 1),
    "swish by hand": (lambda y: y * y.sigmoid(), 3),
    "a gate": (lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(), 2),
    "a view": (lambda y: y.transpose(2, 3), 1),
    "a part": (lambda y: y[4:], 1),
    "a copy": (lambda y: y.transpose(2, 3).contiguous(), 1),
    "a concatenation": (lambda y: torch.cat([y[:, 8:], y[:, :8].relu()], dim=1), 1.5),
    "a sum with itself": (lambda y: y.add_(y, alpha=2), 0),
    "dropout": (nn.Dropout(0.5), 2),
    "something unknown": (lambda y: y.cumsum(1), 0),
}


@pytest.mark.parametrize("name", AFTER_THE_NORM)
def test_what_follows_the_norm(name):
    after, units = AFTER_THE_NORM[name]
    assert units_saved(Net(lambda self, x: after(self.norm(x)))) == units


def test_the_copies_that_a_linear_layer_makes():
    def body(self, x):
        return self.linear(self.norm(x).transpose(2, 3))

    assert units_saved(Net(body, norm=nn.BatchNorm2d(16), linear=nn.Linear(12, 12))) == 1
    wide = Net(lambda self, x: self.norm(x.float()), norm=nn.LayerNorm(12))
    assert units_saved(wide, around=AUTOCAST) == 0.5


def test_a_long_run_of_residual_blocks_is_rebuilt_once_and_in_pieces(monkeypatch):
    blocks, x = 70, torch.randn(SHAPE)
    model = nn.Sequential(*[Residual() for _ in range(blocks)])
    assert units_saved(model) >= blocks * (1 - 1 / storage.LONGEST_CHAIN) - 1
    plain_loss = model(x).sum()
    plain_loss.backward(retain_graph=True)
    scratch = peak_bytes(lambda: plain_loss.backward(retain_graph=True), CPU)  # torch's, which varies with the threads
    normkit.save_memory(model)
    fetched, fetch = [], values.Rebuilt.fetch
    monkeypatch.setattr(values.Rebuilt, "fetch", lambda self: (self.pinned or fetched.append(self), fetch(self))[1])
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    assert len(fetched) == len(set(fetched)) > 2 * blocks
    assert peak_bytes(lambda: loss.backward(retain_graph=True), CPU) - scratch < (storage.LONGEST_CHAIN + 2) * UNIT


def test_a_long_run_of_activations_does_not_overflow_the_stack():
    assert units_saved(Net(lambda self, x: functools.reduce(lambda y, _: y + 1, range(1500), self.norm(x)))) >= 0


def test_a_unet_for_volumes():
    plain, saving = twins(VolumeUNet((8, 16)))
    x = torch.randn(2, 1, 16, 16, 16)
    assert_same(step(plain, x), step(saving, x))
    before, after = (peak_bytes(functools.partial(step, twin, x), CPU) for twin in (plain, saving))
    assert after < 0.85 * before


def test_nothing_waits_for_the_device():
    """Meta tensors have no values, so anything that reads one on the host raises."""
    model = Net(lambda self, x: self.b(self.a(x).relu()).relu(), a=nn.BatchNorm2d(16), b=nn.GroupNorm(4, 16))
    normkit.save_memory(model.to("meta"))
    y = model(torch.empty(SHAPE, device="meta"))
    assert rebuilds_its_input(y)
    y.sum().backward()
    assert model.last.weight.grad.shape == model.last.weight.shape
