import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import normkit
from normkit.surgery import swap as swapping
from tests.surgery.hand_written import NORMS, hand_written
from tests.surgery.models import (
    Transposing,
    network,
)

METHODS = ["batch", "instance", "group", "layer", "channel", "switchable", "batch-instance"]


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


def test_sync_reports_what_it_cannot_convert():
    model = nn.ModuleList([nn.BatchNorm2d(3, momentum=None), nn.SyncBatchNorm(3), Transposing(3), nn.GroupNorm(1, 3)])
    assert normkit.sync(model).changed == ["0", "1"]
    assert type(model[0]) is normkit.SyncBatchNorm and model[0].momentum is None
