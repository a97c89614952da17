"""The observed step: what it measures, what it can see, and that it leaves no trace."""

import collections
import copy
import json
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from normkit.lab.doctor import examine_model
from normkit.lab.factories import build_model
from tests.diagnosis.support import Lambda, batch, codes, healthy, llama, tokens
from tests.models import MODELS


def test_nothing_is_touched():
    model, x = healthy(), batch().requires_grad_()
    model.insert(2, normkit.BatchInstanceNorm2d(8))[2].gate.data.fill_(2)
    model[1].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[0].weight.register_hook(lambda gradient: pytest.fail("a parameter's hook ran"))
    criterion, optimizer = nn.Linear(4, 1), torch.optim.AdamW(model.parameters())
    before, random_state, settings = copy.deepcopy(model), torch.get_rng_state(), optimizer.state_dict()
    with torch.no_grad():
        options = {"loss": lambda y: criterion(y).sum(), "optimizer": optimizer, "other_inputs": (x * 2,)}
        report = normkit.doctor(model, (x,), **options)
    assert all(depth.gradient_norm for depth in report.depths) and optimizer.state_dict() == settings
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert torch.equal(random_state, torch.get_rng_state()) and not model[1]._forward_hooks
    assert (model[0].weight.grad == 1).all() and model[5].weight.grad is criterion.weight.grad is x.grad is None


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_what_a_forward_changes_is_put_back(trains, fails):
    def forward(self, x):
        self.conv.weight.data.clamp_(-0.01, 0.01)
        self.steps.add_(1)
        self.frames.append(x.zero_())
        self.cache.seen.append(1)
        return self.conv(x[:, :2] if fails else x)

    state = {"steps": torch.zeros(()), "frames": collections.deque(), "cache": types.SimpleNamespace(seen=[])}
    model, x = Lambda(forward, conv=nn.Conv2d(3, 8, 1).requires_grad_(trains), **state), batch()
    weight = model.conv.weight.clone()
    try:
        normkit.doctor(model, (x,))
    except RuntimeError:
        assert fails
    assert torch.equal(weight, model.conv.weight) and x.any()
    assert (model.steps, len(model.frames), model.cache.seen) == (0, 0, [])


def test_a_backward_pass_that_is_still_to_come_is_not_spoiled():
    model = healthy()
    loss = model(batch()).sum()
    normkit.doctor(model, (batch(),))
    loss.backward()
    assert model[0].weight.grad.any()


def test_the_profile_is_that_of_the_real_step():
    model, x = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 2)), torch.randn(9, 5)
    first = normkit.doctor(model, (x,), loss=lambda y: y.square().sum()).depths[0]
    hidden = model[0](x)
    (gradient,) = torch.autograd.grad(model[2](hidden.relu()).square().sum(), hidden)
    expected = hidden.mean(), hidden.var(correction=0), gradient.norm(), max(x.abs().max(), hidden.abs().max())
    measured = [first.mean, first.variance, first.gradient_norm, first.peak]
    assert measured == pytest.approx([value.item() for value in expected], rel=1e-4)


def test_huge_float64_activations_are_measured():
    x = torch.randn(8, 4, dtype=torch.float64) * 1e200
    assert normkit.doctor(nn.Linear(4, 4).double(), (x,)).depths[0].variance == torch.inf


def test_shift_between_batches_and_between_checkpoints():
    model, x = healthy(), batch()
    shifts = {shift.layer: shift for shift in normkit.doctor(model, (x,), other_inputs=(x * 3,)).shifts}
    assert [shifts[name].range for name in ("0", "1", "4")] == pytest.approx([3, 3, 1], rel=1e-3)

    report = normkit.doctor(model, (x,), other_state=model.state_dict() | {"4.weight": model[4].weight * 2})
    assert [shift.layer for shift in report.shifts if abs(shift.range - 1) > 0.01] == ["5"]
    assert "'5' shifts most" in str(report) and json.loads(json.dumps(report.to_dict(), allow_nan=False))["norms"] == 2


def test_the_plot_names_layers_marks_findings_and_keeps_norms_apart(tmp_path):
    model, x = llama(), tokens()
    model.layers[1].input_layernorm.variance_epsilon = 1.0
    report = normkit.doctor(model, (x,), other_inputs=(x.flip(1),))
    figure = report.plot(tmp_path / "plot.png")
    norms, others = ([label.get_text() for label in panel.get_xticklabels()] for panel in figure.axes[-2:])
    assert (norms, others) == tuple([d.layer for d in report.depths if d.is_norm == kind] for kind in (True, False))
    assert figure.legends[0].get_texts()[0].get_text() == "eps-dominates (warning): layers.1.input_layernorm"

    lines = {line.get_label(): line for line in figure.axes[2].lines}  # the variance of the norms
    expected = [depth.variance for depth in report.depths if depth.layer.endswith("input_layernorm")]
    (mark,) = [line for line in lines.values() if line.get_marker() == "o"]
    assert list(lines["*.input_layernorm"].get_ydata()) == expected and mark.get_xydata().tolist() == [[2, expected[1]]]
    assert (tmp_path / "plot.png").stat().st_size > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [nn.ReLU(), nn.ModuleDict({"$\\a$": nn.Linear(6, 6)})])
def test_odd_models_are_plotted(model, tmp_path):
    whole = Lambda(lambda self, x: [layer(x) for layer in self.inner.children()], inner=model)
    normkit.doctor(whole, (batch() * torch.inf,)).plot(tmp_path / "plot.svg")
    assert (tmp_path / "plot.svg").stat().st_size > 0


def wrap(model):
    for module in model.modules():
        module.forward = lambda *args, inner=module.forward, **kwargs: inner(*args, **kwargs)


def offload(model):
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")


def hook_and_unhook(model):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in model.modules():
        hooks.remove_hook_from_module(hooks.add_hook_to_module(module, hooks.ModelHook()))


def compile_in_place(model):
    next(model.children()).compile(backend=lambda *_: pytest.fail("doctor compiled"))


@pytest.mark.parametrize(
    "change", [wrap, offload, hook_and_unhook, compile_in_place, normkit.accelerate, normkit.save_memory]
)
@pytest.mark.parametrize("kind", ["convolutions", "llama"])
def test_hooks_offloading_and_rewrites_hide_nothing(change, kind):
    model, x = (llama(rms_norm_eps=0.1), tokens()) if kind == "llama" else (healthy(), batch(2) * 9)
    if kind != "llama":
        model[0].bias = nn.Parameter(torch.ones(8))
    expected, y = normkit.doctor(model, (x,)), copy.deepcopy(model).eval()(x)[0]
    change(model)
    report = normkit.doctor(model, (x,))
    assert [(f.code, f.layer) for f in report.findings] == [(f.code, f.layer) for f in expected.findings] != []
    assert [d.gradient_norm for d in report.depths] == pytest.approx([d.gradient_norm for d in expected.depths], 1e-3)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(model.eval()(x)[0], y)


def test_a_patch_that_freezes_a_norm_is_seen():
    norm = nn.BatchNorm2d(3)
    norm.forward = lambda x: F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    assert codes(norm, batch(2)) == []


@pytest.mark.parametrize("create_graph", [True, False])
def test_a_forward_that_differentiates(create_graph):
    def forces(self, x):
        energy = self.net(x.requires_grad_()).tanh().sum()
        return energy, torch.autograd.grad(energy, x, create_graph=create_graph)[0]

    report = normkit.doctor(Lambda(forces, net=healthy()), (batch(2),))
    assert {finding.code for finding in report.findings} == {"small-batch"}
    assert all(depth.gradient_norm for depth in report.depths)


def test_a_model_without_a_backward_pass_still_gets_its_findings():
    report = normkit.doctor(Lambda(lambda self, x: self.net(x).exp().add_(1), net=healthy()), (batch(2),))
    assert {finding.code for finding in report.findings} == {"small-batch"} and "backward pass failed" in str(report)


def test_a_teacher_that_runs_in_inference_mode():
    teacher = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
    model = Lambda(lambda self, x: torch.inference_mode()(self.teacher)(x), teacher=teacher)
    assert codes(model, batch(2)) == ["small-batch"]


def test_the_report_says_what_it_could_not_see():
    mapped = Lambda(lambda self, x: torch.vmap(self.norm)(x), norm=nn.LayerNorm(6))
    assert "torch.func" in str(normkit.doctor(mapped, (batch(),)))
    jagged = torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)
    assert "nested" in str(normkit.doctor(nn.LayerNorm(4), (jagged,)))
    model = healthy()
    pytest.importorskip("accelerate").cpu_offload(model.eval(), "cpu", offload_buffers=True)
    assert "statistics offloaded" in str(normkit.doctor(model, (batch(),)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_examined_is_named():
    with pytest.raises(normkit.ArgumentError, match="TorchScript"):
        normkit.doctor(torch.jit.script(nn.BatchNorm2d(3)), (batch(),))
    with pytest.raises(normkit.ArgumentError, match="loss must return a tensor"):
        normkit.doctor(healthy(), (batch(),), loss=lambda y: y.sum().item())
    for x in (batch(), batch().to("meta")):
        with pytest.raises(normkit.ArgumentError, match="meta device"):
            normkit.doctor(healthy().to("meta"), (x,))


def test_the_command_starts_the_decoder_of_a_speech_model(tmp_path):
    sizes = {"vocab_size": 9, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4}
    pytest.importorskip("transformers").WhisperConfig(
        **sizes, pad_token_id=0, decoder_start_token_id=1
    ).save_pretrained(tmp_path)
    report, _ = examine_model(f"hf:{tmp_path}", {"--input": [(2, 80, 8)]}, {}, None, True)
    assert report.depths[-1].layer == "decoder.layer_norm"


@pytest.mark.parametrize("name", ["bert", "gpt2", "gemma", "t5", "vae"])
def test_fresh_real_models_have_no_findings(name):
    model, kwargs, args = MODELS[name]()
    assert codes(model, args, kwargs=kwargs) == []


class Opaque(torch.Tensor):
    """As a quantized weight, it knows only the operators that its layer needs."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        assert operator is torch.ops.aten.detach.default, operator
        return Opaque(args[0])


def test_a_weight_that_shows_no_values():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    model[1].packed = nn.Parameter(Opaque(model[1].weight), requires_grad=False)
    assert not normkit.doctor(model, (torch.randn(8, 4),)).findings
    assert normkit.doctor(model, (torch.full((8, 4), torch.nan),)).errors


@pytest.mark.parametrize("name", ["resnet_v1.5.py", "random.py"])
def test_a_factory_is_taken_from_its_file_whatever_the_name(name, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / name).write_text("from torch import nn\nbuild = lambda: nn.LayerNorm(7)\n")
    assert build_model(f"{tmp_path / name}:build").model.normalized_shape == (7,)
