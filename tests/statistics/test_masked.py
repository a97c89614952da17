"""`normkit.masked`. The oracle is the same model, in float64, on input without the padding."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.compile.backend import backend
from tests.hand_written import module_with
from tests.support import assert_near

VALID = (torch.arange(12) < 7).expand(3, 12)


class TimeLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2).contiguous().transpose(1, 2).float().to(x.dtype)).relu()


def patched():
    norm = nn.BatchNorm1d(4)
    norm.forward = lambda x: 2 * nn.BatchNorm1d.forward(norm, x)
    return norm


def accelerated():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
    normkit.accelerate(model)
    return model


NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "sync": lambda: nn.SyncBatchNorm(4),
    "subclass": lambda: TimeLast(4),
    "timm": lambda: timm.layers.GroupNormAct(4, 2),
    "ours": lambda: normkit.Sequential(normkit.BatchNorm1d(4), nn.ReLU()),
    "patched": patched,
    "accelerated": accelerated,
}


def padded():
    return torch.randn(3, 4, 12).add(3).masked_fill(~VALID[:, None], 100).requires_grad_()


@pytest.mark.parametrize("build", NORMS.values(), ids=NORMS)
def test_the_result_is_that_without_padding(build, either_backend):
    model, exact, x, dy = build(), build().double(), padded(), torch.randn(3, 4, 12)
    attributes = [set(vars(module)) - {"skipped_updates", "_shortcut"} for module in model.modules()]
    with normkit.masked(model, VALID):
        y = model(x)
    y.backward(dy)
    short = x.detach()[..., :7].double().requires_grad_()
    expected = exact(short)
    expected.backward(dy[..., :7].double())
    assert_near(y[..., :7], expected)
    assert_near(x.grad[..., :7], short.grad, "gradient")
    assert not y[..., 7:].any() and not x.grad[..., 7:].any()
    for name, buffer in model.named_buffers():
        assert_near(buffer.float(), exact.get_buffer(name), name)
    assert attributes == [set(vars(module)) - {"skipped_updates", "_shortcut"} for module in model.modules()]
    assert model(x)[..., 7:].any()


def two_resolutions():
    return nn.Sequential(nn.BatchNorm1d(4), nn.AvgPool1d(2), nn.BatchNorm1d(4))


def test_each_norm_takes_the_mask_that_fits():
    model, x, valid = two_resolutions(), padded(), (torch.arange(12) < 6).expand(3, 12)
    with normkit.masked(model, [valid[:, ::2].long(), valid]):
        assert_near(model(x)[..., :3], two_resolutions().double()(x[..., :6].double()))


def test_a_norm_that_no_mask_fits_raises_unless_it_is_left_out():
    model = two_resolutions()
    with pytest.raises(normkit.ArgumentError, match=r"2 got .* mask of shape \(3, 6\)"), normkit.masked(model, VALID):
        model(padded())
    assert model[2].num_batches_tracked == 0 and "forward" not in vars(model[0])
    with normkit.masked(model, VALID, only="0"):
        assert model(padded())[..., -1].all()


@pytest.mark.parametrize(
    ("model", "mask", "message"),
    [
        (nn.LayerNorm(12), VALID, "no Batch, Instance or Group Norm"),
        (nn.BatchNorm1d(4), torch.where(VALID, 0, -torch.inf), "only 0 for padding"),
        (nn.BatchNorm1d(4), [VALID, ~VALID], "two masks have shape"),
    ],
)
def test_what_cannot_work_is_refused_at_once(model, mask, message):
    with pytest.raises(normkit.ArgumentError, match=message), normkit.masked(model, mask):
        pytest.fail("the block ran")


def test_a_subclass_with_its_own_arithmetic_is_not_passed_over():
    class Own(nn.GroupNorm):
        def forward(self, x):
            return x - x.mean(-1, keepdim=True)

    model = Own(1, 4)
    with pytest.raises(normkit.ArgumentError, match="does not call torch's"), normkit.masked(model, VALID):
        model(padded())


def test_the_inner_block_counts_and_no_copy_keeps_a_mask():
    model, x = nn.GroupNorm(2, 4), padded()
    with normkit.masked(model, ~VALID):
        with normkit.masked(model, VALID):
            assert torch.equal(model(x)[:, 0] != 0, VALID)
        assert not model(x)[..., :7].any()
        with pytest.raises(normkit.ArgumentError, match="cannot be copied"):
            copy.deepcopy(model)


@pytest.mark.parametrize("name", ["batch", "ours"])
def test_a_checkpoint_is_repeated_with_its_own_mask(name):
    model, x, found = NORMS[name](), padded(), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        loss = 0
        for mask in (VALID, torch.rand(3, 12, generator=torch.Generator().manual_seed(0)) > 0.3):
            with normkit.masked(model, mask):
                loss = loss + run(x).cos().sum()
        found += torch.autograd.grad(loss, x)
    assert torch.equal(*found)


def test_a_reentrant_checkpoint_needs_backward_inside_the_block():
    model, x = nn.BatchNorm1d(4), padded()
    with normkit.masked(model, VALID):
        checkpoint(model, x, use_reentrant=True).cos().sum().backward()
    assert x.grad.any() and not x.grad[..., 7:].any()
    with pytest.raises(normkit.ArgumentError, match="call backward inside"), normkit.masked(model, VALID):
        checkpoint(model, x, use_reentrant=True)


@pytest.mark.parametrize("name", ["batch", "ours"])
def test_a_compiled_model_follows_the_block(name):
    torch.compiler.reset()
    model, x = nn.Sequential(NORMS[name]()), padded()
    compiled = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    unmasked = compiled(x)
    for mask in (VALID, VALID.flip(1)):
        with normkit.masked(model, mask):
            assert_near(compiled(x), model(x))
    assert torch.equal(compiled(x), unmasked)


def test_padding_no_longer_moves_a_conformer():
    sizes = {"conv_dim": (16, 16), "conv_kernel": (10, 3), "conv_stride": (5, 2), "hidden_size": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"num_conv_pos_embedding_groups": 2, "conv_depthwise_kernel_size": 1}  # a wider one reads the padding
    chances = ["hidden_dropout", "activation_dropout", "attention_dropout", "conformer_conv_dropout", "layerdrop"]
    config = transformers.Wav2Vec2ConformerConfig(**sizes, **dict.fromkeys([*chances, "mask_time_prob"], 0.0))
    model, audio = transformers.Wav2Vec2ConformerModel(config), torch.randn(2, 400)
    expected = copy.deepcopy(model).double()(audio.double()).last_hidden_state

    def error():
        heard = (torch.arange(800) < 400).expand(2, -1)
        y = model(nn.functional.pad(audio, (0, 400)), attention_mask=heard.long()).last_hidden_state
        return (y[:, :39] - expected).norm() / expected.norm()

    with normkit.masked(model, [(torch.arange(159) < 79).expand(2, -1), (torch.arange(79) < 39).expand(2, -1)]):
        assert error() < 1e-5
    assert error() > 0.05


@pytest.mark.parametrize("shape", [(12,), (1, 12), (3, 1, 12), (3, 1, 1, 12)])
def test_a_mask_that_broadcasts(shape):
    norm, x = nn.GroupNorm(2, 4), torch.randn(3, 4, 3, 12)
    with normkit.masked(norm, (torch.arange(12) < 7).expand(shape)):
        assert_near(norm(x)[..., :7], nn.functional.group_norm(x[..., :7].double(), 2))
    with pytest.raises(normkit.ArgumentError, match="needs one mask"), normkit.masked(norm, VALID):
        norm(x)  # its first axis could be the rows


def global_layer_norm(m, x):
    mean = x.mean((1, 2), keepdim=True)
    return m.w[:, None] * (x - mean) / ((x - mean).pow(2).mean((1, 2), keepdim=True) + 1e-8).sqrt()


OTHER_LAYOUTS = {
    "global Layer Norm": lambda: module_with(global_layer_norm, w=nn.Parameter(torch.linspace(-1, 1, 4))),
    "RevIN": lambda: module_with(lambda m, x: m.norm(x.mT)[0].mT, norm=normkit.RevIN(4)),
    "GRN": lambda: module_with(
        lambda m, x: m.norm(x.mT).mT, norm=with_weights(normkit.GlobalResponseNorm(4, channels_last=True))
    ),
}


def with_weights(layer):
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize("given", [{"mask": VALID}, {"lengths": [7] * 3}], ids=["mask", "lengths"])
@pytest.mark.parametrize("build", OTHER_LAYOUTS.values(), ids=OTHER_LAYOUTS)
def test_norms_by_hand_and_with_channels_last(build, given, either_backend):
    model, x = build(), padded()
    with normkit.masked(model, **given):
        y = model(x)
    assert_near(y[..., :7], build().double()(x[..., :7].double()))


def test_a_layer_norm_over_the_positions_is_not_passed_over():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm((4, 12)))
    with pytest.raises(normkit.ArgumentError, match="1 normalizes over padded"), normkit.masked(model, VALID):
        model(padded())
