"""How `auto`, `accelerate` and the compile backend follow stored verdicts."""

import types

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import normkit
from normkit.backends.triton import tuned
from normkit.backends.triton.kinds import Kind
from normkit.compile.backend import backend as compile_backend
from normkit.lab.files import write_json
from normkit.ops.select import select
from normkit.spec import checks
from normkit.tuning.samples import Sample
from normkit.tuning.timing import _as_torchs_layers
from tests import formulas
from tests.ops.costs import cost_of
from tests.support import assert_near, interleave

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter"),
    pytest.mark.usefixtures("like_a_gpu"),
]

CPU = torch.device("cpu")


def store(*keys, box=(4, 16, 64, 256), modes=tuned.MODES, device=CPU):
    setup = tuned.setup_of(device)
    verdict = {"outcome": "right", "faster": {mode: [box] * (mode in modes) for mode in tuned.MODES}}
    path = tuned.path_for(setup)
    path.parent.mkdir(exist_ok=True)
    write_json(path, tuned.contents(setup, dict.fromkeys(keys, verdict)))
    tuned.read_again()
    return path


@pytest.fixture
def reaches_triton(on_triton):
    def ask(call):
        on_triton.clear()
        call()
        return bool(on_triton)

    return ask


def test_only_that_kind_size_and_mode(reaches_triton):
    store("layer+relu float32 contiguous", modes=["training"])

    def layer_norm(shape=(8, 8), dtype=torch.float32, weight_dtype=torch.float32, act="relu", **keywords):
        weight = torch.ones(shape[-1], dtype=weight_dtype, requires_grad=True)
        return normkit.functional.layer_norm(torch.randn(shape, dtype=dtype), weight=weight, act=act, **keywords)

    assert reaches_triton(layer_norm) and reaches_triton(lambda: layer_norm((16, 16)))
    assert not reaches_triton(torch.no_grad()(layer_norm))
    for other in (
        *({"shape": shape} for shape in ((7, 8), (33, 8), (32, 2), (4, 32))),
        *({name: torch.float16} for name in ("dtype", "weight_dtype", "out_dtype")),
        {"act": "silu"},
        {"skip": torch.ones(8, 8)},
    ):
        assert not reaches_triton(lambda other=other: layer_norm(**other)), other


@pytest.mark.parametrize("first", [(8, 8), (64, 8)])
def test_a_layer_that_has_a_shortcut_still_goes_by_size(reaches_triton, first):
    store("layer float32 contiguous")
    norm = normkit.LayerNorm(8)
    for shape in (first, first, first, (64, 8), (8, 8), (7, 8), *[first] * 5):
        assert reaches_triton(lambda shape=shape: norm(torch.randn(shape))) == (shape == (8, 8))
    assert norm._shortcut.take(norm, (torch.randn(first),), {}) is not None


def test_layouts_and_pooling_rules(on_triton):
    store("rule float32 channels-last")
    norm, x = normkit.SwitchableNorm1d(4), torch.randn(4, 4, 5)
    norm(x)
    normkit.extend.plane_moments(interleave(x))
    assert on_triton == []
    assert_near(norm(interleave(x)), formulas.switchable_norm(x.double(), *torch.ones(2, 3).double()))
    assert on_triton == ["plane_moments", "plane_affine", "update"] and norm.num_batches_tracked == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, _: path.write_bytes(path.read_bytes()[:100]),
        lambda path, _: path.write_bytes(b"\xff\x00"),
        lambda path, _: path.write_text("[]"),
        lambda path, _: path.write_text(path.read_text().replace("256", "956")),
        lambda path, _: (path.unlink(), path.mkdir()),
        lambda _, patch: patch.setattr(tuned, "_driver", lambda: "newer"),
        lambda _, patch: patch.setattr(tuned, "_gpu", lambda _: "another"),
        lambda _, patch: patch.setattr("torch.__version__", "3"),
        lambda _, patch: patch.setattr("triton.__version__", "4"),
        lambda _, patch: patch.setattr("normkit.release.VERSION", "9"),
    ],
)
def test_a_damaged_or_stale_file_means_torchs_operators(spoil, monkeypatch, reaches_triton):
    spoil(store("layer float32 contiguous"), monkeypatch)
    assert not reaches_triton(lambda: normkit.LayerNorm(8)(torch.randn(8, 8)))
    assert "`normkit tune` turns on" in str(normkit.accelerate(nn.LayerNorm(8)))


def test_a_repeated_call_goes_straight_to_the_launcher(monkeypatch, reaches_triton):
    store("layer float32 contiguous")
    norm, x = normkit.LayerNorm(8), torch.randn(8, 8)
    norm(x)
    with monkeypatch.context() as patch:
        patch.delattr(checks, "call")
        assert reaches_triton(lambda: norm(x))
    with pytest.raises(normkit.ArgumentError, match="weight must have shape"):
        normkit.functional.layer_norm(x, 8, nn.Parameter(torch.ones(9)), norm.bias)
    with pytest.raises(TypeError, match="must be a tensor"):
        normkit.functional.layer_norm(x, 8, 1.0)
    store()
    assert not reaches_triton(lambda: norm(x))


def test_each_gpu_has_its_own_verdicts(monkeypatch):
    def properties(device):
        return types.SimpleNamespace(name=f"model {device.index}", multi_processor_count=132)

    with FakeTensorMode():
        inputs = [torch.empty(8, 8, device=f"cuda:{index}") for index in range(2)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    store("layer float32 contiguous", device=inputs[1].device)
    call = normkit.spec.families.ROWWISE, normkit.spec.options.Rowwise((8,), 1e-5, "std")
    assert [select(*call, {"x": x}).backend.name for x in inputs] == ["native", "triton"]


def test_dynamic_shapes_compile_once_for_each_side_of_a_verdict(reaches_triton):
    store("layer float32 contiguous", "rms+relu float32 contiguous", box=(4, 16, 64, 2**30))
    torch.compiler.reset()
    graphs, layer, rms = [], normkit.LayerNorm(8), normkit.RMSNorm(8, 1e-5)

    def record(graph, _):
        graphs.append(graph.code.count("normkit.rowwise"))
        return graph

    compiled = torch.compile(lambda x: rms(rms(layer(x)), act="relu"), fullgraph=True, dynamic=True, backend=record)
    for rows in (3, 9, 7, 12, 40):
        x = torch.randn(rows, 8)
        assert reaches_triton(lambda x=x: compiled(x)) == (rows >= 8)
    assert graphs == [0, 2]
    assert_near(compiled(x), formulas.rms_norm(formulas.rms_norm(formulas.layer_norm(x.double()))).relu())


@pytest.mark.parametrize(
    "library, name, calls", [(nn, "batch+relu", 1), (nn, "batch", 1), (nn, "batch+silu", 0), (normkit, "batch", 1)]
)
def test_the_compile_backend_fuses_as_far_as_a_verdict_reaches(library, name, calls, on_triton):
    store(f"{name} float32 contiguous")
    torch.compiler.reset()
    norm, x = library.BatchNorm1d(4, momentum=1.0), torch.randn(4, 4, 5)
    compiled = torch.compile(lambda x: norm(x).relu(), fullgraph=True, backend=compile_backend)
    assert_near(compiled(x), formulas.batch_norm(x.double(), act="relu"))
    assert on_triton == ["channelwise"] * calls
    assert_near(norm.running_var, x.double().var((0, 2)))
    if library is normkit:
        compiled(x * torch.nan)
        assert norm.skipped_updates.tolist() == [1, 1]


class HandWritten(nn.Module):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def test_accelerate_says_what_ran_and_how_to_check_the_rest():
    store("batch+relu float32 contiguous", "group float32 contiguous")
    parts = nn.BatchNorm1d(4), nn.ReLU(), nn.GroupNorm(2, 4), nn.SiLU(), nn.LayerNorm(5), HandWritten()
    report = normkit.accelerate(nn.Sequential(*parts), (torch.randn(4, 4, 5),))
    assert [entry.detail for entry in report][:2] == ["batch norm, fused with relu", "group norm"]
    assert report.changed == ["0", "2"]
    for entry, name in zip(list(report)[2:], ("layer", "rms"), strict=True):
        assert f"`normkit tune --kinds {name} --dtypes float32`" in entry.detail


@pytest.mark.parametrize("norm", [HandWritten(), nn.LocalResponseNorm(2), nn.RMSNorm(5)], ids=str)
def test_verdicts_for_other_kinds_leave_an_accelerated_norm_as_it_was(norm):
    store("group float32 contiguous")
    model, x = nn.Sequential(norm, nn.ReLU()), torch.randn(4, 4, 5)
    before = cost_of(lambda: model(x.clone().requires_grad_()))
    normkit.accelerate(model)
    model.zero_grad()
    assert cost_of(lambda: model(x.clone().requires_grad_())) == before


def test_tune_times_triton_against_torchs_own_node():
    sample = Sample(Kind("layer", "float32", "contiguous"), (2, 4), CPU)
    assert _as_torchs_layers(sample)()["y"].grad_fn.name() == "NativeLayerNormBackward0"
    assert sample.call(sample.options, sample.operands)["y"].grad_fn.name() != "NativeLayerNormBackward0"
