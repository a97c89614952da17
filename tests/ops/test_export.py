import copy

import pytest
import torch
from torch import fx, nn

import normkit
from tests.ops.every_layer import EveryLayer, example
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def model():
    model = EveryLayer()
    model(*example(4))
    return model.eval()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_export_holds_only_standard_operators(model, strict, training):
    free = {0: torch.export.Dim("samples", min=2)}
    program = torch.export.export(
        copy.deepcopy(model.train(training)), example(3), dynamic_shapes=(free, free), strict=strict
    )
    assert not [node for node in program.graph.nodes if "normkit" in str(node.target)]
    exported, inputs = program.module(), [torch.cat([tensor, tensor]) for tensor in example(3)]
    torch.testing.assert_close(exported(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(exported.state_dict(), {key: model.state_dict()[key] for key in exported.state_dict()})


def test_saved_graphs_run_without_normkit(model, tmp_path):
    inputs = example(3)
    torch.export.save(torch.export.export(model, example(3)), tmp_path / "model.pt2")
    torch.jit.trace(model, example(3)).save(tmp_path / "traced.pt")
    torch.save((inputs, model(*inputs)), tmp_path / "data.pt")
    code = """
import sys, torch
sys.modules["normkit"] = None
inputs, expected = torch.load("data.pt")
for model in (torch.export.load("model.pt2").module(), torch.jit.load("traced.pt")):
    torch.testing.assert_close(model(*inputs), expected, rtol=1e-4, atol=1e-4)
"""
    run_python(code, cwd=tmp_path)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_serves_other_sizes(model):
    inputs = example(5)
    torch.testing.assert_close(torch.jit.trace(model, example(3))(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime(model, tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    if dynamo and torch.__version__ < "2.12":
        pytest.skip("this exporter fails on 1 + weight, in any model")
    torch.onnx.export(model, example(3), tmp_path / "model.onnx", input_names=["x", "mask"], dynamo=dynamo)
    x, mask = example(3)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy(), "mask": mask.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x, mask), rtol=1e-4, atol=1e-4)


def test_symbolic_trace_follows_the_mode(model):
    traced = fx.symbolic_trace(copy.deepcopy(model))
    for training in (True, False):
        inputs = example(3)
        torch.testing.assert_close(traced.train(training)(*inputs), model.train(training)(*inputs))
    torch.testing.assert_close(traced.state_dict(), model.state_dict())


def test_symbolic_trace_of_a_layer_itself():
    norm, x = normkit.BatchNorm1d(3), torch.randn(8, 3)
    traced = fx.symbolic_trace(copy.deepcopy(norm))
    for training in (True, False):
        assert torch.equal(traced.train(training)(x), norm.train(training)(x))


def test_symbolic_trace_applies_hooks_and_overrides_once():
    class Doubled(normkit.LayerNorm):
        def forward(self, x):
            return super().forward(x) * 2

    model, x = nn.Sequential(normkit.BatchNorm1d(3), nn.Tanh(), Doubled(3)), torch.randn(8, 3)
    model[0].register_forward_hook(lambda _, inputs, output: output + 1)
    assert torch.equal(fx.symbolic_trace(model)(x), model(x))
