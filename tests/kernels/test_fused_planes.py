"""`scale`, `shift` and a PReLU in the norms of (N, C, *) input, and what a norm on fixed statistics keeps."""

from functools import partial

import pytest
import torch

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import LAYOUTS, assert_matches, assert_near, padding_mask, prelu_with, saved_by

MEAN, VARIANCE = torch.linspace(-1, 1, 6), torch.linspace(0.5, 2, 6)
GATES = torch.tensor([0.3, -0.2, 0.5])

NORMS = {
    "group": (lambda x, **rest: F.group_norm(x, 2, **rest), partial(formulas.group_norm, groups=2)),
    "instance": (F.instance_norm, formulas.instance_norm),
    "batch": (lambda x, **rest: F.batch_norm(x, None, None, training=True, **rest), formulas.batch_norm),
    "eval": (
        lambda x, **rest: F.batch_norm(x, MEAN.to(x.device), VARIANCE.to(x.device), **rest),
        partial(formulas.eval_batch_norm, mean=MEAN.double(), variance=VARIANCE.double()),
    ),
    "switchable": (
        lambda x, **rest: F.switchable_norm(x, *[GATES.to(x.device)] * 2, training=True, **rest),
        partial(formulas.switchable_norm, mean_weight=GATES.double(), var_weight=GATES.double()),
    ),
}
CHANNEL_NORMS = {
    "channel": (F.channel_norm, formulas.channel_norm),
    "channel rms": (
        partial(F.channel_norm, centred=False),
        lambda x, **rest: formulas.finish(formulas.divided(x, "rms", 1), **rest),
    ),
}
each_layout = pytest.mark.parametrize("layout", ["planar", "interleaved"])


def check(pair, shape, layout, device="cpu", dtype=torch.float32, act=None, mask=None, **shapes):
    function, formula = pair
    tensors = {
        name: torch.randn(size).to(dtype) for name, size in {"weight": shape[1], "bias": shape[1], **shapes}.items()
    }
    tensors |= {"x": LAYOUTS[layout](torch.randn(shape).to(dtype) + 1), "mask": mask}

    def ours(x, prelu=None, **rest):
        return function(x, act=act if prelu is None else prelu_with(prelu), **rest)

    def exact(x, weight, bias, mask=None, **rest):
        y = formulas.modulated(
            formula(x, weight=weight, bias=bias, **{} if mask is None else {"mask": mask}), act=act, **rest
        )
        return y if mask is None else y * mask.unsqueeze(1)

    return assert_matches(ours, exact, tensors, device)


@each_layout
@pytest.mark.parametrize("name", NORMS)
def test_scale_and_shift_for_each_sample(device, name, layout):
    shape, planes = (3, 6, 5, 7), (3, 6, 1, 1)
    check(NORMS[name], shape, layout, device, act="silu", scale=planes, shift=planes, skip=shape)


@each_layout
@pytest.mark.parametrize("name", ["group", "batch"])
def test_half_precision_behind_a_mask(careful_device, name, layout):
    shape, planes = (3, 6, 40), (3, 6, 1)
    check(
        NORMS[name], shape, layout, careful_device, torch.bfloat16, mask=padding_mask(shape), scale=planes, shift=planes
    )


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("scale, shift", [((6, 1, 1), ()), ((3, 1, 1, 1), (1, 6, 1, 1)), ((3, 6, 5, 7), (7,))], ids=str)
def test_modulation_of_any_shape(fused_device, name, scale, shift):
    check(NORMS[name], (3, 6, 5, 7), "planar", fused_device, act="silu", scale=scale, shift=shift, skip=(3, 6, 5, 7))


@each_layout
@pytest.mark.parametrize("name", ["group", "batch", "switchable"])
@pytest.mark.parametrize("slopes", [1, 6])
def test_prelu(careful_device, name, layout, slopes):
    check(NORMS[name], (3, 6, 35), layout, careful_device, prelu=(slopes,), skip=(3, 6, 35))


@each_layout
@pytest.mark.parametrize("count, shape", [(3, (1, 6, 20000)), (4, (5, 6, 4000))], ids=str)
def test_planes_divided_among_workers(threads, layout, count, shape):
    threads(count)
    planes = shape[0], 6, 1
    check(NORMS["group"], shape, layout, act="silu", scale=planes, shift=planes, skip=shape)
    check(NORMS["group"], shape, layout, prelu=(6,), skip=shape)


@each_layout
@pytest.mark.parametrize("name", CHANNEL_NORMS)
@pytest.mark.parametrize("count, shape", [(1, (3, 6)), (1, (2, 19, 3, 4, 5)), (5, (3, 6, 5000))], ids=str)
def test_channel_norm_of_any_rank(threads, name, layout, count, shape):
    threads(count)
    planes = *shape[:2], *[1] * (len(shape) - 2)
    y = check(CHANNEL_NORMS[name], shape, layout, act="silu", scale=planes, shift=planes, skip=shape)
    assert y.stride() == LAYOUTS[layout](y.contiguous()).stride()


@each_layout
@pytest.mark.parametrize("name", CHANNEL_NORMS)
def test_channel_norm_on_each_backend(device, name, layout):
    check(
        CHANNEL_NORMS[name],
        (3, 6, 5, 7),
        layout,
        device,
        act="silu",
        scale=(3, 6, 1, 1),
        shift=(6, 1, 1),
        skip=(3, 6, 5, 7),
    )


@each_layout
def test_channel_norm_with_prelu_and_a_scale_for_each_position(layout):
    check(CHANNEL_NORMS["channel rms"], (3, 6, 35), layout, prelu=(6,))
    check(CHANNEL_NORMS["channel rms"], (3, 6, 35), layout, scale=(3, 1, 35))


@each_layout
@pytest.mark.parametrize("spread", [1e20, 1e-25])
def test_channel_rms_beyond_the_range_of_float32s_squares(layout, spread):
    x = LAYOUTS[layout](torch.randn(2, 6, 35) * spread)
    assert_near(F.channel_norm(x, eps=0, centred=False), formulas.divided(x.double(), "rms", 1, 0))


def test_conditional_batch_norm_tracks_the_plain_statistics(device):
    norm, x = normkit.BatchNorm1d(6, momentum=None).to(device), torch.randn(4, 6, 9)
    norm(x.to(device), scale=torch.randn(4, 6, 1, device=device))
    assert_near(norm.running_var, x.double().var((0, 2)))


@pytest.mark.parametrize("act", [None, "relu", "leaky_relu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_fixed_statistics_without_a_trained_weight_keep_no_input(fused_device, act, create_graph):
    norm = normkit.BatchNorm1d(6).to(fused_device).eval()
    norm.weight.requires_grad_(False).uniform_(-1, 1)
    norm.running_mean.copy_(MEAN)
    x, skip, dy = (torch.randn(3, 6, 35, device=fused_device, requires_grad=True) for _ in range(3))
    y, saved = saved_by(lambda: norm(x, act=act, skip=skip))
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 6} == (set() if act is None else {y.data_ptr()})

    leaves = x, skip, norm.bias, dy
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in leaves]
    weight, ones = norm.weight.cpu().double(), torch.ones(6)
    expected = formulas.eval_batch_norm(exact[0], MEAN, ones.double(), weight, exact[2], exact[1], act=act)
    norm.running_mean.zero_()  # as a training call might
    results = []
    for out, (*inputs, seed) in ((y, leaves), (expected, exact)):
        found = torch.autograd.grad(out, inputs, seed, create_graph=create_graph)
        results.append([*found, *(torch.autograd.grad(found[0].square().sum(), seed) if create_graph else ())])
    for pair in zip(*results, strict=True):
        assert_near(*pair, floor=10)
