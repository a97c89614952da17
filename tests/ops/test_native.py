"""The default path on a GPU costs what torch's layers do. It is counted on the CPU, and on fake CUDA tensors."""

import contextlib
import copy
import importlib

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.acceleration.torch_calls import has_rules_at_stake
from normkit.internals import has_autocast_rule
from tests import formulas
from tests.ops.costs import Launches, cost_of
from tests.support import assert_matches, assert_near

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:.*CUDA is not available")

SHAPE = 2, 4, 5, 6
SAME = {
    "layer": lambda library: library.LayerNorm(6),
    "rms": lambda library: library.RMSNorm(6),
    "group": lambda library: library.GroupNorm(2, 4),
    "instance": lambda library: library.InstanceNorm2d(4),
    "affine instance": lambda library: library.InstanceNorm2d(4, affine=True),
    "untracked batch": lambda library: library.BatchNorm2d(4, track_running_stats=False),
}
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "last"])
each_precision = pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    with normkit.backend("native") if request.param == "cpu" else FakeTensorMode(), torch.device(request.param):
        yield request.param


@contextlib.contextmanager
def autocast(where):
    """`torch.autocast` turns itself off for a GPU that is not there."""
    torch.set_autocast_enabled(where, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(where, False)


def cost(layer, where, precision="float32", layout=torch.contiguous_format, call=lambda layer, x: layer(x)):
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    x = torch.randn(SHAPE, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    with autocast(where) if precision == "autocast" else contextlib.nullcontext():
        return cost_of(lambda: call(layer, x))


@contextlib.contextmanager
def built_in(precision):
    torch.set_default_dtype(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def skip_where_torch_unfuses(name, where, precision):
    if (name, where, precision) == ("rms", "cuda", "autocast") and not has_autocast_rule("rms_norm", "cuda"):
        pytest.skip("this torch leaves its fused operator for mixed dtypes, and normkit does not")


def costs(build, where, precision, layout):
    with built_in(precision):
        layers = build(normkit), build(nn)
    return [cost(layer, where, precision, layout) for layer in layers]


@each_layout
@each_precision
@pytest.mark.parametrize("name", SAME)
def test_the_same_operators_and_memory(where, name, precision, layout):
    skip_where_torch_unfuses(name, where, precision)
    ours, theirs = costs(SAME[name], where, precision, layout)
    if (name, where, layout) == ("group", "cpu", torch.channels_last):  # torch's operator is wrong there
        assert ours.forward == ["clone", *theirs.forward, "clone"] and ours[2:] == theirs[2:]
    else:
        assert ours == theirs


@each_layout
@pytest.mark.parametrize("precision", ["float32", "autocast"])
def test_eval_batch_norm(where, precision, layout):
    def build(library):
        return library.BatchNorm2d(4).eval()

    ours, theirs = costs(build, where, precision, layout)
    assert ours == theirs._replace(forward=["stack", *theirs.forward])  # a copy of the statistics, for backward
    with torch.no_grad():
        ours, theirs = costs(build, where, precision, layout)
    assert ours == theirs


@each_layout
@each_precision
def test_batch_norm_in_training(where, precision, layout):
    ours, theirs = costs(lambda library: library.BatchNorm2d(4), where, precision, layout)
    if precision == "bfloat16":  # the statistics stay float32, so the weight and the bias are cast to match
        assert len(ours.forward) == 12 and ours.saved <= theirs.saved + 5 * 4 * 2
    else:
        assert len(ours.forward) == 10 and ours[1:] == theirs[1:]


@pytest.mark.parametrize(
    "build, most",
    [
        (lambda: normkit.BatchNorm2d(4, momentum=None), 14),
        (lambda: normkit.InstanceNorm2d(4, 1e-5, 0.1, False, True), 11),
    ],
)
def test_other_updates(where, build, most):
    assert len(cost(build(), where).forward) == most


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize(
    "name, fused, apart",
    [
        ("layer", lambda norm, x: norm(x.sin(), residual=x)[0], lambda norm, x: norm(x.sin() + x)),
        ("rms", lambda norm, x: norm(x.sin(), residual=x)[0], lambda norm, x: norm(x.sin() + x)),
        ("group", lambda norm, x: norm(x, act="silu"), lambda norm, x: nn.functional.silu(norm(x))),
        ("untracked batch", lambda norm, x: norm(x, skip=-x, act="relu"), lambda norm, x: (-x + norm(x)).relu()),
    ],
)
def test_fused_keywords_cost_what_their_parts_do(where, name, fused, apart, precision):
    skip_where_torch_unfuses(name, where, precision)
    ours, theirs = (cost(SAME[name](lib), where, precision, call=call) for lib, call in ((normkit, fused), (nn, apart)))
    assert sorted(ours.forward) == sorted(theirs.forward) and ours[2:] == theirs[2:]


@each_layout
@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("name", [*SAME, "lrn", "batch"])
def test_accelerate_adds_only_the_rules_for_running_statistics(name, precision, layout, like_a_gpu):
    """On real tensors, since `accelerate` leaves fake ones alone. Without its kernels, the CPU is like a GPU."""
    others = {"lrn": lambda _: nn.LocalResponseNorm(2), "batch": lambda _: nn.BatchNorm2d(4)}
    model = nn.Sequential((SAME | others)[name](nn), nn.ReLU(inplace=True))
    before = cost(model, "cpu", precision, layout)
    normkit.accelerate(model)
    after = cost(model, "cpu", precision, layout)
    added = 8 if name == "batch" else 2 if (name, layout) == ("group", torch.channels_last) else 0
    assert len(after.forward) - len(before.forward) == added and after[2:] == before[2:]


def test_on_a_gpu_accelerate_takes_over_only_for_running_statistics():
    with FakeTensorMode():
        x = torch.empty(SHAPE, device="cuda")
    assert not any(has_rules_at_stake(build(nn), x) for build in SAME.values())
    assert has_rules_at_stake(nn.BatchNorm2d(4), x) and has_rules_at_stake(nn.BatchNorm2d(4).eval(), x)
    assert not torch.no_grad()(has_rules_at_stake)(nn.BatchNorm2d(4).eval(), x)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_adds_only_the_mending_of_zero_rows(where, dim):
    layers = [library.weight_norm(nn.Conv1d(4, 6, 3), dim=dim) for library in (normkit, parametrizations)]
    ours, theirs = (cost_of(lambda layer=layer: layer.weight) for layer in layers)
    assert ours.forward == [*theirs.forward, "eq", "masked_fill_"] and ours[2:] == theirs[2:]
    assert where == "cuda" or ours.backward == ["masked_fill", *theirs.backward]


def test_spectral_norm(monkeypatch):
    # Watched, it is an operator, which must copy its results.
    monkeypatch.setattr(importlib.import_module("normkit.weights.spectral_norm"), "is_watched", lambda: False)
    layers = [library.spectral_norm(nn.Linear(4, 6)) for library in (normkit, parametrizations)]
    ours, theirs = (cost_of(lambda layer=layer: layer.weight) for layer in layers)
    assert len(ours.forward) == 22 and len(ours.backward) <= len(theirs.backward) and ours.saved <= theirs.saved


@pytest.mark.parametrize("method", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_groups_and_offsets_take_torchs_operator(method, dtype):
    options = {"groups": 2, "unit_offset": True} if method == "rms_norm" else {"out_dtype": torch.float32}

    def formula(x, weight):
        is_rms = method == "rms_norm"
        return formulas.fused_rows(x, "rms" if is_rms else "std", weight + is_rms, groups=1 + is_rms)[0]

    with normkit.backend("native"):
        tensors = {"x": torch.randn(3, 8).to(dtype), "weight": torch.randn(8)}
        function = getattr(normkit.functional, method)
        assert_matches(lambda x, weight: function(x, weight=weight, eps=1e-5, **options), formula, tensors)


class TestCompiled:
    X = torch.tensor([[4.0], [6.0]])

    @pytest.fixture(autouse=True)
    def _on_native(self):
        torch.compiler.reset()
        with normkit.backend("native"):
            yield

    def test_the_update_is_standard_operators_until_a_repeat_is_possible(self):
        graphs, norm = [], normkit.BatchNorm1d(1)
        compiled = torch.compile(norm, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
        x = self.X.clone().requires_grad_()
        compiled(x)
        assert ["normkit" in code for code in graphs] == [False]
        checkpoint(lambda x: compiled(x).sin(), x, use_reentrant=False).sum().backward()
        compiled(x)
        assert ["normkit" in code for code in graphs] == [False, True] and norm.num_batches_tracked == 3

    @pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("outermost", ["compile", "checkpoint"])
    def test_statistics_update_once(self, outermost, reentrant, compiler):
        norm, x = normkit.BatchNorm1d(1), self.X.clone().requires_grad_()

        def checkpointed(function):
            return lambda x: checkpoint(function, x, use_reentrant=reentrant)

        compiled = torch.compile(fullgraph=True, backend=compiler)
        outer, inner = (compiled, checkpointed) if outermost == "compile" else (checkpointed, compiled)
        step = outer(inner(lambda x: norm(x).sin()))
        (step(x) + step(x)).sum().backward()
        assert norm.running_mean.item() == pytest.approx(0.95) and norm.num_batches_tracked == 2

    @pytest.mark.parametrize("compiler", ["aot_eager", "normkit", pytest.param("inductor", marks=pytest.mark.heavy)])
    def test_a_bad_batch_is_skipped_and_counted(self, compiler):
        norm = normkit.BatchNorm1d(1, momentum=None)
        backend = importlib.import_module("normkit.compile.backend").backend if compiler == "normkit" else compiler
        compiled = torch.compile(norm, fullgraph=True, backend=backend)
        for first in (torch.nan, 4.0):
            compiled(torch.tensor([[first], [6.0]]))
        assert [norm.running_mean.item(), norm.running_var.item(), *norm.skipped_updates.tolist()] == [5, 2, 1, 0]

    @pytest.mark.parametrize("prepare", [lambda norm: norm, copy.deepcopy], ids=["loaded", "copied"])
    def test_a_layer_whose_buffers_were_loaded_behind_its_back_counts(self, prepare):
        norm = normkit.BatchNorm1d(1, affine=False, device="meta")
        norm._buffers.update(nn.BatchNorm1d(1).named_buffers())  # as `from_pretrained` does
        norm = prepare(norm)
        torch.compile(norm, fullgraph=True, backend="eager")(self.X * torch.nan)
        assert norm.skipped_updates.tolist() == [1, 1]


def test_tracked_instance_norm_averages_the_samples():
    norm, x = normkit.InstanceNorm1d(3, momentum=0.5, track_running_stats=True), torch.randn(4, 3, 7)
    with normkit.backend("native"), Launches() as launches:
        norm(x)
    assert_near(norm.running_var, 0.5 + 0.5 * x.double().var(2).mean(0))
    assert "_local_scalar_dense" not in launches.names, "the host must not wait for the device"


def test_instance_norm_gives_no_view_for_an_activation_to_overwrite():
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    with normkit.backend("native"):
        y = normkit.InstanceNorm2d(3)(x).relu_()
    assert y.grad_fn.name() == "ReluBackward0"
