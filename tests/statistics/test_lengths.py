"""`masked(lengths=)`. The oracle is the same model, in float64, on each clip alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.hand_written import module_with
from tests.support import assert_near

LENGTHS = [29, 12, 17, 20]


def step(function, **parts):
    return module_with(function, **parts)


STEPS = {
    "strided": lambda: nn.Conv1d(4, 4, 3, stride=2, padding=1),
    "dilated": lambda: nn.Conv1d(4, 4, 3, dilation=3),
    "same": lambda: nn.Conv1d(4, 4, 3, padding="same", dilation=2),
    **{
        mode: lambda mode=mode: nn.Conv1d(4, 4, 5, padding=2, padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 4, stride=2, padding=1),
    "causal": lambda: step(lambda m, x: m.conv(F.pad(x, (2, 0))), conv=nn.Conv1d(4, 4, 3)),
    "chomped": lambda: step(lambda m, x: m.conv(x)[:, :, :-2] + x, conv=nn.Conv1d(4, 4, 3, padding=2)),
    "cut back": lambda: step(lambda m, x: m.conv(x)[..., : x.shape[-1]], conv=nn.Conv1d(4, 4, 3, padding=2)),
    "max": lambda: nn.MaxPool1d(3, 2, padding=1),
    "max, rounded up": lambda: nn.MaxPool1d(2, 3, ceil_mode=True),
    "average": lambda: nn.AvgPool1d(3, 2, padding=1),
    "average, rounded up": lambda: nn.AvgPool1d(4, 3, padding=1, ceil_mode=True),
    "average of the inside": lambda: nn.AvgPool1d(3, 1, padding=1, count_include_pad=False),
    "upsampled": lambda: nn.Upsample(scale_factor=2),
    "excited": lambda: step(
        lambda m, x: x * m.pool(x).sigmoid() / x.std(2, keepdim=True), pool=nn.AdaptiveAvgPool1d(1)
    ),
    "through tokens": lambda: step(
        lambda m, x: m.norm(m.linear(x.transpose(1, 2))).permute(0, 2, 1),
        linear=nn.Linear(4, 4),
        norm=normkit.LayerNorm(4),
    ),
    "as an image": lambda: step(
        lambda m, x: m.conv(x.mT[:, None]).transpose(2, 3).flatten(1, 2), conv=nn.Conv2d(1, 2, 3, 2, 1)
    ),
    "gated": lambda: step(lambda m, x: F.glu(torch.cat([x, -x], 1), 1)),
    "accelerated": lambda: accelerated(nn.Sequential(nn.GroupNorm(1, 4), nn.SiLU())),
}


def accelerated(model):
    normkit.accelerate(model)
    return model


def around(middle):
    return nn.Sequential(
        nn.Conv1d(3, 4, 3, padding=1), nn.Tanh(), middle, nn.GroupNorm(2, 4), nn.Conv1d(4, 2, 3, padding=1)
    )


def clips():
    return torch.randn(4, 3, 32).masked_fill(torch.arange(32) >= torch.tensor(LENGTHS)[:, None, None], 100)


@pytest.mark.parametrize("build", STEPS.values(), ids=STEPS)
def test_each_clip_gets_what_it_gets_alone(build, either_backend):
    model, x = around(build()), clips()
    with normkit.masked(model, lengths=LENGTHS):
        y = model(x)
    exact = copy.deepcopy(model).double()
    for clip, result, length in zip(x, y, LENGTHS, strict=True):
        alone = exact(clip[None, :, :length].double())[0]
        assert_near(result[:, : alone.shape[1]], alone, floor=4)
    assert not vars(x)


@pytest.mark.parametrize("build", STEPS.values(), ids=STEPS)
def test_compiled_code_follows_them_too(build):
    torch.compiler.reset()
    model, x = around(build()), clips()
    with normkit.backend("reference"), normkit.masked(model, lengths=LENGTHS, axis=2):
        torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_batch_norm_pools_the_valid_frames_and_then_the_pooled_clips():
    layers = (
        nn.Conv1d(3, 4, 3, stride=2),
        nn.BatchNorm1d(4, momentum=1),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.BatchNorm1d(4),
    )
    model, x = nn.Sequential(*layers), clips()
    with normkit.masked(model, lengths=torch.tensor(LENGTHS)):
        model(x)
    frames = torch.cat([model[0](clip[:, :length]) for clip, length in zip(x, LENGTHS, strict=True)], 1)
    assert_near(model[1].running_var, frames.double().var(1))


@pytest.mark.parametrize(
    "lose", [lambda m, x: x.flip(-1), lambda m, x: F.interpolate(x, size=7), lambda m, x: x.repeat(1, 1, 2)]
)
def test_where_the_length_is_lost_the_error_names_the_layer(lose):
    model = around(step(lose))
    with pytest.raises(normkit.ArgumentError, match="positions of 3,"), normkit.masked(model, lengths=LENGTHS):
        model(clips())


@pytest.mark.parametrize(
    "lengths, message",
    [([1, 2], "2 samples"), ([33] * 4, "exceeds"), ([-1] * 4, "negative"), ([0.5] * 4, "integer"), (None, "either")],
)
def test_bad_lengths(lengths, message):
    model = around(nn.Identity())
    with pytest.raises(normkit.ArgumentError, match=message), normkit.masked(model, lengths=lengths):
        model(clips())


def test_an_axis_that_the_shapes_leave_open():
    model, x = nn.GroupNorm(1, 1), torch.randn(2, 1, 9, 9)
    with pytest.raises(normkit.ArgumentError, match="axis="), normkit.masked(model, lengths=[4, 5]):
        model(x)
    with normkit.masked(model, lengths=[4, 5], axis=2):
        assert_near(model(x)[:1, :, :4], F.group_norm(x[:1, :, :4].double(), 1))


def test_a_checkpoint_inside_the_model_is_repeated_with_the_lengths():
    inner, x, gradients = nn.Sequential(STEPS["strided"](), nn.Tanh()), clips().requires_grad_(), []
    model = around(inner)
    for middle in (inner, step(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner)):
        model[2] = middle
        with normkit.masked(model, lengths=LENGTHS):
            y = model(x)
        gradients += torch.autograd.grad(y[..., :5].cos().sum(), x)
    assert torch.equal(*gradients)


def test_wav2vec2():
    sizes = {"conv_dim": (16, 16), "conv_kernel": (10, 3), "conv_stride": (5, 2), "hidden_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, num_conv_pos_embedding_groups=2, num_conv_pos_embeddings=8)
    model, audio, lengths = transformers.Wav2Vec2Model(config).eval(), torch.randn(2, 800), torch.tensor([800, 333])
    with normkit.masked(model, lengths=lengths):
        y = model(audio, attention_mask=(torch.arange(800) < lengths[:, None]).long()).last_hidden_state
    alone = model.double()(audio[1:, :333].double()).last_hidden_state
    assert_near(y[1:, : alone.shape[1]], alone, floor=10)
