"""The findings about running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.diagnosis.support import Lambda, batch, codes, found, found_and_fixed, healthy, run_fix, settled


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def feed_nan(model):
    for _ in range(3):
        model[5](torch.full((4, 8, 2, 2), torch.nan))


# code, layer, severity, and how to plant it, which may give another model or input
FAULTS = [
    ("stale-statistics", "5", "warning", lambda model: model.eval()[5].running_mean.add_(5) is None),
    ("stale-statistics", "5", "warning", lambda model: model[5].running_mean.add_(5) is None),
    ("stale-statistics", "1", "warning", lambda model: model[1].running_var.mul_(50) is None),
    ("nonfinite-statistics", "1", "error", lambda model: model.eval()[1].running_var[2:3].fill_(torch.nan) is None),
    ("skipped-updates", "5", "warning", feed_nan),
    ("low-precision-statistics", "1", "warning", lambda model: model.bfloat16() and batch().bfloat16()),
    ("frozen-but-updating", "1", "warning", lambda model: model[1].requires_grad_(False) is None),
    ("updated-twice", "1", "warning", lambda model: Checkpointed(*model)),
    ("updated-twice", "1", "warning", lambda model: model.insert(3, model[1]) is None),
    ("momentum-as-decay", "5", "warning", lambda model: setattr(model[5], "momentum", 0.99)),
    ("momentum-as-decay", "1", "warning", lambda model: setattr(model[1], "momentum", 0.8)),
    ("momentum-as-decay", "1", "note", lambda model: setattr(model.eval()[1], "momentum", 0.9)),
]


def test_a_healthy_model_has_no_findings():
    for training in (True, False):
        assert codes(healthy().train(training), batch()) == []


@pytest.mark.parametrize("code, layer, severity, plant", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_is_found_and_its_fix_clears_it(code, layer, severity, plant):
    model = healthy()
    planted = plant(model)
    model, x = planted if isinstance(planted, nn.Module) else model, planted if torch.is_tensor(planted) else batch()
    finding = found_and_fixed(code, model, x, [batch().to(x.dtype) for _ in range(4)])
    assert (finding.layer, finding.severity) == (layer, severity)


@pytest.mark.parametrize("momentum", [None, 0.01, 0.5, 1.0])
def test_momenta_that_are_meant(momentum):
    assert codes(nn.BatchNorm2d(3, momentum=momentum), batch()) == []


@pytest.mark.parametrize("code, value", [("stale-statistics", 9), ("nonfinite-statistics", torch.nan)])
@pytest.mark.parametrize("in_eval, affine", [(True, None), (False, False), (False, True), (True, True)])
def test_the_fix_reaches_a_frozen_layer_and_leaves_it_frozen(code, value, in_eval, affine):
    model = healthy()
    model[5].train(not in_eval).running_mean.fill_(value)
    if affine is not None:
        normkit.freeze(model, "5", affine=affine)
    (finding,) = normkit.doctor(model, (batch(),)).findings
    run_fix(finding, model, [batch() for _ in range(4)])
    assert finding.code == code and codes(model, batch()) == []
    assert not model[5].training and model[5].weight.requires_grad == (not affine)


def test_made_up_input_does_not_judge_the_statistics():
    report = normkit.doctor(healthy().eval(), (batch() * 9 + 9,), real_data=False)
    assert report.findings == [] and "made up" in str(report)


@pytest.mark.parametrize("training", [True, False])
def test_statistics_that_are_off_from_the_first_norm_point_to_the_preprocessing(training):
    model = healthy().train(training)
    first, *later = found("stale-statistics", model, batch() * 58 + 120)
    assert first.layer == "1" and "preprocessing" in first.fix.splitlines()[0]
    assert all(finding.severity == "note" and "preprocessing" not in finding.fix for finding in later)
    model[5].running_mean += 5
    assert "preprocessing" not in found("stale-statistics", model, batch())[0].fix


def test_pictures_in_bytes_have_a_preprocessing_too():
    model = Lambda(lambda self, x: self.net(x.float()), net=healthy()).eval()
    assert "preprocessing" in found("stale-statistics", model, torch.randint(256, (16, 3, 6, 6)).byte())[0].fix


def test_each_input_has_a_first_norm():
    towers = Lambda(lambda self, x, y: self.a(x) + self.b(y), a=healthy(), b=healthy()).eval()
    first = found("stale-statistics", towers, (batch(), batch() * 58))[0]
    assert first.layer == "b.1" and "preprocessing" in first.fix


def test_an_unusual_batch_in_training_mode_does_not_make_later_statistics_stale():
    def pairs(shared=1.0, apart=0.03):
        return torch.randn(256, 1) * shared + torch.randn(256, 2) * apart

    difference = nn.Linear(2, 1, bias=False)
    difference.weight.data = torch.tensor([[1.0, -1.0]])
    model = settled(nn.Sequential(nn.BatchNorm1d(2), difference, nn.BatchNorm1d(1, momentum=None)), pairs)
    # The first norm doubles this batch, so the last sees 3.6 times its usual spread. In eval it would see 1.8.
    assert codes(model, pairs(0.5, 0.054)) == [] and codes(model, pairs(1, 0.108)) == ["stale-statistics"]


def test_a_norm_that_transposes_is_judged_on_what_it_normalizes():
    model = settled(ChannelsLast(4), lambda: torch.randn(8, 4, 4) + torch.arange(4) * 9, 80).eval()
    x = torch.randn(8, 4, 4) + torch.arange(4) * 9
    assert codes(model, x) == [] and codes(model, x + 3) == ["stale-statistics"]


def test_instance_norm_is_judged_by_the_variance_within_an_instance():
    def make():
        return batch(64) + torch.randn(64, 3, 1, 1) * 3

    assert codes(settled(nn.InstanceNorm2d(3, track_running_stats=True), make).eval(), make()) == []


def test_constant_statistics_may_be_a_little_off():
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d
    model = nn.Sequential(nn.GroupNorm(1, 3), frozen(3))
    model[1].running_mean += 1.5
    assert codes(model, batch()) == []
    model[1].running_mean += 5
    assert codes(model, batch()) == ["stale-statistics"]


def averaged_copy(kind):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), kind(8))
    next(model[1].parameters()).data.uniform_(0.5, 1.5)
    return copy.deepcopy(model).requires_grad_(False).eval()


@pytest.mark.parametrize(
    "kind",
    [
        nn.BatchNorm2d,
        normkit.BatchRenorm,
        lambda width: nn.InstanceNorm2d(width, affine=True, track_running_stats=True),
    ],
)
@pytest.mark.parametrize("real_data", [True, False])
def test_statistics_that_were_never_updated(kind, real_data):
    assert found_and_fixed("never-updated", averaged_copy(kind), batch(), real_data=real_data).severity == "warning"


@pytest.mark.parametrize("setting, value", [("momentum", 0), ("track_running_stats", False)])
def test_statistics_that_training_never_updates(setting, value):
    model = averaged_copy(nn.BatchNorm2d).train().requires_grad_()
    assert "never-updated" not in codes(model, batch())
    setattr(model[1], setting, value)
    assert found_and_fixed("never-updated", model, batch()).severity == "warning" and getattr(model[1], setting)


def test_an_averaged_copy_that_is_in_training_mode_or_does_not_run():
    assert "never-updated" in codes(averaged_copy(nn.BatchNorm2d).train(), batch())
    model = averaged_copy(nn.BatchNorm2d).train()
    found_and_fixed("frozen-but-updating", model, batch())
    assert codes(model, batch()) == []
    layers = {"live": healthy(), "average": averaged_copy(nn.BatchNorm2d), "unused": nn.BatchNorm2d(3)}
    (finding,) = normkit.doctor(Lambda(lambda self, x: self.live(x), **layers), (batch(),)).findings
    assert (finding.code, finding.layer) == ("never-updated", "average.1")


class HandWritten(nn.Module):
    def __init__(self, width, is_fixed=False):
        super().__init__()
        self.is_fixed, self.gamma = is_fixed, nn.Parameter(torch.ones(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        mean, variance = self.running_mean, self.running_var
        if self.training and not self.is_fixed:
            variance, mean = torch.var_mean(x, (0, 2, 3))
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(variance.detach(), 0.1)
        return ((x.movedim(1, -1) - mean) / (variance.sqrt() + 1e-5) * self.gamma).movedim(-1, 1)


def test_a_batch_norm_that_is_not_recognized_is_judged_by_what_it_does():
    assert found("small-batch", HandWritten(3), batch(2))[0].fix == "Replace it with a Group Norm."
    assert codes(HandWritten(3, is_fixed=True), batch(2)) == []
    assert "never-updated" in codes(averaged_copy(HandWritten), batch())
    model = settled(nn.Sequential(HandWritten(3)))
    assert codes(model, batch()) == [] and codes(model, batch() + 9) == ["stale-statistics"]
    assert "freeze" in found_and_fixed("small-batch", model, batch(2)).fix


def test_a_momentum_that_is_passed_to_torchs_function():
    class Functional(HandWritten):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean, self.running_var, self.gamma, None, self.training, self.momentum)

    model, keras_like = Functional(3), HandWritten(3)
    model.momentum = keras_like.momentum = 0.9
    assert found_and_fixed("momentum-as-decay", model, batch()) and codes(keras_like, batch()) == []


def test_initial_statistics_are_no_fault_of_a_new_model():
    assert codes(nn.BatchNorm2d(3).eval(), batch()) == []
    assert [finding.severity for finding in found("never-updated", nn.BatchNorm2d(3).eval(), batch() * 2)] == ["note"]
    assert found("never-updated", nn.BatchNorm2d(3, affine=False).eval(), batch() * 2)[0].severity == "warning"


@pytest.mark.parametrize(
    "apply", [normkit.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]
)
@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(3, 16, 3), lambda: nn.ConvTranspose2d(3, 16, 3)])
def test_spectral_vectors(apply, layer):
    model = settled(nn.Sequential(apply(layer())), steps=15).eval()
    assert codes(model, batch()) == []
    weight = next(parameter for name, parameter in model.named_parameters() if "orig" in name)
    weight.data.normal_()
    assert codes(model.train(), batch()) == []
    stale = copy.deepcopy(model.eval().state_dict())
    with pytest.raises(normkit.ArgumentError, match="empty"):
        normkit.recalibrate(model, [])
    torch.testing.assert_close(model.state_dict(), stale, rtol=0, atol=0)

    assert found_and_fixed("spectral-vectors", model, batch()).layer == "0"
    model(batch())
    matrix = model[0].weight.movedim(int(isinstance(model[0], nn.ConvTranspose2d)), 0).flatten(1)
    assert torch.linalg.matrix_norm(matrix.double(), 2).item() == pytest.approx(1, abs=0.02)
