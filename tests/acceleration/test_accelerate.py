"""An accelerated model does all that it did, under every tool, and its report tells the truth."""

import copy
import functools
import gc
import inspect
import io
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.acceleration import torch_calls
from normkit.lab.memory import activation_bytes
from tests.hand_written import NORMS, accelerated, assert_same_step, hand_written, layer, module_with
from tests.models import operators_in, with_random_statistics
from tests.support import LAYOUTS


def network():
    """Its norm and its activation lie in different nested sequences."""
    first, second = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), nn.Sequential(nn.ReLU(), nn.Conv2d(4, 4, 1))
    return with_random_statistics(nn.Sequential(first, nn.Identity(), second))


def images():
    return torch.randn(3, 4, 5, 6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "norm, shape",
    [
        (nn.BatchNorm1d(4), (3, 4, 5)),
        (nn.BatchNorm2d(4, momentum=None), (3, 4, 5, 6)),
        (nn.InstanceNorm2d(4, track_running_stats=True), (3, 4, 5, 6)),
        (nn.GroupNorm(2, 4), (3, 4, 5)),
        (nn.GroupNorm(2, 4), (3, 4, 5, 6)),
        (nn.LayerNorm(6), (3, 4, 5, 6)),
        (nn.RMSNorm(6), (3, 4, 5, 6)),
        (nn.LocalResponseNorm(3), (3, 4, 5, 6)),
    ],
    ids=str,
)
def test_torchs_layers_keep_their_layout(norm, shape, layout):
    original, model = copy.deepcopy(norm), copy.deepcopy(norm)
    normkit.accelerate(model)
    assert_same_step(model, original, LAYOUTS[layout](torch.randn(shape)))


@pytest.mark.parametrize("act", [nn.ReLU(True), nn.LeakyReLU(0.2), nn.PReLU(4), nn.SiLU()], ids=str)
def test_neighbours_in_a_sequence_are_fused(act):
    original = nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.Dropout(0.0), act)
    model = copy.deepcopy(original)
    (entry,) = normkit.accelerate(model, (images(),))
    assert_same_step(model, original, images())
    name = entry.detail.removeprefix("instance norm, fused with ")
    assert name.replace("_", "") == type(act).__name__.lower()
    assert not {name, f"{name}_"} & operators_in(lambda: model(images()))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("is_weight_last", [False, True])
def test_instance_norm_between_convolutions_stays_channels_last(rank, kernel, is_weight_last):
    convolution, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"InstanceNorm{rank}d")
    blocks = [nn.Sequential(convolution(4, 4, kernel, bias=False), norm(4), nn.LeakyReLU(0.1, True)) for _ in range(2)]
    layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    original = nn.Sequential(*blocks).to(memory_format=layout if is_weight_last else torch.contiguous_format)
    model, x = accelerated(original), torch.randn(2, 4, *[7] * rank).contiguous(memory_format=layout)
    assert_same_step(model, original, x)
    assert model(x).stride() == original(x).stride()
    saved = model(x).grad_fn
    while saved.name() != "ConvolutionBackward0":
        saved = saved.next_functions[0][0]
    assert saved._saved_input.is_contiguous() != is_weight_last


def test_a_channels_last_input_of_instance_norm_may_change_before_backward():
    original, x = nn.Sequential(nn.InstanceNorm2d(4), nn.SiLU()), images().contiguous(memory_format=torch.channels_last)
    gradients = []
    for model in (accelerated(original), original):
        inner = x.requires_grad_() * 2
        inner += model(inner)
        gradients += torch.autograd.grad(inner.square().sum(), x)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("norm", [normkit.GroupNorm(2, 16), hand_written(NORMS["permuted"])], ids=["ours", "foreign"])
def test_other_norms_fuse_with_their_neighbours(norm):
    original, x = nn.Sequential(norm, nn.ReLU()), torch.randn(2, 16, 3, 3)
    model = accelerated(original)
    assert_same_step(model, original, x)
    assert "relu" not in operators_in(lambda: model(x))


class Doubling(nn.ReLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


def wrap_forward(module):
    """As Hugging Face's hooks do."""
    module._old_forward = module.forward
    module.forward = functools.partial(lambda m, x: m._old_forward(x) + 1, module)


def reclass(module, **members):
    module.__class__ = type("Changed", (type(module),), members)


CHANGES = {
    "torch's sync converter": lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model),
    "another activation": lambda model: model[2].__setitem__(0, nn.Softplus()),
    "a layer between": lambda model: model[0].append(nn.Tanh()),
    "dropout between": lambda model: model.__setitem__(1, nn.Dropout(0.5)),
    "an activation's own call": lambda model: model[2].__setitem__(0, Doubling()),
    "the norm's own call": lambda model: reclass(model[0][1], __call__=lambda m, x: -nn.Module.__call__(m, x)),
    "a sequence's own forward": lambda model: reclass(model[0], forward=lambda m, x: m[0](m[1](x))),
    "a hook on the norm": lambda model: model[0][1].register_forward_hook(lambda _, args, y: y - 1),
    "a backward hook": lambda model: model[0][1].register_full_backward_hook(lambda _, dx, dy: (-dx[0],)),
    "a hook on the activation": lambda model: model[2][0].register_forward_pre_hook(lambda _, args: args[0] - 1),
    "a hook on a nested sequence": lambda model: model[0].register_forward_hook(lambda _, args, y: -y),
    "a hook between": lambda model: model[1].register_forward_hook(lambda _, args, y: -y),
    "a patch of the norm": lambda model: wrap_forward(model[0][1]),
    "a patch of the activation": lambda model: wrap_forward(model[2][0]),
    "a patch of the sequence": wrap_forward,
    "a parametrization": lambda model: parametrize.register_parametrization(model[0][1], "weight", nn.Tanh()),
    "swap": lambda model: normkit.swap(model, "batch", "group"),
    "freeze": normkit.freeze,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_changes_to_the_model(change, is_before):
    original = network()
    model = copy.deepcopy(original)
    for step in (change, normkit.accelerate)[:: 1 if is_before else -1]:
        step(model)
    change(original)
    assert_same_step(model, original, images())
    normkit.restore(model)
    assert_same_step(model, original, images())


@pytest.mark.parametrize(
    "owner, name", [(nn.BatchNorm2d, "forward"), (nn.ReLU, "forward"), (F, "batch_norm"), (F, "relu")], ids=str
)
def test_patches_of_torch(owner, name, monkeypatch):
    original = network()
    model, plain = accelerated(original), getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(plain)(lambda *args, **kwargs: plain(*args, **kwargs) + 1))
    assert_same_step(model, original, images())


@pytest.mark.parametrize(
    "norm, x",
    [
        (nn.BatchNorm1d(4), torch.ones(2, 5)),
        (nn.BatchNorm1d(4), torch.ones(2, 4).double()),
        (nn.BatchNorm2d(4), torch.ones(2, 4)),
        (nn.GroupNorm(4, 4), torch.ones(1, 4)),
        (nn.LayerNorm(4).bfloat16(), torch.ones(2, 4)),
        (nn.LayerNorm(4), None),
        (hand_written(NORMS["llama"]), torch.ones(2, 5)),
    ],
)
def test_mistakes_raise_what_they_did(norm, x):
    with pytest.raises(Exception) as expected:
        norm(x)
    with pytest.raises(expected.type) as found:
        accelerated(norm)(x)
    assert str(found.value) == str(expected.value)


def test_a_hooked_norm_stays_on_the_kernels():
    model, seen = accelerated(hand_written(NORMS["llama"])), []
    model(torch.randn(3, 16))
    model.register_forward_hook(lambda module, *_: seen.append((module, "forward" in vars(module))))
    assert "rsqrt" not in operators_in(lambda: model(torch.randn(3, 16))) and seen == [(model, False)]


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def parametrized_copy(norm):
    parametrize.register_parametrization(norm, "bias", nn.Identity())
    return copy.deepcopy(norm)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, pickled, parametrized_copy, lambda m: m._replicate_for_data_parallel()]
)
def test_a_copy_is_accelerated_and_uses_its_own_attributes(duplicate):
    norm, x = accelerated(nn.LayerNorm(6)), images()
    twin = duplicate(norm)
    twin.eps, twin._parameters = 0.5, {**twin._parameters, "weight": torch.full((6,), 2.0)}
    if not parametrize.is_parametrized(twin):
        twin._parameters["bias"] = None
    del norm
    torch.testing.assert_close(twin(x), 2 * layer(x, 0.5))
    assert "native_layer_norm" not in operators_in(lambda: twin(x)) and normkit.restore(twin).changed == [""]


def test_a_deleted_model_is_freed_without_the_collector():
    model = accelerated(nn.Sequential(hand_written(NORMS["llama"]), nn.ReLU(), nn.LayerNorm(16)))
    model(torch.randn(3, 16))
    parameters = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(parameter() is not None for parameter in parameters)
    finally:
        gc.enable()


def test_everything_else_about_the_model_stays():
    block = module_with(lambda m, x: m.norm(m.body(x)).relu(), body=network(), norm=nn.BatchNorm2d(4)).bfloat16()
    block.twin, block.norm.bias.requires_grad = block.norm, False

    def parts():
        things = [*block.modules(), *block.parameters(), *block.buffers()]
        return [(id(thing), type(thing)) for thing in things], [module.forward for module in block.modules()]

    x, before, state = images().bfloat16(), parts(), copy.deepcopy(block.state_dict())
    attributes, random_state = [set(vars(module)) for module in block.modules()], torch.get_rng_state()
    report = normkit.accelerate(block, (x,))
    assert parts() == before and set(vars(block)) == attributes[0]
    assert list(inspect.signature(block.norm.forward).parameters) == ["input"]
    assert torch.equal(random_state, torch.get_rng_state()) and all(p.grad is None for p in block.parameters())
    torch.testing.assert_close(block.state_dict(), state, rtol=0, atol=0)
    assert [entry["layer"] for entry in report.to_dict()["entries"]] == ["body.0.1", "norm"]
    block(x)
    normkit.restore(block)
    assert [set(vars(module)) for module in block.modules()] == attributes


def test_a_change_of_a_relus_output_through_data_reaches_the_gradient():
    original = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), module_with(lambda m, y: (y.data.mul_(y > 0.5), y)[1]))
    assert_same_step(accelerated(original), original, images())


@pytest.mark.parametrize("layout", ["planar", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_no_more_memory_is_kept(layout, dtype, is_frozen):
    original = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(True)).to(dtype).train(not is_frozen)
    model, whole = accelerated(original.requires_grad_(not is_frozen)), torch.randn(4, 8, 9, 9, dtype=dtype)
    x = (whole[:, :4] if layout == "sliced" else whole[:, :4].contiguous()).requires_grad_()
    kept = [activation_bytes(m, lambda m=m: (m(x).square(), x.sin())) for m in (model, original)]
    assert kept[0] <= 1.02 * kept[1]


class Plain(torch.Tensor):
    pass


class WithMetadata(torch.Tensor):
    """As MONAI's MetaTensor."""

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        result = super().__torch_function__(function, kinds, args, kwargs)
        if isinstance(result, cls):
            result.origin = getattr(args[0], "origin", None)
        return result


class Shifting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        result = super().__torch_function__(function, kinds, args, kwargs)
        return result - 1 if function is F.batch_norm else result


@pytest.mark.parametrize("kind", [Plain, WithMetadata, Shifting])
def test_tensor_subclasses_run_on_the_kernels(kind):
    original, x = network().append(nn.GroupNorm(2, 4)), images().as_subclass(kind)
    model, x.origin = copy.deepcopy(original), "scanner"
    assert normkit.accelerate(model, (x,)).changed == ["0.1", "3"]
    y, expected = model(x), original(x)
    assert type(y) is kind and vars(y) == vars(expected)
    assert_same_step(model, original, x)
    assert not {"native_batch_norm", "native_group_norm"} & operators_in(lambda: model(x))


ROUTES = {
    "kernels": lambda model, x: x,
    "float64": lambda model, x: (model.double(), x.double())[1],
    "a subclass": lambda model, x: x.as_subclass(WithMetadata),
    "a patch": lambda model, x: (wrap_forward(model[0][1]), x)[1],
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_statistics_follow_normkits_rules(route):
    model = accelerated(network())
    model.append(accelerated(nn.GroupNorm(2, 4)))
    x, norm = route(model, images().requires_grad_()), model[0][1]
    checkpoint(model, x, use_reentrant=False).sum().backward()
    model(x * torch.nan)
    with pytest.raises(ValueError, match="more than 1 value"):
        model(x[:1, :, :1, :1])
    assert norm.num_batches_tracked == 1 and norm.running_var.isfinite().all()


@pytest.mark.parametrize("norm", [nn.LayerNorm(6), module_with(lambda m, x: F.layer_norm(x, x.shape[-1:]))], ids=str)
def test_derivatives_follow_normkits_rules(norm):
    x, v = torch.randn(2, 3, 6, dtype=torch.float64)

    def second(f):
        return torch.func.jvp(lambda x: torch.func.jvp(f, (x,), (v,))[1], (x,), (v,))[1]

    def third(f):
        value = f(leaf := x.clone().requires_grad_())
        for _ in range(3):
            (value,) = torch.autograd.grad((value * v).sum(), leaf, create_graph=True)
        return value

    for derivative in (second, third):
        torch.testing.assert_close(derivative(accelerated(norm).double()), derivative(lambda x: layer(x, 1e-5)))


def compiled(model, x, in_place=False):
    graphs = []
    torch.compiler.reset()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    (model.compile(**options) or model if in_place else torch.compile(model, **options))(x)
    return [node.target for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]


def targets(graph):
    return [node.target for node in graph.nodes]


RECORDERS = {
    "compile": compiled,
    "compile in place": lambda model, x: compiled(model, x, in_place=True),
    "compile with a break": lambda model, x: compiled(
        nn.Sequential(model, module_with(torch.compiler.disable(lambda m, x: x)), model), x
    ),
    "export": lambda model, x: targets(torch.export.export(model, (x,)).graph),
    "strict export": lambda model, x: targets(torch.export.export(model, (x,), strict=True).graph),
    "make_fx": lambda model, x: targets(make_fx(model)(x).graph),
    "fx": lambda model, x: targets(torch.fx.symbolic_trace(model).graph),
    "trace": lambda model, x: [node.kind() for node in torch.jit.trace(model, x).inlined_graph.nodes()],
    "script": lambda model, x: [node.kind() for node in torch.jit.script(model).inlined_graph.nodes()],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_recorders_see_the_original(record):
    original = network().eval()
    ours, theirs = record(accelerated(original), images()), record(original, images())
    if not theirs:
        pytest.skip("torch 2.11 compiles none of its own modules in place")
    assert ours == theirs


def test_the_report_says_what_ran():
    norms = {name: nn.LayerNorm(6) for name in ("first", "second", "idle", "wide")}
    norms["wide"].double()
    model = module_with(lambda m, x: m.wide(m.second(m.first(m.body(x))).double()), body=network(), **norms)
    report = normkit.accelerate(model, (images(),))
    assert [(entry.changed, entry.detail) for entry in report] == [
        (True, "batch norm, fused with relu"),
        (True, "layer norm"),
        (True, "layer norm"),
        (False, "the example did not call it, or only in compiled code"),
        (False, "the kernels do not serve float64 on the cpu device here"),
    ]
    assert "first and 1 more" in str(report) and "3 of 5" in str(report) and "gradient differs by" in str(report)


def test_the_report_tells_inference_from_training():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    details = {entry.detail for entry in normkit.accelerate(model, (torch.randn(2, 3, 8),))}
    assert details == {"without gradients: not called\nwith gradients: layer norm"}


def test_a_wrapper_runs_its_own_code_for_one_small_sample():
    model = hand_written(NORMS["permuted"]).eval()
    details = [normkit.accelerate(model, (torch.randn(count, 16, 3, 3),)).entries[0].detail for count in (1, 2)]
    assert details[0].startswith("without gradients: for one small sample") and details[1] == "layer norm"


def test_a_device_without_kernels_is_left_to_torch_before_any_planning(monkeypatch):
    model, x = accelerated(network()).to("meta"), images().to("meta")
    monkeypatch.setattr("normkit.acceleration.calls.NormInterceptor.forward", None)
    assert model(x).shape == network()(images()).shape


def test_a_model_on_the_meta_device():
    (entry,) = normkit.accelerate(network().to("meta"), (images().to("meta"),))
    assert not entry.changed and "meta" in entry.detail


@pytest.mark.parametrize("wrong, what", [(lambda y: y + 1, "output"), (lambda y: 2 * y - y.detach(), "gradient")])
def test_a_wrong_result_is_caught_and_undone(monkeypatch, wrong, what):
    model, right = network(), torch_calls.normalize_planes
    monkeypatch.setattr(torch_calls, "normalize_planes", lambda *arguments: wrong(right(*arguments)))
    with pytest.raises(normkit.RewriteError, match=f"changed the {what}.*left as it was"):
        normkit.accelerate(model, (images(),))
    assert operators_in(lambda: model(images())) >= {"native_batch_norm", "relu"}


def test_checking_changes_neither_parameters_nor_arguments():
    model, seen = nn.Embedding(5, 3, max_norm=0.1), types.SimpleNamespace(calls=0)
    model = module_with(
        lambda m, x, state: setattr(state, "calls", 1) or m.norm(m.table(x)), table=model, norm=nn.LayerNorm(3)
    )
    weight = model.table.weight.clone()
    normkit.accelerate(model, (torch.arange(5), seen))
    assert torch.equal(model.table.weight, weight) and seen.calls == 0


def test_names_stay_text_in_a_notebook():
    assert "<b>" not in normkit.accelerate(nn.ModuleDict({"<b>": nn.LayerNorm(3)}))._repr_html_()


def test_a_model_that_differentiates_in_its_forward_is_verified():
    def force(m, x):
        return torch.autograd.grad(m.norm(x.requires_grad_()).sin().sum(), x, create_graph=True)[0]

    report = normkit.accelerate(module_with(force, norm=nn.LayerNorm(16)), (torch.randn(4, 16),))
    assert report.changed == ["norm"] and "differs by" in str(report)
