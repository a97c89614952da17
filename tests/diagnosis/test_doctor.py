import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.surgery.models import MODELS, photos


def batch(samples=16):
    return torch.randn(samples, 3, 6, 6)


def healthy():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))
    model.extend([nn.Conv2d(8, 8, 3, bias=False), normkit.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 4)])
    for _ in range(40):
        model(batch())
    return model


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def feed_nan(model):
    for _ in range(3):
        model[5](torch.full((4, 8, 2, 2), torch.nan))


def with_bias(model):
    model[0].bias = nn.Parameter(torch.full((8,), 0.1))
    model[1].running_mean += 0.1


def degenerate(model):
    model[4], model[5], model[7] = nn.Conv2d(8, 8, 4, bias=False), nn.GroupNorm(8, 8), nn.Linear(8, 4)


# code, layer, severity, and how to plant it, which may give another model or input
FAULTS = [
    ("small-batch", "1", "warning", lambda model: batch(2)),
    ("stale-statistics", "5", "warning", lambda model: model.eval()[5].running_mean.add_(5) is None),
    ("stale-statistics", "1", "warning", lambda model: model[1].running_var.mul_(50) is None),
    ("nonfinite-statistics", "1", "error", lambda model: model.eval()[1].running_var[2:3].fill_(torch.nan) is None),
    ("skipped-updates", "5", "warning", feed_nan),
    ("low-precision-statistics", "1", "warning", lambda model: model.bfloat16() and batch().bfloat16()),
    ("frozen-but-updating", "1", "warning", lambda model: model[1].requires_grad_(False) is None),
    ("updated-twice", "1", "warning", lambda model: Checkpointed(*model)),
    ("updated-twice", "1", "warning", lambda model: model.insert(3, model[1]) is None),
    ("degenerate", "5", "error", degenerate),
    ("bias-before-norm", "1", "note", with_bias),
]


def test_a_healthy_model_has_no_findings():
    for training in (True, False):
        assert normkit.doctor(healthy().train(training), (batch(),)).findings == []


@pytest.mark.parametrize("code, layer, severity, plant", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_is_found_and_its_fix_clears_it(code, layer, severity, plant):
    model = healthy()
    planted = plant(model)
    model, x = planted if isinstance(planted, nn.Module) else model, planted if torch.is_tensor(planted) else batch()
    finding = next(finding for finding in normkit.doctor(model, (x,)).findings if finding.code == code)
    assert (finding.layer, finding.severity) == (layer, severity)
    exec(finding.fix, {"model": model, "normkit": normkit, "batches": [batch().to(x.dtype) for _ in range(8)]})
    assert code not in [finding.code for finding in normkit.doctor(model, (x,)).findings]


@pytest.mark.parametrize(
    "code, gain", [("vanishing-gradient", 0.3), ("exploding-gradient", 5), ("exploding-gradient", 1e3)]
)
def test_gradients_and_both_fixes(code, gain):
    layers = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(20)]
    model, x = nn.Sequential(*layers), torch.randn(16, 32)
    for layer in layers:
        nn.init.normal_(layer[0].weight, std=gain / 4)
    assert [finding.code for finding in normkit.doctor(model, (x,)).findings] == [code]
    residual = nn.Sequential(*[normkit.PreNorm(normkit.LayerNorm(32), layer) for layer in layers])
    assert gain > 100 or normkit.doctor(residual, (x,)).findings == []
    for layer in layers:
        nn.init.kaiming_normal_(layer[0].weight)
    assert normkit.doctor(model, (x,)).findings == []


def test_a_bias_that_something_else_reads_is_no_finding():
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](y := self[0](x)) + y

    assert normkit.doctor(Branching(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)), (batch(),)).findings == []


def test_a_degenerate_layer_that_raises_is_a_finding_and_other_failures_are_raised():
    assert normkit.doctor(nn.InstanceNorm2d(3), (torch.randn(8, 3, 1, 1),)).errors[0].code == "degenerate"
    with pytest.raises(RuntimeError, match="channels"):
        normkit.doctor(healthy(), (torch.randn(8, 5, 6, 6),))


def test_made_up_input_does_not_judge_the_statistics():
    assert normkit.doctor(healthy().eval(), (batch() * 9 + 9,), real_data=False).findings == []


def test_nothing_is_touched():
    model, x = healthy(), batch().requires_grad_()
    model.insert(2, normkit.BatchInstanceNorm2d(8))[2].gate.data.fill_(2)
    model[1].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        report = normkit.doctor(model, (x,), other_inputs=(x * 2,))
    assert all(depth.gradient_norm for depth in report.depths)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert torch.equal(random_state, torch.get_rng_state()) and x.grad is None and not model[1]._forward_hooks
    assert (model[0].weight.grad == 1).all() and model[5].weight.grad is None


def test_the_profile_is_that_of_the_real_step():
    model, x = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 2)), torch.randn(9, 5)
    first = normkit.doctor(model, (x,), loss=lambda y: y.square().sum()).depths[0]
    hidden = model[0](x)
    (gradient,) = torch.autograd.grad(model[2](hidden.relu()).square().sum(), hidden)
    expected = [value.item() for value in (hidden.mean(), hidden.var(correction=0), gradient.norm())]
    assert [first.mean, first.variance, first.gradient_norm] == pytest.approx(expected, rel=1e-4)


def test_shift_between_batches_and_between_checkpoints(tmp_path):
    model, x = healthy(), batch()
    shifts = {shift.layer: shift for shift in normkit.doctor(model, (x,), other_inputs=(x * 3,)).shifts}
    assert [shifts[name].range for name in ("0", "1", "4")] == pytest.approx([3, 3, 1], rel=1e-3)

    report = normkit.doctor(model, (x,), other_state=model.state_dict() | {"4.weight": model[4].weight * 2})
    assert [shift.layer for shift in report.shifts if abs(shift.range - 1) > 0.01] == [
        "5"
    ] and "'5' shifts most" in str(report)
    assert len(report.plot(tmp_path / "plot.png").axes) == 4 and (tmp_path / "plot.png").stat().st_size > 0
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["norms"] == 2


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "vae", "convnext_tiny"])
def test_fresh_real_models_raise_no_warning(name):
    model, kwargs, args = MODELS[name]()
    assert {finding.severity for finding in normkit.doctor(model, args, kwargs=kwargs).findings} <= {"note"}


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
@pytest.mark.parametrize("training, samples", [(False, 1), (False, 2), (False, 8), (True, 8)])
def test_pretrained_models_on_photographs(name, training, samples):
    model = pytest.importorskip("timm").create_model(f"hf_hub:timm/{name}", pretrained=True).train(training)
    assert normkit.doctor(model, (photos()[:samples],)).findings == []
    assert "stale-statistics" in [
        finding.code for finding in normkit.doctor(model, (photos()[:samples] * 50 + 120,)).findings
    ]


@pytest.mark.parametrize("code, value", [("stale-statistics", 9), ("nonfinite-statistics", torch.nan)])
@pytest.mark.parametrize("in_eval, affine", [(True, None), (False, False), (False, True), (True, True)])
def test_the_fix_reaches_a_frozen_layer_and_leaves_it_frozen(code, value, in_eval, affine):
    model = healthy()
    model[5].train(not in_eval).running_mean.fill_(value)
    if affine is not None:
        normkit.freeze(model, "5", affine=affine)
    (finding,) = normkit.doctor(model, (batch(),)).findings
    exec(finding.fix, {"model": model, "normkit": normkit, "batches": [batch() for _ in range(8)]})
    assert finding.code == code and normkit.doctor(model, (batch(),)).findings == []
    assert not model[5].training and model[5].weight.requires_grad == (not affine)


def test_values_that_are_not_finite_are_traced_to_their_source():
    model = healthy().eval()
    assert "The input already" in normkit.doctor(model, (batch() * torch.nan,)).errors[0].message
    model[4].weight.data[0] = torch.nan
    assert "'4.weight'" in normkit.doctor(model, (batch(),)).errors[0].message


def test_an_infinite_attention_mask_hides_no_gradient():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 4, enable_nested_tensor=False)
    model.layers[2].norm2.weight.data.fill_(1e-9)
    inputs = torch.randn(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5)
    assert [finding.code for finding in normkit.doctor(model, inputs).findings] == ["vanishing-gradient"]


def test_an_untrained_model_in_eval_needs_statistics():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)) for _ in range(30)]).eval()
    x = torch.randn(256, 32)
    (finding,) = normkit.doctor(model, (x,), real_data=False).findings
    exec(finding.fix, {"model": model, "normkit": normkit, "batches": [x]})
    assert finding.code == "vanishing-gradient" and normkit.doctor(model, (x,)).findings == []


def test_a_bias_along_another_axis_is_no_finding():
    assert normkit.doctor(nn.Sequential(nn.Conv1d(8, 16, 1), nn.BatchNorm1d(5)), (torch.randn(8, 5),)).findings == []


def test_huge_float64_activations_are_measured():
    x = torch.randn(8, 4, dtype=torch.float64) * 1e200
    assert normkit.doctor(nn.Linear(4, 4).double(), (x,)).depths[0].variance == torch.inf


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_examined_is_named():
    with pytest.raises(normkit.ArgumentError, match="TorchScript"):
        normkit.doctor(torch.jit.script(nn.BatchNorm2d(3)), (batch(),))
    with pytest.raises(normkit.ArgumentError, match="loss must return a tensor"):
        normkit.doctor(healthy(), (batch(),), loss=lambda y: y.sum().item())
