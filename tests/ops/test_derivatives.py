import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jvp, stack_module_state, vmap

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import assert_near, on_cpu_backends

MASK = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])

# Functions of x, (2, 4, 5), and a weight, (4).
PAIRS = {
    "layer": (lambda x, w: F.layer_norm(x.mT, 4, w), lambda x, w: formulas.layer_norm(x.mT, w)),
    "rms+residual": (
        lambda x, w: torch.mul(*F.rms_norm(x.mT, 4, w, 1e-5, residual=x.mT.sin())),
        lambda x, w: formulas.rms_norm(x.mT + x.mT.sin(), w) * (x.mT + x.mT.sin()),
    ),
    "batch+skip+silu": (
        lambda x, w: F.batch_norm(x.sin(), None, None, w, w, True, act="silu", skip=x),
        lambda x, w: formulas.batch_norm(x.sin(), w, w, x, act="silu"),
    ),
    "instance+skip": (
        lambda x, w: F.instance_norm(x, weight=w, skip=x),
        lambda x, w: formulas.instance_norm(x, w, skip=x),
    ),
    "group+mask+gelu": (
        lambda x, w: F.group_norm(x, 2, w, act="gelu", mask=MASK.to(x.device)),
        lambda x, w: formulas.group_norm(x, 2, w, mask=MASK, act="gelu"),
    ),
    "group": (lambda x, w: F.group_norm(x, 2, w, w), lambda x, w: formulas.group_norm(x, 2, w, w)),
    "eval batch": (
        lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
        lambda x, w: formulas.eval_batch_norm(x, w.detach(), w.detach().exp(), w, w),
    ),
    "switchable": (
        lambda x, w: F.switchable_norm(x, w[:3], w[1:], training=True),
        lambda x, w: formulas.switchable_norm(x, w[:3], w[1:]),
    ),
    "batch-instance": (
        lambda x, w: F.batch_instance_norm(x, w.sigmoid(), training=True),
        lambda x, w: formulas.batch_instance_norm(x, w.sigmoid()),
    ),
    "adain": (
        lambda x, w: F.adaptive_instance_norm(x, x.sin() * w[:, None]),
        lambda x, w: formulas.adaptive_instance_norm(x, x.sin() * w[:, None]),
    ),
}
ACROSS = {
    "lrn": (
        lambda x, w: F.local_response_norm(x * w[0], 3, 1.0),
        lambda x, w: formulas.local_response_norm(x * w[0], 3, 1.0),
    ),
    "channel": (F.channel_norm, formulas.channel_norm),
}
each_pair = pytest.mark.parametrize("ours, exact", (PAIRS | ACROSS).values(), ids=PAIRS | ACROSS)


@pytest.fixture
def inputs():
    return torch.randn(2, 4, 5), torch.randn(4)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def check_three_orders(ours, exact, inputs, device):
    def derivatives(function, *leaves):
        value, found = function(*[leaf.requires_grad_() for leaf in leaves]), []
        for _ in range(3):
            gradients = torch.autograd.grad(
                (value.flatten() + torch.arange(value.numel()).to(value)).sin().sum(), leaves, create_graph=True
            )
            value = torch.cat([gradient.flatten() for gradient in gradients])
            value = value / value.detach().abs().max()
            found.append(value)
        return found

    expected = derivatives(exact, *[tensor.double() for tensor in inputs])
    for pair in zip(derivatives(ours, *[tensor.to(device) for tensor in inputs]), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("ours, exact", PAIRS.values(), ids=PAIRS)
def test_three_orders(device, ours, exact, inputs):
    check_three_orders(ours, exact, inputs, device)


@pytest.mark.parametrize("ours, exact", ACROSS.values(), ids=ACROSS)
@on_cpu_backends
def test_three_orders_across_channels(ours, exact, inputs):
    check_three_orders(ours, exact, inputs, "cpu")


@each_pair
@on_cpu_backends
def test_gradient_penalty(ours, exact, inputs):
    def penalty_gradient(function, x, w):
        (slope,) = torch.autograd.grad(
            function(x.requires_grad_(), w.requires_grad_()).sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), w)[0]

    expected = penalty_gradient(exact, *[tensor.double() for tensor in inputs])
    assert_same(penalty_gradient(ours, *inputs), expected)


TRANSFORMS = {
    "vmap of grad": lambda f, x: vmap(grad(lambda x: f(x).sin().sum()))(torch.stack([x, x.cos()])),
    "jvp of jvp": lambda f, x: jvp(lambda x: jvp(f, (x,), (x.cos(),))[1], (x,), (x.sin(),))[1],
    "jacfwd of jacfwd": lambda f, x: jacfwd(jacfwd(lambda x: f(x).sin().sum()))(x),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@each_pair
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(ours, exact, transform, inputs):
    x, w = inputs
    assert_same(transform(lambda x: ours(x, w), x), transform(lambda x: exact(x, w.double()), x.double()))


def test_dual_numbers(inputs):
    x, _ = inputs
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(F.layer_norm(forward_ad.make_dual(x, x.cos()), 5)).tangent
    assert_same(tangent, jvp(formulas.layer_norm, (x.double(),), (x.double().cos(),))[1])


def test_an_ensemble_under_vmap_updates_each_members_statistics():
    members, x = [normkit.BatchNorm1d(3) for _ in range(2)], torch.randn(2, 8, 3)
    state = stack_module_state(members)
    y = vmap(lambda state, x: functional_call(members[0], state, x))(state, x)
    assert_near(y, torch.stack([formulas.batch_norm(batch) for batch in x.double()]))
    assert_near(state[1]["running_mean"], x.double().mean(1) / 10)
