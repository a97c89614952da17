import copy
import inspect
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.surgery import sites
from tests.support import LAYOUTS
from tests.surgery.models import operators_in, with_random_statistics


def module_with(forward, **attributes):
    """A module of a class of its own, whose name says nothing."""
    module = type("Thing", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def hand_written(forward, **more):
    return module_with(forward, w=nn.Parameter(torch.randn(16)), b=nn.Parameter(torch.randn(16)), eps=1e-3, **more)


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def layer(x, eps, dim=-1):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, keepdim=True, unbiased=False) + eps).sqrt()


NORMS = {
    "llama": lambda m, x: m.w * rms(x.float(), m.eps).to(x.dtype),
    "olmo": lambda m, x: (m.w * rms(x.float(), m.eps)).type_as(x),
    "gemma": lambda m, x: (rms(x.float(), m.eps) * (1.0 + m.w.float())).type_as(x),
    "no weight": lambda m, x: rms(x.float(), m.eps).type_as(x),
    "layer": lambda m, x: (m.b + layer(x.float(), m.eps) * m.w).to(x.dtype),
    "channels first": lambda m, x: (m.w[:, None, None] * layer(x.float(), m.eps, 1) + m.b[:, None, None]).to(x.dtype),
    "permuted": lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (16,), m.w, m.b, m.eps).permute(0, 3, 1, 2),
}
LOOKALIKES = {
    "eps outside the root": lambda m, x: m.w * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps),
    "unbiased": lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.eps).sqrt(),
    "clamped far out": lambda m, x: rms(x.clamp(-1e9, 1e9), m.eps),
    "only the reciprocal": lambda m, x: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps),
    "detached": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + m.eps),
    "noisy in training": lambda m, x: F.dropout(rms(x, m.eps), 0.1, m.training),
    "branches on a size": lambda m, x: rms(x, m.eps) * (2 if x.shape[1] > 1000 else 1),
    "in place": lambda m, x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps)),
    "truncates": lambda m, x: rms(x, m.eps)[:, :1000],
    "has a side effect": lambda m, x: (setattr(m, "seen", x), rms(x, m.eps))[1],
}


def assert_same_step(model, original, x):
    results = []
    for module in (model, original):
        torch.manual_seed(1)
        random.seed(1)
        leaf = x.detach().requires_grad_()
        y = module(leaf.clone())
        gradients = torch.autograd.grad(y.sin().sum(), [leaf, *module.parameters()], allow_unused=True)
        results.append((y, y.stride(), gradients, list(module.buffers())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("forward", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("layout", ["planar", "interleaved", "heads first"])
def test_hand_written_norms(forward, layout):
    original, x = hand_written(forward), torch.randn(2, 16, 16, 16)  # every axis could be mistaken for the width
    x = x.transpose(1, 2) if layout == "heads first" else LAYOUTS[layout](x)
    model = copy.deepcopy(original)
    assert normkit.accelerate(model).changed == [""]
    assert_same_step(model, original, x)
    for parameters in (torch.bfloat16, torch.float32) if forward is not NORMS["permuted"] else (torch.bfloat16,):
        y, expected = (module.to(parameters)(x.bfloat16()) for module in (model, original))
        assert y.dtype == expected.dtype and torch.isclose(y, expected, rtol=1e-5).float().mean() > 0.995
    assert layout != "planar" or not {"mean", "native_layer_norm"} & operators_in(lambda: model(x.bfloat16()))


@pytest.mark.parametrize("forward", LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalikes_are_left_alone(forward):
    assert normkit.accelerate(hand_written(forward)).changed == []


def test_a_changed_attribute_is_followed():
    original = hand_written(NORMS["llama"])
    model = copy.deepcopy(original)
    normkit.accelerate(model, (torch.randn(3, 16),))
    model.eps = original.eps = 0.25
    assert_same_step(model, original, torch.randn(3, 16))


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


def residual(m, x):
    y = m.norm(m.conv(x))
    y += m.project(x)
    return m.act(y)


def reuses_the_normalized(m, x):
    y = m.norm(x)
    return m.act(y) + y


def changes_the_input_between(m, x):
    return m.norm(x) + m.act(x)


def adds_into_the_skip(m, x):
    skip = m.project(x)
    alias = skip
    skip += m.norm(x)
    return skip * alias


def without_gradient(m, x):
    with torch.no_grad():
        y = m.act(m.norm(x))
    return y * x


def maybe_none(m, x):
    extra = m.nothing(x)
    return m.act(m.norm(x if extra is None else extra))


def collects(m, x):
    skips = []
    return m.collect(m.act(m.norm(x)), skips) + sum(skips)


def reads_a_setting(m, x):
    y = m.act(m.norm(x))
    if m.settings.get("residual") is not None:
        y = y + x
    return y


BLOCKS = {
    "a list that a child fills": (collects, None),
    "a missing setting": (reads_a_setting, None),
    "an attribute of a tensor": (lambda m, x: m.act(m.norm(x)) * (1 if x.grad_fn is None else 2), None),
    "an optional child": (lambda m, x: m.act(m.norm(m.conv(x) if m.conv is not None else x)), "relu"),
    "residual": (residual, "the skip and relu"),
    "broadcast skip": (lambda m, x: F.gelu(m.norm(x) + m.project.bias[:, None, None], approximate="tanh"), None),
    "add, then norm": (lambda m, x: m.last(x + m.conv(x)), "the addition before it"),
    "mode": (lambda m, x: m.norm(x).relu() if m.training else F.silu(m.norm(x)), "relu"),
    "random": (lambda m, x: m.act(m.norm(x)) * random.random() * torch.rand(()), "relu"),
    "isinstance": (lambda m, x: m.act(m.norm(x if isinstance(x, torch.Tensor) else None)), "relu"),
    "random branch": (lambda m, x: m.act(m.norm(x)) if random.random() < 0.5 else x, None),
    "reuse": (reuses_the_normalized, None),
    "in place between": (changes_the_input_between, None),
    "into the skip": (adds_into_the_skip, None),
    "no_grad": (without_gradient, None),
    "None": (maybe_none, None),
}


def block(forward):
    model = module_with(forward, conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4), project=nn.Conv2d(4, 4, 1))
    model.last, model.act, model.settings = nn.LayerNorm(6), nn.ReLU(inplace=True), {}
    model.nothing = module_with(lambda m, x: None, child=nn.Identity())
    model.collect = module_with(lambda m, x, found: found.append(x.sin()) or x)
    return with_random_statistics(model)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_do_what_they_did(name):
    original, x = block(BLOCKS[name][0]), torch.randn(3, 4, 5, 6)
    model = copy.deepcopy(original)
    fused = [entry.detail.partition("fused with ")[2] for entry in normkit.accelerate(model) if "fused" in entry.detail]
    assert name == "broadcast skip" or fused == [BLOCKS[name][1]] * (BLOCKS[name][1] is not None)
    for training in (True, False) if name != "in place between" else ():
        assert_same_step(model.train(training), original.train(training), x)
    with torch.no_grad():
        outputs = [(random.seed(2), torch.manual_seed(2), module(x.clone()))[2] for module in (model, original)]
    torch.testing.assert_close(*outputs)


def test_a_method_replaced_on_the_instance_is_followed():
    model = block(lambda m, x: m.activate(m.norm(x)))
    type(model).activate = lambda m, x: x.relu()
    normkit.accelerate(model, (torch.randn(3, 4, 5, 6),))
    model.activate = torch.tanh
    assert model(torch.randn(3, 4, 5, 6)).min() < 0


def test_checking_changes_neither_parameters_nor_arguments():
    model, seen = nn.Embedding(5, 3, max_norm=0.1), types.SimpleNamespace(calls=0)
    model = module_with(
        lambda m, x, state: setattr(state, "calls", 1) or m.norm(m.table(x)), table=model, norm=nn.LayerNorm(3)
    )
    weight = model.table.weight.clone()
    normkit.accelerate(model, (torch.arange(5), seen))
    assert torch.equal(model.table.weight, weight) and seen.calls == 0


def test_a_large_addition_is_fused_into_the_norm():
    model, x = block(BLOCKS["add, then norm"][0]), torch.randn(50, 4, 50, 6)
    expected = model(x)
    normkit.accelerate(model)
    torch.testing.assert_close(model(x), expected)
    assert "add" not in operators_in(lambda: model(x))


CHANGES = {
    "torch's sync converter": lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model),
    "a wrapped norm": lambda model: setattr(model, "norm", nn.Sequential(model.norm, nn.Softsign())),
    "a wrapped convolution": lambda model: setattr(model, "conv", nn.Sequential(model.conv, nn.Tanh())),
    "another activation": lambda model: setattr(model, "act", nn.Softplus()),
    "a hook on the norm": lambda model: model.norm.register_forward_hook(lambda _, inputs, output: output * 2),
    "a hook on the activation": lambda model: model.act.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1),
    "swap": lambda model: normkit.swap(model, "batch", "group"),
    "freeze": normkit.freeze,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_the_model_afterwards(change):
    original, x = block(residual), torch.randn(3, 4, 5, 6)
    model = copy.deepcopy(original)
    normkit.accelerate(model, (x,))
    assert not {"relu_", "add_"} & operators_in(lambda: copy.deepcopy(model)(x))
    change(model)
    change(original)
    assert_same_step(model, original, x)


def test_everything_else_about_the_model_stays():
    model, x = block(residual).bfloat16(), torch.randn(3, 4, 5, 6).bfloat16()
    model.twin, model.norm.bias.requires_grad = model.norm, False
    objects, kind, state = (
        [*model.modules(), *model.parameters(), *model.buffers()],
        type(model),
        copy.deepcopy(model.state_dict()),
    )
    random_state = torch.get_rng_state()
    report = normkit.accelerate(model, (x,))
    assert all(
        old is new for old, new in zip(objects, [*model.modules(), *model.parameters(), *model.buffers()], strict=True)
    )
    assert isinstance(model, kind) and type(model.norm).__name__ == "BatchNorm2d" and model.twin is model.norm
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert torch.equal(random_state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [entry["layer"] for entry in report.to_dict()["entries"]] == ["norm", "last"] and "2 of 2" in str(report)


def test_statistics_follow_normkits_rules():
    model, x = block(residual), torch.randn(3, 4, 5, 6, requires_grad=True)
    normkit.accelerate(model)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    model(x * torch.nan)
    assert model.norm.num_batches_tracked == 1 and model.norm.running_var.isfinite().all()


def test_compiles_exports_and_traces():
    model, x = block(residual).eval(), torch.randn(3, 4, 5, 6)
    normkit.accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for graph in (compiled, torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(graph(x), model(x))


def test_a_wrong_result_is_caught_and_undone(monkeypatch):
    model = block(residual)
    monkeypatch.setattr(sites.TORCH_LAYERS[nn.BatchNorm2d.forward], "ours", lambda x, layer, **fusion: x * 1)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(normkit.RewriteError, match="left as it was"):
        normkit.accelerate(model, (torch.randn(3, 4, 5, 6),))
    assert kinds == [type(module) for module in model.modules()]


def test_names_stay_text_in_a_notebook():
    assert "<b>" not in normkit.accelerate(nn.ModuleDict({"<b>": nn.LayerNorm(3)}))._repr_html_()


def changes_the_skip_later(m, x):
    skip = m.project(x)
    return m.act(m.norm(m.conv(x)) + skip) + skip.mul_(2)


@pytest.mark.parametrize(
    "forward",
    [
        changes_the_skip_later,
        lambda m, x: m.act(m.norm(m.conv(x * 2)) + x),
        lambda m, x: m.act(m.norm(m.conv(x * 2)) + x.view_as(x)),
    ],
    ids=["by the block", "by its caller", "through a view"],
)
def test_a_skip_may_change_after_the_fused_call(forward):
    is_inside = forward is changes_the_skip_later
    original = module_with(lambda m, x: m.block(x) + (x if is_inside else x.mul_(2)), block=block(forward))
    model, x = copy.deepcopy(original), torch.randn(3, 4, 5, 6)
    normkit.accelerate(model)
    assert_same_step(model, original, x)
    with torch.no_grad():
        assert not {"relu", "relu_"} & operators_in(lambda: model(x))


@pytest.mark.parametrize("shortcut", [nn.Identity(), nn.Sequential(nn.Conv2d(4, 4, 1))], ids=["identity", "projected"])
def test_a_skip_that_a_convolution_saved_stays_fused(shortcut):
    model = block(residual)
    model.project = shortcut
    normkit.accelerate(model)
    assert not {"relu", "relu_"} & operators_in(lambda: model(torch.randn(3, 4, 5, 6)))


@pytest.mark.parametrize("size", [2, 2048], ids=["alone", "after an addition"])
@pytest.mark.parametrize("name", ["llama", "layer", "torch's"])
def test_an_input_that_the_original_did_not_save_may_change(name, size):
    def forward(m, x):
        x = x + x.sin()
        x += m.norm(x)
        return x

    norm = hand_written(NORMS[name]) if name in NORMS else nn.RMSNorm(16)
    model, x = module_with(forward, norm=norm).bfloat16(), torch.randn(size, 16).bfloat16().requires_grad_()
    model(x).sum().backward()
    assert normkit.accelerate(model).changed == ["norm"]
    model(x).sum().backward()


def test_a_returned_sum_has_its_whole_gradient():
    original, x = block(lambda m, x: (m.last(total := x + m.conv(x)), total)), torch.randn(50, 4, 50, 6)
    model = copy.deepcopy(original)
    normkit.accelerate(model)
    results = [module(x) for module in (model, original)]
    gradients = [torch.autograd.grad((y.sin() + total).sum(), total) for y, total in results]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("start", [0.0, torch.zeros(())], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.act(m.norm(m.router(x))) + m.router.loss,
        lambda m, x: m.router.loss + m.act(m.norm(m.router(x))),
    ],
    ids=["after the call", "before it"],
)
def test_an_attribute_that_a_child_sets_is_read_in_order(forward, start):
    original = block(forward)
    original.router = module_with(lambda m, x: setattr(m, "loss", m.loss + 1) or x, loss=start)
    model = copy.deepcopy(original)
    normkit.accelerate(model)
    for _ in range(2):
        assert_same_step(model, original, torch.randn(3, 4, 5, 6))


def test_a_model_that_differentiates_in_its_forward_is_verified():
    def force(m, x):
        return torch.autograd.grad(m.norm(x.requires_grad_()).sin().sum(), x, create_graph=True)[0]

    report = normkit.accelerate(module_with(force, norm=nn.LayerNorm(16)), (torch.randn(4, 16),))
    assert report.changed == ["norm"] and "differs by" in str(report)


def test_a_norm_that_a_later_child_also_calls_updates_in_order():
    norm = nn.BatchNorm2d(3)
    children = {"conv": nn.Conv2d(3, 3, 1), "norm": norm, "down": nn.Sequential(nn.Conv2d(3, 3, 1), norm)}
    model, x = module_with(lambda m, x: F.relu(m.norm(m.conv(x)) + m.down(x)), **children), torch.randn(4, 3, 5, 5)
    original = copy.deepcopy(model)
    normkit.accelerate(model)
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(model.state_dict(), original.state_dict())
