import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import normkit
from normkit.surgery import swap as swapping
from tests.support import assert_near
from tests.surgery.hand_written import NORMS, hand_written, module_with
from tests.surgery.models import with_random_statistics

METHODS = ["batch", "instance", "group", "layer", "channel", "switchable", "batch-instance"]


def network():
    layers = (
        nn.Conv2d(3, 12, 1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Conv2d(12, 100, 1),
        nn.BatchNorm2d(100),
    )
    return with_random_statistics(nn.Sequential(*layers))


@pytest.mark.parametrize("source, target", list(itertools.permutations(METHODS, 2)))
def test_swap_between_any_two(source, target):
    model = network()
    weight = model[1].weight
    if source != "batch":
        normkit.swap(model, "batch", source)
    report = normkit.swap(model, source, target)
    assert report.changed == ["1", "5"] and "fine-tuning" in str(report) and model[1].weight is weight
    assert type(model[1]).__name__.lower().startswith({"layer": "group"}.get(target, target.replace("-", "")))
    assert ("1.running_mean" in model.state_dict()) == (target in ("batch", "switchable", "batch-instance"))
    pickle.loads(pickle.dumps(model))(torch.randn(2, 3, 4, 5)).sum().backward()


def test_swap_picks_group_counts_and_filters_by_name():
    model = nn.ModuleDict({"a": network(), "b": network()})
    assert normkit.swap(model, "batch", "group", "b").changed == ["b.1", "b.5"]
    assert [model.b[1].num_groups, model.b[5].num_groups] == [6, 25] and type(model.a[1]) is nn.BatchNorm2d
    assert normkit.swap(model, "batch", "layer", lambda name: name.endswith("5")).changed == ["a.5"]


def test_swap_between_layer_and_rms():
    foreign, x = hand_written(NORMS["llama"]), torch.randn(3, 16)
    model = nn.Sequential(foreign, hand_written(NORMS["gemma"]))
    weight = foreign.w
    del foreign.b
    assert normkit.swap(model, "rms", "layer").changed == ["0"]
    torch.testing.assert_close(model[0](x), nn.functional.layer_norm(x, (16,), weight, eps=1e-3))
    normkit.swap(model, "layer", "rms")
    torch.testing.assert_close(model[0](x), nn.functional.rms_norm(x, (16,), weight, eps=1e-3))


def test_instance_norm_never_takes_a_batch_for_one_sample():
    model = nn.BatchNorm1d(4)
    normkit.swap(model, "batch", "instance")
    with pytest.raises(normkit.ArgumentError, match="expected 3D"):
        model(torch.randn(4, 4))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("batch", "rms"), "cannot swap"),
        (("bn", "group"), "unknown method"),
        (("batch", "group", "nope"), "no norm's name"),
        (("batch", "group", nn.BatchNorm2d(3)), "names, not modules"),
    ],
)
def test_swap_mistakes(arguments, message):
    with pytest.raises(normkit.ArgumentError, match=message):
        normkit.swap(network(), *arguments)


def test_an_error_half_way_leaves_the_model_as_it_was(monkeypatch):
    model, counts = network(), iter([3])
    before = copy.deepcopy(model)
    monkeypatch.setattr(swapping, "_group_count", lambda *_: next(counts))
    with pytest.raises(StopIteration):
        normkit.swap(model, "batch", "group")
    assert repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict())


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
    assert set(model.state_dict()) == {"0.weight", "0.bias"}
    torch.testing.assert_close(model(x), expected)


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


@pytest.mark.parametrize("accelerated", [False, True])
def test_freeze_survives_train_and_copies(accelerated):
    model = network()
    if accelerated:
        normkit.accelerate(model)
    before = copy.deepcopy(model.state_dict())
    normkit.freeze(model, "1", affine=True)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval().train()
    model(torch.randn(2, 3, 4, 5))
    assert model.state_dict().keys() == before.keys() and torch.equal(model[1].running_var, before["1.running_var"])
    assert model[5].num_batches_tracked == 1 and not model[1].weight.requires_grad

    assert normkit.unfreeze(model).changed == ["1"]
    model(torch.randn(2, 3, 4, 5))
    assert model[1].num_batches_tracked == 1 and model[1].weight.requires_grad


class Transposing(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class ByRank(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT if x.dim() == 3 else super().forward(x)


class Conditional(nn.BatchNorm1d):
    def forward(self, x, shift=None):
        return super().forward(x) if shift is None else super().forward(x) + shift


class AlwaysEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "norm", [ByRank(3), Conditional(3), AlwaysEval(3), prune.identity(nn.BatchNorm1d(3), "weight")]
)
def test_nothing_that_a_subclass_adds_is_lost(norm):
    assert normkit.sync(norm).changed == normkit.swap(norm, "batch", "group").changed == []


def test_swap_inside_torchs_encoder():
    model, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2),
        torch.randn(2, 3, 8),
    )
    normkit.swap(model, "layer", "rms")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), model.train()(x))


def test_swap_from_a_norm_without_a_rank():
    model = nn.Sequential(nn.Linear(4, 16), nn.GroupNorm(2, 16))
    normkit.swap(model, "group", "batch")
    assert model(torch.randn(9, 4)).mean(0).abs().max() < 1e-5


def test_fold_leaves_an_earlier_state_dict_alone():
    model = network().eval()
    state = model.state_dict()
    before = copy.deepcopy(state)
    normkit.fold(model, (torch.randn(1, 3, 2, 2),))
    torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_recalibrate_keeps_labels_out_of_optional_arguments():
    model = module_with(lambda m, x, noise=0: m.norm(x + noise), norm=nn.BatchNorm1d(4))
    normkit.recalibrate(model, [[torch.zeros(4, 4), torch.ones(4)], (torch.zeros(4, 4), torch.arange(4))])
    assert not model.norm.running_mean.any()


def test_sync_reports_what_it_cannot_convert():
    model = nn.ModuleList([nn.BatchNorm2d(3, momentum=None), nn.SyncBatchNorm(3), Transposing(3), nn.GroupNorm(1, 3)])
    assert normkit.sync(model).changed == ["0", "1"]
    assert type(model[0]) is normkit.SyncBatchNorm and model[0].momentum is None


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, torch.zeros(3)], lambda x: {"input": x, "label": 1}])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), normkit.SwitchableNorm1d(3), Transposing(3)], ids=str)
def test_recalibrate_pools_the_variance_between_batches(norm, wrap):
    model = nn.Sequential(nn.Dropout(0.5), copy.deepcopy(norm))
    normkit.accelerate(model)
    batches = [torch.randn(size, 3, 3) + offset for size, offset in ((5, 1000), (9, 1006), (2, 997))]
    with_bad_one = [*batches, batches[0] * torch.nan]
    assert normkit.recalibrate(model, map(wrap, with_bad_one)).changed == ["1"]
    whole = torch.cat(batches).double()
    variance, mean = torch.var_mean(whole, (0, 1 if isinstance(norm, Transposing) else 2), correction=0)
    assert_near(model[1].running_mean, mean)
    assert_near(model[1].running_var, variance)
    assert model[0].training and model[1].momentum == 0.1


def test_recalibrate_tracked_instance_norm():
    norm, x = nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(6, 3, 9) + torch.randn(6, 1, 1) * 5
    normkit.recalibrate(norm, x.split(4))
    assert_near(norm.running_var, x.double().var(2).mean(0))


def test_recalibrate_leaves_frozen_layers_and_survives_errors():
    model, good = network(), torch.randn(4, 3, 2, 2)
    normkit.freeze(model, "1")
    before = copy.deepcopy(model.state_dict())
    for batches, error in (([good, good[:, :2]], RuntimeError), ([], normkit.ArgumentError)):
        with pytest.raises(error):
            normkit.recalibrate(model, batches)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert normkit.recalibrate(model, [good]).changed == ["5"]
    assert torch.equal(model[1].running_mean, before["1.running_mean"])


def test_fold_sees_an_output_used_as_another_norms_skip():
    model = folding_block(lambda m, x: m.norm(y := m.conv(x)) + m.second(x, skip=y))
    model.second = normkit.GroupNorm(1, 4)
    assert normkit.fold(model, (torch.randn(2, 4, 4),)).changed == []


def test_fold_under_autocast():
    model, x = network().eval(), torch.randn(2, 3, 4, 5)
    with torch.autocast("cpu"):
        assert normkit.fold(model, (x,)).changed == ["1", "5"]


def test_recalibrate_takes_a_last_batch_of_one():
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    normkit.recalibrate(norm, x.split(2))
    torch.testing.assert_close(norm.running_mean, x.mean(0))
