from functools import partial

import pytest
import torch
from torch import nn

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import LAYOUTS, assert_matches, assert_near, padding_mask


def fused_tensors(shape, layout, mask, dtype=torch.float32):
    x, skip = (
        LAYOUTS[layout](torch.randn(shape).to(dtype) + torch.randn(*shape[:2], 1, 1).to(dtype)) for _ in range(2)
    )
    return {"x": x, "skip": skip, "mask": padding_mask(shape) if mask else None}


each_call = pytest.mark.parametrize(
    "shape, layout, mask, dtype",
    [
        ((3, 18, 5, 7), "planar", False, torch.float32),
        ((3, 18, 5, 7), "interleaved", True, torch.float32),
        ((3, 5, 20, 21), "interleaved", False, torch.bfloat16),
        ((4, 6, 1, 1), "planar", False, torch.float32),
    ],
    ids=str,
)


@each_call
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["switchable_norm", "batch_instance_norm"])
def test_formula(device, name, training, shape, layout, mask, dtype):
    channels = shape[1]
    gates = {"mean_weight": torch.randn(3), "var_weight": torch.randn(3)}
    tensors = gates if name == "switchable_norm" else {"gate": torch.rand(channels)}
    tensors |= {
        "weight": torch.randn(channels),
        "bias": torch.randn(channels),
        **fused_tensors(shape, layout, mask, dtype),
    }
    mean, variance = torch.randn(channels), torch.rand(channels) + 0.5
    buffers = {"running_mean": mean.to(device, copy=True), "running_var": variance.to(device, copy=True)}
    assert_matches(
        lambda x, **rest: getattr(F, name)(x, training=training, act="silu", **buffers, **rest),
        partial(getattr(formulas, name), act="silu", running=None if training else (mean.double(), variance.double())),
        tensors,
        device,
    )


@pytest.mark.parametrize("term, other", [(0, nn.InstanceNorm2d(4)), (1, nn.GroupNorm(1, 4)), (2, nn.BatchNorm2d(4))])
def test_one_hot_gates_give_torchs_layers(term, other):
    norm, x = normkit.SwitchableNorm2d(4), torch.randn(3, 4, 5, 6) * 2 + 1
    for gate in (norm.mean_weight, norm.var_weight):
        gate.data[term] = 100
    for training in (True, False):
        torch.testing.assert_close(norm.train(training)(x), other.train(training)(x))
    assert list(norm.mix()["variance"].values()) == pytest.approx([float(index == term) for index in range(3)])


def test_without_the_batch_term_samples_are_independent():
    norm, x = normkit.SwitchableNorm2d(4, use_batch=False), torch.randn(3, 4, 5, 6)
    assert list(norm.state_dict()) == ["weight", "bias", "mean_weight", "var_weight"]
    assert norm.mix()["mean"] == {"instance": 0.5, "layer": 0.5}
    assert_near(norm.eval()(x[:1]), formulas.switchable_norm(x.double(), torch.ones(2), torch.ones(2))[:1])


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (7, 4)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_checkpoints_of_the_switchable_norm_authors(shape, training):
    flat = len(shape) == 2
    state = {key: torch.randn(1, 4, *[1] * (len(shape) - 2)) for key in ("weight", "bias")}
    state |= {key: torch.randn(2 if flat else 3) for key in ("mean_weight", "var_weight")}
    state |= {key: torch.rand((1, 4) if flat else (1, 4, 1)) for key in ("running_mean", "running_var")}
    layer = normkit.SwitchableNorm1d if flat else normkit.SwitchableNorm2d
    with pytest.raises(RuntimeError, match="correction=1"):
        layer(4).load_state_dict(state)
    norm = layer(4, correction=1).train(training)
    norm.load_state_dict(state)

    x = torch.randn(shape)
    values = x.double() if flat else x.double().flatten(2)
    if flat:
        terms = [(values.mean(dim, keepdim=True), values.var(dim, keepdim=True)) for dim in (1, 0)]
    else:
        mean, variance = values.mean(2, keepdim=True), values.var(2, keepdim=True)
        pooled = [(mean.mean(dim, keepdim=True), (variance + mean**2).mean(dim, keepdim=True)) for dim in (1, 0)]
        terms = [(mean, variance), *[(centre, raw - centre**2) for centre, raw in pooled]]
    batch_variance = terms[-1][1]
    if not training:
        terms[-1] = state["running_mean"], state["running_var"]
    mean, variance = (
        sum(share * term[index] for share, term in zip(state[key].double().softmax(0), terms, strict=True))
        for index, key in enumerate(("mean_weight", "var_weight"))
    )
    assert_near(norm(x), ((values - mean) / (variance + 1e-5).sqrt()).view(shape) * state["weight"] + state["bias"])
    assert_near(norm.running_var, state["running_var"].lerp(batch_variance.float(), 0.1 * training).flatten())


def test_part_of_an_authors_checkpoint_loads():
    result = normkit.SwitchableNorm1d(4, correction=1).load_state_dict({"weight": torch.ones(1, 4)}, strict=False)
    assert "mean_weight" in result.missing_keys


def test_gate_stays_in_range_and_comes_back_from_a_bound():
    norm, x = normkit.BatchInstanceNorm2d(2), torch.randn(4, 2, 5, 5) + torch.randn(4, 2, 1, 1)
    optimizer, instance = torch.optim.SGD([norm.gate], lr=1.0), formulas.instance_norm(x.double())
    norm.gate.data.copy_(torch.tensor([7.0, -3.0]))
    with torch.no_grad():
        assert_near(norm.eval()(x)[:, 1], instance[:, 1])

    target = ((formulas.batch_norm(x.double()) + instance) / 2).float()
    for _ in range(60):
        optimizer.zero_grad()
        ((norm.train()(x) + norm(x)) / 2 - target).square().mean().backward()
        optimizer.step()
    assert norm.gate.tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_gate_comes_back_while_fine_tuning_in_eval_mode():
    norm = normkit.BatchInstanceNorm2d(2).eval()
    norm.gate.data.copy_(torch.tensor([1.5, -0.5]))
    norm(torch.randn(4, 2, 5, 5)).sin().sum().backward()
    assert norm.gate.tolist() == [1, 0] and norm.gate.grad.all()


def test_torchs_sync_converter_leaves_the_new_layers_alone():
    model = nn.Sequential(normkit.BatchInstanceNorm2d(2), normkit.SwitchableNorm2d(2))
    assert list(model) == list(nn.SyncBatchNorm.convert_sync_batchnorm(model))


@each_call
def test_adain(device, shape, layout, mask, dtype):
    tensors = {"style": (torch.randn(*shape[:2], 6, 9) * 3 + 1).to(dtype), **fused_tensors(shape, layout, mask, dtype)}
    ours = lambda x, style, **rest: normkit.AdaptiveInstanceNorm()(x, style, act="silu", **rest)  # noqa: E731
    assert_matches(ours, partial(formulas.adaptive_instance_norm, act="silu"), tensors, device)


def test_adain_strength_and_weighted_styles(careful_device):
    def exact(x, first, second):
        styled = [formulas.adaptive_instance_norm(x, style) for style in (first, second)]
        return 0.6 * (0.25 * styled[0] + 0.75 * styled[1]) + 0.4 * x

    assert_matches(
        lambda x, first, second: F.adaptive_instance_norm(x, [first, second], strength=0.6, style_weights=[1, 3]),
        exact,
        {"x": torch.randn(2, 3, 5, 7), "first": torch.randn(1, 3, 4, 4) * 2, "second": torch.randn(2, 3, 9, 2) + 3},
        careful_device,
    )


def test_adain_with_given_scale_and_shift(careful_device):
    assert_matches(
        lambda x, **rest: F.adaptive_instance_norm(x, **rest),
        lambda x, scale, shift: formulas.instance_norm(x) * scale[..., None] + shift,
        {"x": torch.randn(2, 3, 11), "scale": torch.randn(2, 3), "shift": torch.randn(2, 3, 1)},
        careful_device,
    )


def test_adain_with_a_padded_style():
    x, style = torch.randn(2, 3, 11), torch.randn(2, 3, 9)
    y = F.adaptive_instance_norm(x, style, style_mask=(torch.arange(9) < 6).expand(2, -1))
    assert_near(y, formulas.adaptive_instance_norm(x.double(), style[..., :6].double()))


@pytest.mark.parametrize("weights", [1.0, torch.ones(1, 3)])
def test_adain_wants_one_weight_for_each_style(weights):
    x = torch.randn(2, 3, 5)
    with pytest.raises(normkit.ArgumentError, match="one number for each style"):
        F.adaptive_instance_norm(x, x, style_weights=weights)


def test_adain_refuses_style_weights_without_a_style():
    with pytest.raises(normkit.ArgumentError, match="go with a style"):
        F.adaptive_instance_norm(torch.randn(2, 3, 5), scale=torch.ones(3), shift=torch.ones(3), style_weights=[1])


@pytest.mark.parametrize(
    "weights", [[0, 0], torch.zeros(2), torch.tensor([1.0, -1.0]), torch.tensor([1, torch.nan])], ids=str
)
def test_adain_refuses_weights_without_a_usable_sum(weights):
    x = torch.randn(2, 4, 6)
    with pytest.raises(normkit.ArgumentError, match="finite sum that is not zero"):
        normkit.AdaptiveInstanceNorm()(x, [x, x], style_weights=weights)
