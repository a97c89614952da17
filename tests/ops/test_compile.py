import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import normkit
from tests.ops.every_layer import EveryLayer, example
from tests.support import interleave, run_python


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step(model, *inputs):
    model.zero_grad()
    y = model(*inputs)
    y.square().mean().backward()
    return y, [parameter.grad for parameter in model.parameters()], list(model.buffers())


def assert_same_training(model, other, sizes=(3,)):
    for training in (True, False):
        for size in sizes:
            inputs = example(size)
            torch.testing.assert_close(step(model.train(training), *inputs), step(other.train(training), *inputs))


@pytest.mark.parametrize(
    "compiler, dynamic",
    [("aot_eager", True), *[pytest.param("inductor", dynamic, marks=pytest.mark.heavy) for dynamic in (False, True)]],
)
def test_full_graph(compiler, dynamic):
    model = EveryLayer()
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, dynamic=dynamic, backend=compiler)
    with torch._dynamo.config.patch(recompile_limit=2):  # once for each mode, and not for each size
        assert_same_training(compiled, model, (3, 5, 7) if dynamic else (3, 3))


@pytest.mark.parametrize("name", ["native", "reference", "cpu"])
def test_the_backend_chosen_outside_holds_inside(name):
    graphs, norm = [], normkit.BatchNorm1d(3)
    compiled = torch.compile(norm, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(torch.randn(4, 3))
    with normkit.backend(name):
        compiled(torch.randn(4, 3))
    assert ("normkit.channelwise" in graphs[-1]) == (name == "cpu") and norm.num_batches_tracked == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outermost", ["compile", "checkpoint"])
def test_statistics_update_once_under_checkpointing(outermost, reentrant):
    norm, x = normkit.BatchNorm1d(1), torch.tensor([[4.0], [6.0]], requires_grad=True)
    if outermost == "compile":
        y = torch.compile(lambda x: checkpoint(lambda x: norm(x).sin(), x, use_reentrant=reentrant), fullgraph=True)(x)
    else:
        y = checkpoint(torch.compile(lambda x: norm(x).sin(), fullgraph=True), x, use_reentrant=reentrant)
    y.sum().backward()
    assert norm.running_mean.item() == pytest.approx(0.5) and norm.num_batches_tracked == 1


@pytest.mark.heavy
def test_the_disk_cache_serves_no_other_release(tmp_path):
    code = """
import torch, normkit
from torch._dynamo.utils import counters
x = torch.ones(2, 4).cumsum(1).requires_grad_()
torch.compile(lambda x: normkit.functional.rms_norm(x), fullgraph=True)(x)[0, 0].backward()
print(x.grad[0, 0].item(), counters["aot_autograd"]["autograd_cache_hit"])
"""
    shutil.copytree(Path(normkit.__file__).parent, tmp_path / "normkit", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / ".normkit-cache").symlink_to(Path(normkit.__file__).parents[1] / ".normkit-cache")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    first, again = (run_python(code, env=environment).split() for _ in range(2))
    assert first[0] == again[0] and (first[1], again[1]) == ("0", "1")

    # Another release, which has another derivative.
    with open(tmp_path / "normkit/ops/autograd.py", "a") as file:
        file.write("_old = gradients\ngradients = lambda *args: {name: 2 * t for name, t in _old(*args).items()}\n")
    assert float(run_python(code, env=environment).split()[0]) == 2 * float(first[0])


def test_a_compiled_layer_skips_and_counts_a_bad_batch():
    norm = normkit.BatchNorm1d(1, momentum=None)
    compiled = torch.compile(norm, fullgraph=True)
    for first in (torch.nan, 4.0):
        compiled(torch.tensor([[first], [6.0]]))
    assert norm.running_mean.item() == 5 and norm.skipped_updates.tolist() == [1, 0]


def test_a_compiled_gate_is_projected_and_can_run_twice():
    norm, x = normkit.BatchInstanceNorm1d(2), torch.randn(3, 2, 5)
    norm.gate.data.fill_(1.5)
    compiled = torch.compile(norm, fullgraph=True)
    (compiled(x) * compiled(x.sin())).sum().backward()
    assert norm.gate.tolist() == [1, 1] and norm.gate.grad.all()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "normkit":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_every_operator_passes_opcheck():
    with Recorder() as recorder:
        x, mask = example(3)
        step(EveryLayer(), x, mask)
        step(normkit.BatchNorm2d(8), interleave(x).bfloat16())
    assert len({operator for operator, _ in recorder.calls}) == 15

    for operator, args in recorder.calls:
        is_forward = not operator.name().endswith(("backward", "running", "snapshot"))

        def leaf(tensor, is_forward=is_forward):
            return tensor.detach().clone().requires_grad_(is_forward and tensor.requires_grad)

        torch.library.opcheck(operator, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_the_kernels(mode):
    def function(x):
        return normkit.functional.group_norm(x, 2, act="relu")

    graph, x = make_fx(function, tracing_mode=mode)(torch.randn(2, 4, 5)), torch.randn(2, 4, 5)
    assert torch.equal(graph(x), function(x))


def test_fake_tensors_have_the_real_shapes_and_strides():
    x = interleave(torch.randn(2, 4, 5, 6))
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x).requires_grad_()
        y = normkit.BatchNorm2d(4)(fake, act="relu")
        y.sum().backward()
    assert y.stride() == fake.grad.stride() == x.stride()


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(policy):
    class Checkpointed(EveryLayer):
        def forward(self, *inputs):
            def choose(context, operator, *args, **kwargs):
                return policy if operator.namespace == "normkit" else CheckpointPolicy.PREFER_RECOMPUTE

            contexts = lambda: create_selective_checkpoint_contexts(choose)  # noqa: E731
            return checkpoint(super().forward, *inputs, use_reentrant=False, context_fn=contexts)

    model, checkpointed = EveryLayer(), Checkpointed()
    checkpointed.load_state_dict(model.state_dict())
    assert_same_training(checkpointed, model)


def test_inference_mode_and_training_afterwards():
    model, inputs = EveryLayer(), example(3)
    other = copy.deepcopy(model)
    with torch.inference_mode():
        y = model(*inputs)
    assert torch.equal(y, other(*inputs))
    assert_same_training(model, other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name, arguments",
    {
        "BatchNorm2d": [4],
        "InstanceNorm2d": [4],
        "GroupNorm": [2, 4],
        "LayerNorm": [6],
        "RMSNorm": [6],
        "LocalResponseNorm": [3],
    }.items(),
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_torchs_dtypes(name, arguments, where, dtype):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    x = torch.randn(2, 4, 5, 6).to(where, dtype)
    with torch.autocast(where, torch.bfloat16):
        ours, theirs = (getattr(library, name)(*arguments).to(where)(x) for library in (normkit, nn))
    assert ours.dtype == theirs.dtype


def test_a_tensor_subclass_keeps_its_type_and_the_kernels_accuracy():
    class Image(torch.Tensor):
        pass

    y = normkit.BatchNorm2d(4)(interleave(torch.full((4, 4, 30, 30), 1234.567)).as_subclass(Image))
    assert type(y) is Image and not y.any()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    rows, norm = [torch.randn(2, 5), torch.randn(3, 5)], normkit.LayerNorm(5)
    y = norm(torch.nested.nested_tensor(rows, layout=layout))
    torch.testing.assert_close(list(y.unbind()), [norm(row) for row in rows])
