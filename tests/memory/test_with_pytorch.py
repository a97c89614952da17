"""save_memory beside the rest of PyTorch, and models that change tensors behind its back."""

import copy
import functools
import gc
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit
from normkit import internals
from normkit.compile.backend import backend
from normkit.memory import values
from tests.memory.models import Residual
from tests.memory.support import SHAPE, UNIT, Net, assert_same, held_bytes, rebuilds_its_input, step, twins, units_saved


def silu_of_norm(self, x):
    return F.silu(self.norm(x))


@pytest.fixture(params=[nn.BatchNorm2d, normkit.BatchNorm2d], ids=["torch", "kernels"])
def model(request):
    return Net(silu_of_norm, norm=request.param(16))


@pytest.fixture(autouse=True)
def _nothing_stays_on_the_stacks():
    yield
    assert internals.function_modes() == [] and internals.saved_tensor_hooks() is None


def is_saving(model):
    """Whether its last convolution rebuilds its input."""
    return rebuilds_its_input(model(torch.randn(SHAPE)))


# Changes in place


def test_a_saved_output_that_changes_raises_as_in_torch(model):
    model.body = lambda self, x: self.norm(x).sigmoid().mul_(2)
    for twin in twins(model):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(twin, torch.randn(SHAPE))


@pytest.mark.parametrize("which", ["input", "output"])
def test_a_change_after_the_forward_raises(model, which):
    seen = {}
    model.body = lambda self, x: seen.update(input=x, output=self.norm(x)) or seen["output"]
    normkit.save_memory(model)
    loss = model(torch.randn(SHAPE)).sum()
    seen[which].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model.last.weight)


def test_an_input_may_change_if_its_norm_is_never_differentiated(model):
    model.body = lambda self, x: (self.norm(x).detach(), x.mul_(2))[0]
    assert units_saved(model) <= 0


def test_parameters_and_statistics_may_change_unnoticed_before_backward(model):
    def gradient(twin):
        loss = twin.eval()(x).square().sum()
        for tensor in (*twin.norm.parameters(), twin.norm.running_mean, twin.norm.running_var):
            tensor.data.add_(1)
        return torch.autograd.grad(loss, twin.last.weight)

    x = torch.randn(SHAPE)
    assert_same(*map(gradient, twins(model)))


def test_a_backward_that_overwrites_what_it_saved_harms_no_other_reader():
    normkit.save_memory(model := Net(lambda self, x: self.norm(x).relu()))
    y = model(torch.randn(SHAPE))
    expected = torch.autograd.grad(y.sum(), model.norm.weight, retain_graph=True)
    y.grad_fn.register_hook(lambda *_: y.grad_fn._saved_input.detach().zero_() is None or None)
    assert_same(expected, torch.autograd.grad(y.sum(), model.norm.weight))


# Backward


def test_a_retained_graph_holds_no_more_after_backward(model):
    normkit.save_memory(model)
    loss, weights = model(torch.randn(SHAPE)).square().sum(), list(model.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    for wanted in (weights, model.last.weight):  # the second pass leaves some slots unread
        assert held_bytes(functools.partial(torch.autograd.grad, loss, wanted, retain_graph=True)) < UNIT / 4
    assert_same(first, torch.autograd.grad(loss, weights))


@pytest.mark.parametrize("runs_backward", [True, False])
def test_memory_is_freed_without_the_garbage_collector(model, runs_backward):
    normkit.save_memory(model)
    step(model, x := torch.randn(SHAPE))

    def work():
        loss = model(x).sum()
        return (loss.backward(), loss) if runs_backward else None

    gc.disable()
    try:
        assert held_bytes(work) < UNIT / 4
    finally:
        gc.enable()


def test_an_output_that_the_caller_keeps_does_not_keep_its_norms_input(model):
    def work():
        outputs = []
        model.body = lambda self, x: outputs.extend([self.norm(x), self.last.bias.exp()]) or outputs[0]
        model(x).sum().backward()  # the second output's node, with what it saved, outlives this
        return outputs

    normkit.save_memory(model)
    step(model, x := torch.randn(SHAPE))
    assert held_bytes(work) < 1.25 * UNIT


def test_higher_derivatives(model):
    def penalized(twin):
        (slope,) = torch.autograd.grad(twin(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [twin.first.weight, twin.norm.weight, twin.last.weight])

    x = torch.randn(SHAPE, requires_grad=True)
    assert_same(*map(penalized, twins(model)))


def test_a_forward_that_differentiates(model):
    def body(self, x):
        (force,) = torch.autograd.grad(silu_of_norm(self, x).square().sum(), x, create_graph=True)
        return force + torch.func.grad(lambda z: z.tanh().sum())(x)

    model.body = body
    assert units_saved(model) >= 0


def test_backward_inside_autocast(model):
    model.body = lambda self, x: F.prelu(self.norm(x), self.norm.weight)

    def gradients(twin):
        loss = twin(x).square().sum()
        with torch.autocast("cpu"):
            return torch.autograd.grad(loss, twin.last.weight)

    x = torch.randn(SHAPE)
    assert_same(*map(gradients, twins(model)))


# Other hooks and modes


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpoints_inside_and_around(model, is_reentrant):
    block = nn.Sequential(model.norm, nn.SiLU(), nn.Conv2d(16, 16, 1))
    inside = Net(
        lambda self, x: checkpoint(self.block, self.norm(x).relu(), use_reentrant=is_reentrant),
        block=block,
        norm=nn.GroupNorm(2, 16),
    )
    assert units_saved(inside) >= 0
    assert normkit.save_memory(inside, (torch.randn(SHAPE),)).gradient_difference == 0

    around = [Net(lambda self, x: checkpoint(self.net, x, use_reentrant=is_reentrant).repeat(1, 8, 1, 1), net=model)]
    around.append(copy.deepcopy(around[0]))
    normkit.save_memory(around[1].net)
    x = torch.randn(SHAPE)
    assert_same(*[step(twin, x) for twin in around])


def test_save_on_cpu(model):
    x = torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)
    assert units_saved(model, x, torch.autograd.graph.save_on_cpu) == 2
    pinning = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)  # it gives back another layout
    for old, new in zip(*[step(twin, x, pinning) for twin in twins(model)], strict=True):
        torch.testing.assert_close(new, old, rtol=1e-4, atol=1e-4 * max(100, float(old.detach().abs().max())))


def test_outer_hooks_get_what_is_kept_and_unpack_it_once(model):
    stored, x = {}, torch.randn(SHAPE)

    def pack(tensor):
        stored[key := object()] = tensor.detach().clone()
        return key

    plain, saving = twins(model)
    assert_same(step(plain, x), step(saving, x, lambda: torch.autograd.graph.saved_tensors_hooks(pack, stored.pop)))


def test_hooks_inside_get_everything(model):
    def body(self, x):
        y = self.norm(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t.detach(), lambda t: t):
            return y.sin()

    seen, model.body = [], body
    assert units_saved(model) == 0 and seen == [SHAPE] * 4


class DoublesSilu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is F.silu else result


@pytest.mark.parametrize(
    ("around", "units"),
    [
        (lambda: torch.autograd.graph.disable_saved_tensors_hooks("no hooks here"), 0),
        (lambda: FlopCounterMode(display=False), 0),
        (DoublesSilu, 0),
        (lambda: torch.device("cpu"), 2),
    ],
    ids=["hooks disabled", "dispatch mode", "function mode", "default device"],
)
def test_under_other_tools(around, units):
    assert units_saved(Net(silu_of_norm), around=around) == units


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result + 1 if function is F.silu else result


def test_a_tensor_subclass_keeps_its_class_and_its_own_meaning():
    x = torch.randn(SHAPE).as_subclass(Tagged)
    assert units_saved(Net(silu_of_norm), x) == 2
    assert type(twins(Net(silu_of_norm))[1](x)) is Tagged


def test_sparse_and_complex_tensors():
    def body(self, x):
        y = torch.sparse.mm(torch.eye(8).to_sparse(), self.norm(x).flatten(1)).view_as(x)
        spectrum = torch.fft.fft(self.norm(y))
        return (spectrum * spectrum.conj()).real * spectrum.conj().imag

    assert units_saved(Net(body)) >= 0
    assert units_saved(Net(body), around=torch.autograd.graph.save_on_cpu) >= 0


# The model as an object


def test_copies_and_pickles_save_memory_and_restore_undoes_it(model):
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    normkit.save_memory(model), normkit.save_memory(model)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    for twin in (copy.deepcopy(model), loaded, model):
        assert is_saving(twin)
        normkit.restore(twin)
        assert not is_saving(twin) and not any(map(internals.has_hooks, twin.modules()))


@pytest.mark.parametrize("backend", ["cpu", "native"])
@pytest.mark.parametrize("saves_first", [True, False])
def test_with_accelerate_in_either_order(backend, saves_first):
    accelerated = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), Residual(), nn.Conv2d(16, 2, 1))
    both, x = copy.deepcopy(accelerated), torch.randn(SHAPE)
    with normkit.backend(backend):
        expected = normkit.accelerate(accelerated, (x,))
        if saves_first:
            normkit.save_memory(both)
        assert normkit.accelerate(both, (x,)).entries == expected.entries
        if not saves_first:
            assert normkit.save_memory(both, (x,)).gradient_difference == 0
        assert_same(step(accelerated, x), step(both, x))
        assert is_saving(both) and is_saving(copy.deepcopy(both))
        normkit.restore(both)
        assert not is_saving(both)


def test_a_block_saves_memory_when_another_method_calls_it(model):
    for owner in (Net(None, encoder=model), nn.ModuleDict({"encoder": model})):
        normkit.save_memory(owner)
        assert is_saving(owner.encoder)
        normkit.restore(owner)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_the_middle(model, error):
    def failing(self, x):
        silu_of_norm(self, x)
        raise error

    (plain, saving), x = twins(model), torch.randn(SHAPE)
    for twin in (plain, saving):
        twin.body = failing
        with pytest.raises(error):
            twin(x)
        twin.body = silu_of_norm
    assert error is KeyboardInterrupt or internals.function_modes() == []
    assert not is_saving(Net(silu_of_norm))
    assert_same(step(plain, x), step(saving, x))


def test_nothing_is_recorded_without_gradients(model):
    model.body = lambda self, x: seen.append(internals.count_function_modes()) or x
    normkit.save_memory(model)
    seen = []
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            model(torch.randn(SHAPE))
    assert seen == [0, 0, 1]


# Graphs


def with_a_break(self, x):
    y = self.norm(x)
    torch._dynamo.graph_break()
    return F.silu(y)


@pytest.mark.parametrize("body", [silu_of_norm, with_a_break])
@pytest.mark.parametrize("part", ["model", "block"])
def test_compiled(body, part):
    torch.compiler.reset()
    (plain, saving), x = (
        twins(Net(lambda self, x: self.b(x).repeat(1, 8, 1, 1).relu(), b=Net(body))),
        torch.randn(SHAPE),
    )
    (saving if part == "model" else saving.b).compile(backend="aot_eager", fullgraph=body is silu_of_norm)
    for _ in range(2):
        torch.testing.assert_close(step(saving, x), step(plain, x))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, normkit.BatchNorm2d])
def test_the_option_of_the_compile_backend(norm):
    torch.compiler.reset()
    model, x = Net(silu_of_norm, norm=norm(16)), torch.randn(SHAPE, requires_grad=True)
    plain = torch.compile(copy.deepcopy(model), backend=backend)
    saving = torch.compile(model, backend=backend, options={"save_memory": True})
    assert_same(step(plain, x), step(saving, x))
    assert rebuilds_its_input(saving(x)) and not rebuilds_its_input(plain(x))
    with pytest.raises(Exception, match="either inductor or save_memory"):
        torch.compile(lambda x: x + 1, backend=backend, options={"save_memory": True, "inductor": True})(x)


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict export", "jit", "fx"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_recorded(record):
    block = nn.Sequential(nn.GroupNorm(2, 16), nn.SiLU())
    (plain, saving), x = twins(Net(lambda self, x: self.block(x), block=block)), torch.randn(SHAPE)
    assert torch.equal(record(saving, x)(x), plain(x))


def test_per_sample_gradients():
    def gradients(twin):
        def loss(weights, sample):
            return torch.func.functional_call(twin, weights, sample[None]).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(twin.named_parameters()), x).values()

    x = torch.randn(SHAPE)
    assert_same(*map(gradients, twins(Net(silu_of_norm, norm=nn.GroupNorm(2, 16)))))


def test_the_last_step_of_torchs_sync_batch_norm():
    """It runs only on a GPU, so its operator gets a kernel for the CPU here."""

    class Synchronized(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return torch.batch_norm_elemt(x, weight, None, x.mean((0, 2, 3)), 1 / x.std((0, 2, 3)), 0.0)

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0], None

    def on_cpu(x, weight, bias, mean, inverse_spread, eps):
        return (x - mean[:, None, None]) * (inverse_spread * weight)[:, None, None]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("batch_norm_elemt", on_cpu, "CPU")
        assert units_saved(Net(lambda self, x: Synchronized.apply(x, self.norm.weight).relu())) == 1


# With an example


def test_the_report(model):
    model.first.weight.grad = gradient = torch.ones_like(model.first.weight)
    blocks = nn.Sequential(model.first, *[copy.deepcopy(m) for _ in range(6) for m in (model.norm, nn.SiLU())])
    x, state, random_state = torch.randn(SHAPE), copy.deepcopy(blocks.state_dict()), torch.get_rng_state()
    report = normkit.save_memory(blocks, (x,))
    assert report.peak_after < report.peak_before and report.gradient_difference == 0
    assert "the same to the bit" in str(report) and f"{report.peak_after / 2**20:.1f} MiB" in str(report)
    assert_same([*state.values(), random_state], [*blocks.state_dict().values(), torch.get_rng_state()])
    assert model.first.weight.grad is gradient and blocks[1].weight.grad is None
    assert "example" in str(normkit.save_memory(model))


def test_a_wrong_gradient_leaves_the_model_as_it_was(model, monkeypatch):
    fetch = values.Rebuilt.fetch
    monkeypatch.setattr(values.Rebuilt, "fetch", lambda self: fetch(self) * 1.5)
    with pytest.raises(normkit.RewriteError, match="changed a gradient"):
        normkit.save_memory(model, (torch.randn(SHAPE),))
    assert not is_saving(model)


def test_bad_input(model):
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        normkit.save_memory(model.state_dict())
    with pytest.raises(RuntimeError, match="channels"):
        normkit.save_memory(model, (torch.randn(2, 3, 4, 4),))
    assert not is_saving(model)
    with pytest.raises(normkit.ArgumentError, match="compiled model"):
        normkit.save_memory(torch.compile(model, backend="eager"))
    with pytest.raises(normkit.ArgumentError, match="no parameter to train"):
        normkit.save_memory(model.requires_grad_(False), (torch.randn(SHAPE),))
