import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import normkit
from tests.hand_written import module_with
from tests.models import (
    Forces,
    network,
    offloaded,
    with_random_statistics,
)

LAYERS = {
    "linear": (lambda: nn.Linear(4, 6, bias=False), nn.BatchNorm1d, (5, 4)),
    "grouped": (
        lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"),
        normkit.BatchNorm2d,
        (2, 4, 5, 5),
    ),
    "grouped transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), nn.BatchNorm1d, (2, 4, 5)),
    "weight-normed": (lambda: parametrizations.weight_norm(nn.ConvTranspose1d(4, 6, 3)), nn.BatchNorm1d, (2, 4, 5)),
    "hooked weight norm": (lambda: nn.utils.weight_norm(nn.Conv1d(4, 6, 3)), nn.BatchNorm1d, (2, 4, 5)),
    "spectral": (lambda: normkit.spectral_norm(nn.Conv3d(4, 6, 1)), nn.BatchNorm3d, (2, 4, 2, 2, 2)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("build, norm, shape", LAYERS.values(), ids=LAYERS)
def test_fold(build, norm, shape):
    model, x = with_random_statistics(normkit.Sequential(build(), norm(6), nn.ReLU())).eval(), torch.randn(shape)
    model[1].weight.data[0] = 0
    expected = model(x)
    assert normkit.fold(model, (torch.randn(shape),)).changed == ["1"]
    assert set(dict(model.named_parameters())) == {"0.weight", "0.bias"}
    original, folded = (normkit.Sequential(build(), norm(6), nn.ReLU()).eval() for _ in range(2))
    normkit.fold(folded, (x,))
    for other in (original, folded):
        other.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
    for each in (model, original, folded):
        torch.testing.assert_close(each(x), expected)


def stores(m, x):
    m.features = m.conv(x)
    return m.norm(m.features)


UNFOLDABLE = {
    "called twice": lambda m, x: m.norm(m.conv(x)) + m.conv(x),
    "output reused": lambda m, x: m.norm(y := m.conv(x)) + y,
    "output returned": lambda m, x: (m.norm(y := m.conv(x)), y),
    "output stored": stores,
    "changed in place": lambda m, x: m.norm(m.conv(x).relu_()),
    "two sources": lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)),
    "weight reused": lambda m, x: m.norm(m.conv(x)) + nn.functional.conv1d(x, m.conv.weight),
    "statistics reused": lambda m, x: m.norm(m.conv(x)) * m.norm.running_var.sum(),
    "dtype read": lambda m, x: m.norm(m.conv(x.to(m.norm.weight.dtype))),
    "linear on 3-D": lambda m, x: m.norm(m.linear(x)),
    "never run": lambda m, x: m.conv(x),
}


def folding_block(forward):
    layers = {
        "conv": nn.Conv1d(4, 4, 1),
        "other": nn.Conv1d(4, 4, 1),
        "linear": nn.Linear(4, 4),
        "norm": nn.BatchNorm1d(4),
    }
    return with_random_statistics(module_with(forward, **layers)).eval()


@pytest.mark.parametrize("forward", UNFOLDABLE.values(), ids=UNFOLDABLE)
def test_fold_only_where_exact(forward):
    (entry,) = normkit.fold(folding_block(forward), (torch.randn(2, 4, 4),))
    assert not entry.changed and entry.detail


def test_fold_an_untraceable_model_that_runs_the_pair_twice():
    model, x = (
        folding_block(lambda m, x: m.norm(m.conv(m.norm(m.conv(x)))) if x.sum() < 1e9 else x),
        torch.randn(2, 4, 4),
    )
    expected = model(x)
    assert "training mode" in str(normkit.fold(model.train(), (x,)))
    model.other.weight = model.conv.weight
    assert "shares its weights" in str(normkit.fold(model.eval(), (x,)))
    del model.other
    assert normkit.fold(model, (x,)).changed == ["norm"]
    torch.testing.assert_close(model(x), expected)


def test_a_norm_that_gets_its_input_by_keyword():
    model, x = folding_block(lambda m, x: m.norm(input=m.conv(x))), torch.randn(2, 4, 4)
    expected = model(x)
    assert normkit.fold(model, (x,)).changed == ["norm"]
    torch.testing.assert_close(model(x), expected)


def test_fold_leaves_an_earlier_state_dict_alone():
    model = network().eval()
    state = model.state_dict()
    before = copy.deepcopy(state)
    normkit.fold(model, (torch.randn(1, 3, 2, 2),))
    torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_fold_sees_an_output_used_as_another_norms_skip():
    model = folding_block(lambda m, x: m.norm(y := m.conv(x)) + m.second(x, skip=y))
    model.second = normkit.GroupNorm(1, 4)
    assert normkit.fold(model, (torch.randn(2, 4, 4),)).changed == []


def test_fold_under_autocast():
    model, x = network().eval(), torch.randn(2, 3, 4, 5)
    with torch.autocast("cpu"):
        assert normkit.fold(model, (x,)).changed == ["1", "5"]


def test_fold_under_a_forward_that_differentiates():
    model, x = with_random_statistics(Forces()).eval(), torch.randn(3, 4)
    expected = model(x)
    assert normkit.fold(model, (x,)).changed == ["bn"]
    torch.testing.assert_close(model(x), expected)


def test_an_offloaded_model_is_left_alone():
    model = nn.Sequential(network(), parametrizations.weight_norm(nn.Conv2d(100, 2, 1))).eval()
    report = normkit.fold(offloaded(model), (torch.randn(2, 3, 2, 2),))
    assert len(report) == 3 and all("offloaded" in entry.detail and not entry.changed for entry in report)


@pytest.mark.parametrize(
    "name, value, reason",
    [
        ("running_var", -1e-7, "negative"),
        ("running_mean", torch.nan, "not finite"),
        ("weight", torch.inf, "not be finite"),
        ("weight", 60000, "not be finite in float16"),
    ],
)
def test_invalid_statistics_are_left_alone(name, value, reason):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).half().eval()
    model[1].running_var.fill_(1e-3)
    getattr(model[1], name).data[0] = value
    before = model[0].weight.clone()
    assert reason in normkit.fold(model, (torch.zeros(2, 2).half(),)).entries[0].detail
    assert torch.equal(model[0].weight, before)


RESHAPED = {
    "tokens": (lambda m, x: m.norm((y := m.linear(x)).flatten(0, 1)).reshape_as(y), 4, True),
    "transposed": (lambda m, x: m.norm(m.linear(x).mT).transpose(1, 2), 4, True),
    "several units to a channel": (lambda m, x: m.norm(m.linear(x).view(-1, 2, 2)), 2, True),
    "a unit in several channels": (lambda m, x: m.norm(m.conv(x).flatten(1)), 16, False),
    "scrambled": (lambda m, x: m.norm(m.conv(x).view(-1, 4)), 4, False),
    "the reshaped output is returned": (lambda m, x: m.norm(y := m.linear(x).mT) + y, 4, False),
}


@pytest.mark.parametrize("forward, channels, folds", RESHAPED.values(), ids=RESHAPED)
def test_fold_through_reshapes(forward, channels, folds):
    model, x = folding_block(forward), torch.randn(3, 4, 4)
    model.norm = with_random_statistics(nn.BatchNorm1d(channels)).eval()
    expected = model(x)
    assert normkit.fold(model, (torch.randn(2, 4, 4),)).entries[0].changed == folds
    torch.testing.assert_close(model(x), expected)


WEIGHT_NORMS = [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm]
WEIGHT_NORMS += [parametrizations.spectral_norm, normkit.weight_norm, normkit.spectral_norm]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", [*WEIGHT_NORMS, normkit.weight_standardization])
def test_a_weight_norm_without_a_batch_norm(apply):
    model, x = nn.Sequential(apply(nn.Conv1d(4, 4, 1)), nn.ReLU()).requires_grad_(False), torch.randn(2, 4, 3)
    assert "training mode" in str(normkit.fold(model, (x,)))
    expected = model.eval()(x)
    assert normkit.fold(model, (x,)).changed == ["0"] and not model[0].weight.requires_grad
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict({"0.weight": model[0].weight, "0.bias": model[0].bias})
    torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_norm_whose_parts_are_used_stays():
    model = module_with(
        lambda m, x: m.linear(x) * m.linear.weight_g.sum(), linear=nn.utils.weight_norm(nn.Linear(2, 2))
    )
    assert "uses weight_g" in str(normkit.fold(model.eval(), (torch.ones(2),)))


def test_only_picks_norms_and_weights():
    model = nn.Sequential(network(), parametrizations.weight_norm(nn.Conv2d(100, 2, 1))).eval()
    assert normkit.fold(model, (torch.randn(2, 3, 2, 2),), only="0.1").changed == ["0.1"]
    assert normkit.fold(model, (torch.randn(2, 3, 2, 2),), only="1").changed == ["1"]


def branches(m, x):
    return m.norm(torch.cat([m.left(x), m.right(x)], 1))


NEIGHBOURS = {
    "into a linear layer": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(20, 3)), 1),
    "without a bias": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 6, 3, groups=2, bias=False)), 1),
    "reflected padding": (
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect")),
        1,
    ),
    "padding of zeros": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 6, 3, padding="same")), 0),
    "along another axis": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 5)), 0),
    "both sides": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 6, 1, bias=False), nn.BatchNorm1d(6)), 2),
    "through cat": (
        lambda: module_with(
            branches, left=nn.Conv1d(4, 2, 1, bias=False), right=nn.Conv1d(4, 3, 1), norm=nn.BatchNorm1d(5)
        ),
        1,
    ),
    "cat with the input": (
        lambda: module_with(branches, left=nn.Identity(), right=nn.Conv1d(4, 3, 1), norm=nn.BatchNorm1d(7)),
        0,
    ),
}


@pytest.mark.parametrize("build, count", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_fold_forward_and_through_cat(build, count):
    model, original, x = with_random_statistics(build()).eval(), build().eval(), torch.randn(3, 4, 5)
    expected = copy.deepcopy(model).double()(x.double())
    assert len(normkit.fold(model, (torch.randn(2, 4, 5),)).changed) == count
    original.load_state_dict(model.state_dict())
    for each in (model, original):
        torch.testing.assert_close(each(x), expected.float())


def test_a_norm_whose_output_has_another_use_on_another_path():
    model = folding_block(lambda m, x, raw=False: m.norm(x) if raw else m.conv(m.norm(x)))
    x = torch.randn(2, 4, 4)
    assert not normkit.fold(model, (x,)).changed and normkit.fold(model, (x,), trust_example=True).changed


def test_a_reshape_that_is_right_only_at_the_examples_length():
    model = folding_block(lambda m, x: m.norm(m.conv(x).reshape(-1, 4, 8)))
    assert "at other sizes" in normkit.fold(model, (torch.randn(2, 4, 8),)).entries[0].detail


class FusesItself(nn.Module):
    """As RepVGG's blocks do, it knows that its convolution has no bias."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.bn(self.conv(x))

    def forward_fused(self, x):
        return self.conv(x)

    def fuse(self):
        scale = self.bn.weight / (self.bn.running_var + self.bn.eps).sqrt()
        self.conv.weight.data *= scale[:, None, None]
        self.conv.bias = nn.Parameter(self.bn.bias - self.bn.running_mean * scale)
        del self.bn
        self.forward = self.forward_fused


def test_a_model_can_still_be_fused_by_its_own_method_or_by_torchs():
    model, x = with_random_statistics(FusesItself()).eval(), torch.randn(2, 4, 3)
    expected = model(x)
    assert normkit.fold(model, (x,)).changed
    torch.testing.assert_close(nn.utils.fuse_conv_bn_eval(model.conv, model.bn)(x), expected)
    model.fuse()
    torch.testing.assert_close(model(x), expected)


def test_a_folded_norm_leaves_nothing_in_a_trace():
    model = network().eval()
    normkit.fold(model, (torch.randn(1, 3, 2, 2),))
    called = {node.target for node in torch.fx.symbolic_trace(model).graph.nodes if node.op == "call_module"}
    assert called == {name for name, _ in model.named_children()} - {"1", "5"}


def test_a_linear_layer_that_is_not_torchs_class():
    linear = module_with(lambda m, x: nn.functional.linear(x, m.weight, m.bias), weight=nn.Parameter(torch.randn(3, 4)))
    linear.register_parameter("bias", None)
    model, x = with_random_statistics(nn.Sequential(linear, nn.BatchNorm1d(3))).eval(), torch.randn(5, 4)
    expected = model(x)
    assert normkit.fold(model, (x,)).changed == ["1"]
    torch.testing.assert_close(model(x), expected)
