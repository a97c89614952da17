import copy
from functools import partial

import pytest
import torch
from torch import nn

import normkit


def scaled_conv(inputs, outputs, size=1):
    return normkit.weight_standardization(nn.Conv2d(inputs, outputs, size, padding="same"), scaled=True, gamma="relu")


def test_standardization_is_timms():
    layers = pytest.importorskip("timm.layers")
    theirs, ours, x = layers.StdConv2d(4, 6, 3, padding=0), nn.Conv2d(4, 6, 3, bias=False), torch.randn(2, 4, 7, 7)
    normkit.weight_standardization(ours).load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


def test_block_is_timms():
    nfnet = pytest.importorskip("timm.models.nfnet")
    conv = partial(nfnet.ScaledStdConv2d, gamma=nfnet._nonlin_gamma["relu"])
    theirs = nfnet.NormFreeBlock(
        8, 16, alpha=0.2, beta=0.5, skipinit=True, act_layer=nn.ReLU, conv_layer=conv, ch_div=1
    )
    for parameter in theirs.parameters():
        parameter.data.normal_()
    originals = [theirs.conv1, theirs.conv2, theirs.conv3, theirs.downsample.conv]
    convs = [scaled_conv(layer.in_channels, layer.out_channels, layer.kernel_size) for layer in originals]
    for layer, original in zip(convs, originals, strict=True):
        layer.load_state_dict(original.state_dict())
    branch = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU(), convs[2])
    ours = normkit.NFBlock(branch, input_variance=4.0, projection=convs[3])
    ours.skip_gain.data.copy_(theirs.skipinit_gain)
    x = torch.randn(2, 8, 5, 5)
    torch.testing.assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_variance_follows_the_schedule():
    x, variance, predicted = torch.randn(16, 256, 8, 8), 1.0, []
    for index in range(24):
        branch = nn.Sequential(scaled_conv(256, 256), nn.ReLU(), scaled_conv(256, 256))
        projection = scaled_conv(256, 256) if index == 12 else None
        block = normkit.NFBlock(branch, variance, alpha=0.5, projection=projection, skip_init=False)
        x, variance = block(x), block.output_variance
        predicted.append(variance)
        assert x.var().item() == pytest.approx(variance, rel=0.1)
    assert predicted == [1 + 0.25 * step for step in range(1, 13)] * 2


def test_a_new_block_is_the_identity_even_with_an_in_place_activation():
    x = torch.randn(2, 4, 3, 3)
    assert torch.equal(normkit.NFBlock(scaled_conv(4, 4), act=nn.ReLU(inplace=True))(x.clone()), x)


def test_clipping_is_timms():
    agc = pytest.importorskip("timm.utils.agc")
    ours = nn.ParameterList([torch.randn(shape) for shape in [(5, 3, 2, 2), (5, 3), (4,), ()]] + [torch.zeros(2, 3)])
    theirs = copy.deepcopy(ours)
    for pair in zip(ours, theirs, strict=True):
        pair[0].grad = torch.randn_like(pair[0]) * 10 ** torch.randn_like(pair[0]) / 100
        pair[1].grad = pair[0].grad.clone()
    normkit.clip_grad_adaptive_(iter([*ours, nn.Parameter(torch.ones(2))]), 0.05)
    agc.adaptive_clip_grad(theirs, 0.05)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=1e-6, atol=0)


def test_clipping_survives_gradients_whose_squares_overflow():
    weight = nn.Parameter(torch.ones(2, 4))
    weight.grad = torch.tensor([[1e25], [1e-3]]).repeat(1, 4)
    normkit.clip_grad_adaptive_(weight, 0.01)
    assert weight.grad[:, 0].tolist() == pytest.approx([0.01, 1e-3])


def test_clipping_refuses_named_parameters():
    with pytest.raises(TypeError, match="must be a tensor, got tuple"):
        normkit.clip_grad_adaptive_(nn.Linear(2, 2).named_parameters())
