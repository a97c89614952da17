"""After `fold`, the paths that the example did not take give what they gave."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.models import with_random_statistics

X = torch.linspace(-2, 2, 24).view(2, 4, 3)


class Parts(nn.Module):
    """In a subclass's forward, the example takes the path with `other=False`."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
        self.norm_0, self.norm_1 = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.convs = nn.ModuleList(nn.Conv1d(4, 4, 1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(2))
        self.stack = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.by_name = nn.ModuleDict({"a": nn.BatchNorm1d(4), "b": nn.Identity()})
        self.switch, self.depth = False, 2

    def forward(self, x, other=False):
        return self.norm(self.conv(x))


def built(forward=Parts.forward, **methods):
    return with_random_statistics(type("Net", (Parts,), {"forward": forward, **methods})()).eval()


def early_return(m, x, other=False):
    x = m.conv(x)
    if other:
        return x
    return m.norm(x)


def collected(m, x, other=False):
    taken = []
    for index, layer in enumerate(m.stack):
        x = layer(x)
        if other and index == 0:
            taken.append(x)
    return sum(taken, x)


def broken_off(m, x, other=False):
    for layer in m.stack:
        x = layer(x)
        if other:
            break
    return x


def in_place(m, x, other=False):
    x = m.conv(x)
    if other:
        x.relu_()
    return m.norm(x)


def after_an_error(m, x, other=False):
    y = m.conv(x)
    try:
        return m.norm(y) * (1 / (not other))
    except ZeroDivisionError:
        return y


def carried_over(m, x, other=False):
    y, rounds = 0, 1 + other
    while rounds:
        total, y, rounds = x + y, m.conv(x), rounds - 1
        x = m.norm(y) + total
    return x


def in_a_late_round(m, x, other=False):
    oldest = older = old = 0
    for _ in range(1 + 9 * other):
        y = m.conv(x)
        total, oldest, older, old = m.norm(y) + oldest, older, old, y
    return total


def at_a_late_count(m, x, other=False):
    for index in range(1 + 50 * other):
        y = m.conv(x)
        y = y if index == 50 else m.norm(y)
    return y


def through_a_closure(m, x, other=False):
    y = m.conv(x)

    def raw():
        return y

    return raw() if other else m.norm(y)


def through_a_filled_list(m, x, other=False):
    layers = [m.conv]
    if not other:
        layers.append(m.norm)
    return functools.reduce(lambda y, layer: layer(y), layers, x)


def by_class(m, x, other=False):
    for layer in m.stack:
        x = layer(x)
        if other and isinstance(layer, nn.BatchNorm1d):
            return x
    return x


def through_a_default(m, x, other=False):
    steps = [lambda y, layer=layer: layer(y) for layer in m.stack]
    return steps[0](x) if other else m.stack(x)


def by_the_batch(m, x, other=False):
    m.norm.train(other)
    y = m.norm(m.conv(x))
    m.norm.eval()
    return y


def hooked(m, x, other=False):
    taken = []
    if other:
        with m.conv.register_forward_hook(lambda layer, args, y: taken.append(y)):
            m(x)
    return sum(taken, m.norm(m.conv(x)))


def suppressed(m, x, other=False):
    x = m.conv(x)
    with contextlib.suppress(ZeroDivisionError):
        x = 1 / (not other) * m.norm(x)
    return x


def imported_inside(m, x, other=False):
    from tests.models import conv_of

    return conv_of(m)(x) if other else m.norm(m.conv(x))


def apply_if(condition, layer, x):
    return layer(x) if condition else x


PARTING = {
    "another domain": lambda m, x, other=False: m.norms[int(other)](m.conv(x)),
    "by a computed name": lambda m, x, other=False: getattr(m, f"norm_{int(other)}")(m.conv(x)),
    "by key": lambda m, x, other=False: m.by_name["b" if other else "a"](m.conv(x)),
    "another layer": lambda m, x, other=False: m.norm(m.convs[int(other)](x)),
    "no layer": lambda m, x, other=False: m.norm(x if other else m.conv(x)),
    "a slice": lambda m, x, other=False: m.stack[: 3 - 2 * other](x),
    "a member": lambda m, x, other=False: m.stack[0](x) if other else m.stack(x),
    "by path": lambda m, x, other=False: m.get_submodule("stack.0" if other else "stack")(x),
    "a helper": lambda m, x, other=False: apply_if(not other, m.norm, m.conv(x)),
    "the weight": lambda m, x, other=False: F.conv1d(x, m.conv.weight) if other else m.norm(m.conv(x)),
    "the statistics": lambda m, x, other=False: m.norm(m.conv(x)) + (m.norm.running_var[0] if other else 0),
    "mapped": lambda m, x, other=False: torch.vmap(m.conv)(x) if other else m.norm(m.conv(x)),
    "by map": lambda m, x, other=False: next(map(m.conv, [x])) if other else m.norm(m.conv(x)),
    "any part": lambda m, x, other=False: m.stack[int(other) - 1 :][: 3 - 2 * other](x) if other else m.stack(x),
    "past its hooks": lambda m, x, other=False: m.conv.forward(x) if other else m.norm(m.conv(x)),
    "another reshape": lambda m, x, other=False: m.norm(m.conv(x).view(-1, 4) if other else m.conv(x)),
    "an absent attribute": lambda m, x, other=False: early_return(m, x, getattr(m, "absent", False)),
    "another axis": lambda m, x, other=False: m.norm(m.conv(x[..., :2].repeat(1, 1, 2)).transpose(1, 1 + other)),
    "or a default": lambda m, x, other=False: m.stack[: other or 3](x),
    "its parameters": lambda m, x, other=False: F.conv1d(x, *m.conv.parameters()) if other else m.norm(m.conv(x)),
    "its state": lambda m, x, other=False: m.norm(m.conv(x)) * (m.conv.state_dict()["bias"][0] if other else 1),
    "a named tensor": lambda m, x, other=False: (
        m.norm(m.conv(x)) * (m.get_buffer("norm.running_var")[0] if other else 1)
    ),
    "if it has one": lambda m, x, other=False: m.norm(m.conv(x)) * (getattr(m.norm, "bias", X)[0] if other else 1),
    "the norm's parameters": lambda m, x, other=False: (
        m.norm(m.conv(x)) * (sum(m.norm.parameters())[0] if other else 1)
    ),
    "a dict": lambda m, x, other=False: {False: m.norm, True: abs}[other](m.conv(x)),
}
FUNCTIONS = early_return, collected, broken_off, in_place, after_an_error, carried_over, through_a_closure
FUNCTIONS += in_a_late_round, at_a_late_count
FUNCTIONS += through_a_filled_list, by_class, through_a_default, hooked, suppressed, imported_inside
PARTING |= {function.__name__: function for function in FUNCTIONS}


def assert_stays_apart(model, call):
    expected = call(model)
    report = normkit.fold(model, (X,))
    assert not report.changed and any("line" in entry.detail or "another path" in entry.detail for entry in report)
    torch.testing.assert_close(call(model), expected)


@pytest.mark.parametrize("forward", PARTING.values(), ids=PARTING)
def test_an_argument_that_parts_the_pair(forward):
    assert_stays_apart(built(forward), lambda model: model(X, True))


def test_an_argument_that_sets_the_norms_mode():
    assert "changes its mode" in str(normkit.fold(built(by_the_batch), (X,)))


def test_an_attribute_that_parts_the_pair():
    def switched(model):
        model = copy.copy(model)
        model.switch = True
        return model(X)

    assert_stays_apart(built(lambda m, x: early_return(m, x, m.switch)), switched)


def replaces_the_statistics(m, x):
    m.norm.running_mean = x.mean((0, 2))
    return m(x)


def replaces_an_item(m, x):
    m._modules["norm"] = m.norms[len(x) % 2]


def sets_the_data(m, x):
    m.conv.weight.data = x


def sets_the_eps(m, x):
    m.norm.eps = x


def builds_a_layer(m, x):
    m.conv = nn.Conv1d(4, 4, 1)


def deletes_the_norm(m, x):
    del m.norm


METHODS = {
    "the output": lambda m, x: m.conv(x),
    "the norm": lambda m, x: m.norm(x),
    "the weight": lambda m, x: x.mT @ m.conv.weight[..., 0],
    "other statistics": replaces_the_statistics,
    "another norm by name": lambda m, x: setattr(m, "norm", m.norm_0),
    "another norm as a child": lambda m, x: m.add_module("norm", m.norm_0),
    "another norm as an item": replaces_an_item,
    "a keyword": lambda m, *, x: x.mT @ m.conv.weight[..., 0],
    "a walk": lambda m, x: [layer(x) for layer in m.modules() if isinstance(layer, nn.Conv1d)],
    "no required argument": lambda m, x=X: m.conv(x),
    "the weight with no required argument": lambda m, x=X: x.mT @ m.conv.weight[..., 0],
    "the weight itself": lambda m, x=None: m.conv.weight,
    "a partial method": functools.partialmethod(early_return, other=True),
    "a function for later": lambda m, x: lambda y: m.conv(y),
    "a value to store": lambda m, x=None: setattr(m, "size", m.conv.weight.norm()),
    "fusing": lambda m, x=None: m.conv.weight * m.norm.running_var.rsqrt().view(-1, 1, 1),
    "initializing": lambda m, x=None: nn.init.zeros_(m.conv.weight),
    "copying a weight in": lambda m, x: m.conv.weight.data.copy_(x),
    "other data": sets_the_data,
    "another eps": sets_the_eps,
    "another layer": builds_a_layer,
    "no norm": deletes_the_norm,
}


@pytest.mark.parametrize("name", ["features", "_features"])
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_second_method(method, name):
    inner = built(**{name: method})
    model = nn.Sequential(inner) if name == "features" else inner
    expected, report = model(X), normkit.fold(model, (X,))
    assert len(report.changed) == 1 and f"Net.{name}" in str(report)
    torch.testing.assert_close(model(X), expected)
    with pytest.raises(normkit.ArgumentError, match=f"Net.{name} cannot be called after normkit.fold"):
        getattr(inner, name)(X)


class WithSideMethods(Parts):
    def forward(self, x):
        return self.stack(super().forward(x))

    def features(self, x):
        return self._raw(x)

    def more_features(self, x):
        return -self._raw(x)

    def _raw(self, x):
        return self.conv(x)

    def negated(self, x):
        return -self(x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_only_the_methods_that_part_a_pair_raise_and_also_in_copies():
    model = with_random_statistics(WithSideMethods()).eval()
    expected = model(X)
    assert normkit.fold(model, (X,), only="norm").changed == ["norm"]
    assert normkit.fold(model, (X,)).changed == ["stack.1"] and type(model) is WithSideMethods
    for form in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(form.negated(X), -expected)
        for method in (form.features, form.more_features, form._raw):
            with pytest.raises(normkit.ArgumentError, match="only="):
                method(X)


def test_a_second_method_stays_if_the_pair_parts_anyway():
    assert_stays_apart(built(early_return, features=METHODS["the output"]), lambda model: model.features(X))


def test_a_second_method_that_cannot_be_closed():
    features = METHODS["the output"]
    called = built(lambda m, x, other=False: m.norm(m.features(x) if other else m.conv(x)), features=features)
    assert_stays_apart(called, lambda model: model(X, True))
    assert_stays_apart(built(__getitem__=features), lambda model: model[X])
    held = built(features=features).features
    assert_stays_apart(held.__self__, lambda _: held(X))
    by_name = built(lambda m, x: getattr(m, m.way)(x), first=early_return, second=Parts.forward)
    by_name.way = "first"
    assert_stays_apart(by_name, lambda model: model.first(X, True))


ON_THE_CLASS = {
    "static": staticmethod(lambda owner, x: owner.conv(x)),
    "static with the norm": staticmethod(lambda owner, x: owner.norm(x)),
    "class": classmethod(lambda cls, owner, x: owner.conv(x)),
}


@pytest.mark.parametrize("method", ON_THE_CLASS.values(), ids=ON_THE_CLASS)
def test_a_static_or_class_method(method):
    assert_stays_apart(built(features=method), lambda model: type(model).features(model, X))
    called = built(lambda m, x, other=False: m._features(m, x) if other else m.norm(m.conv(x)), _features=method)
    assert_stays_apart(called, lambda model: model(X, True))


def test_a_partial_method_that_the_forward_calls_or_the_user_holds():
    raw = functools.partialmethod(early_return, other=True)
    called = built(lambda m, x, other=False: m.raw(x) if other else m.norm(m.conv(x)), raw=raw)
    assert_stays_apart(called, lambda model: model(X, True))
    held = (model := built(raw=raw)).raw
    assert_stays_apart(model, lambda _: held(X))


def test_a_property_that_reads_the_weight():
    assert_stays_apart(built(size=property(lambda m: m.conv.weight.norm())), lambda model: model.size)


def test_methods_that_are_no_paths_stay_open():
    model = built(
        hold=lambda m: [parameter.requires_grad_(False).numel() for parameter in m.conv.parameters()],
        zero_last=lambda m: nn.init.zeros_(m.norm.weight) if hasattr(m.norm, "weight") else None,
        dtype=property(lambda m: m.conv.weight.dtype),
        unit=staticmethod(lambda x, dim: x / x.norm(dim=dim)),
    )
    report = normkit.fold(model, (X,))
    assert report.changed == ["norm"] and "no longer" not in str(report)


def remembers_the_mean(m, mode=True):
    m.mean = m.norm.running_mean.clone()
    return nn.Module.train(m, mode)


def holds_the_weight(m, mode=True):
    m.norm.weight.requires_grad = False
    return nn.Module.train(m, mode)


@pytest.mark.parametrize("train, swaps", [(remembers_the_mean, False), (holds_the_weight, True)])
def test_a_parent_whose_train_uses_the_norms_tensors(train, swaps):
    model = built(train=train)
    assert_stays_apart(model, lambda model: model.eval()(X))
    assert bool(normkit.swap(model, "batch", "group", "norm").changed) == swaps
    assert model.train().training


def test_a_parent_that_reaches_into_its_child():
    model = built(lambda m, x, other=False: m.child.conv(x) if other else m.child(x))
    model.child = built()
    assert_stays_apart(model, lambda model: model(X, True))


def test_a_sibling_that_holds_the_layer_in_a_list():
    model = built(lambda m, x, other=False: m.sibling(x) if other else m.norm(m.conv(x)))
    model.sibling = built(lambda m, x: m.borrowed[0](x))
    model.sibling.borrowed = [model.conv]
    assert_stays_apart(model, lambda model: model(X, True))


def test_a_method_that_puts_another_norm_in_its_place():
    def use_second(m):
        m.norm = m.norm_1

    def second(model):
        model = copy.deepcopy(model)
        model.use_second()
        return model(X)

    assert_stays_apart(built(use_second=use_second), second)


def test_a_method_that_adds_a_domain():
    def add(m):
        m.norms.append(nn.BatchNorm1d(4))

    model = built(lambda m, x, domain=0: m.norms[domain](m.conv(x)), add=add)
    del model.norms[1]
    assert normkit.fold(model, (X,)).changed == ["norms.0"]
    with pytest.raises(normkit.ArgumentError, match="cannot be called"):
        model.add()


def test_a_method_that_puts_a_step_between_the_two():
    def activate(m):
        m.between = nn.ReLU()

    def activated(model):
        model = copy.deepcopy(model)
        model.activate()
        return model(X)

    model = built(lambda m, x: m.norm(m.between(m.conv(x))), activate=activate)
    model.between = nn.Identity()
    assert_stays_apart(model, activated)


def test_a_method_that_replaces_both():
    def prune(m):
        m.conv = nn.Identity()
        m.norm = nn.Identity()

    model = built(prune=prune)
    assert normkit.fold(model, (X,)).changed == ["norm"]
    model.prune()
    assert model(X) is X


def test_a_second_head_that_the_forward_never_calls():
    model = built()
    model.head = nn.Sequential(model.conv, model.norm_0)
    assert_stays_apart(model, lambda model: model.head(X))


def test_a_container_that_holds_the_layer_and_is_only_indexed():
    model = built(lambda m, x: m.norm(m.stem[0](x)))
    model.stem = nn.Sequential(nn.Conv1d(4, 4, 1))
    assert normkit.fold(model, (X,)).changed == ["norm"]


def test_a_method_of_a_mixin_from_another_file():
    def first(m, x):
        return next(m.children())(x)

    first.__module__ = "mixins"
    assert "Net.first" in str(normkit.fold(built(first=first), (X,)))


def test_a_method_that_builds_another_norm():
    model = built(renew=lambda m: setattr(m, "norm", nn.BatchNorm1d(4)))
    expected = model(X)
    assert normkit.fold(model, (X,)).changed == ["norm"]
    with pytest.raises(normkit.ArgumentError, match=r"Net\.norm cannot be replaced .* inside conv"):
        model.renew()
    torch.testing.assert_close(model(X), expected)


def test_a_folded_norm_cannot_be_replaced_from_outside():
    model = built(lambda m, x: m.norms[0](m.convs[0](m.stack(m.active(m.conv(x))))))
    model.active = model.norm
    expected = model(X)
    assert len(normkit.fold(model, (X,)).changed) == 3
    for form in (model, copy.deepcopy(model)):
        for parent, name in (form, "active"), (form, "norms"), (form.stack, "1"):
            for new in (form.norm_1, nn.Identity(), None):
                with pytest.raises(normkit.ArgumentError, match="cannot be replaced"):
                    setattr(parent, name, new)
    model.active, model.norms = nn.Sequential(model.active), copy.deepcopy(model.norms)
    torch.testing.assert_close(model(X), expected)
    model.stack = nn.Identity()  # with its layer


def linear_stack(norm=nn.BatchNorm1d):
    return with_random_statistics(nn.Sequential(nn.Linear(3, 4), norm(4), nn.ReLU())).eval()


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return F.relu(super().forward(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, WithActivation])
def test_a_linear_layer_at_another_rank(norm):
    model, rows = linear_stack(norm), X[0]
    expected = model(rows)
    assert model(X).shape == (2, 4, 4) and normkit.fold(model, (rows,)).changed == ["1"]
    for form in (model, pickle.loads(pickle.dumps(model)), torch.jit.script(model)):
        torch.testing.assert_close(form(rows), expected)
        with pytest.raises((normkit.ArgumentError, torch.jit.Error), match="rank 2; at rank 3"):
            form(X)
    exported, compiled = torch.export.export(model, (rows,)), torch.compile(model, backend="eager", fullgraph=True)
    assert all(str(node.target).startswith("aten.") for node in exported.graph.nodes if node.op == "call_function")
    for form in (exported.module(), compiled, torch.fx.symbolic_trace(model), torch.jit.trace(model, rows)):
        torch.testing.assert_close(form(rows), expected)
    with pytest.raises(RuntimeError, match="number of dimensions"):
        torch.jit.trace(model, rows)(X)


def test_a_convolution_without_a_batch_axis():
    model, x = built(), torch.randn(2, 4, 4)
    assert model(x[0]).shape == (4, 4) and normkit.fold(model, (x,)).changed == ["norm"]
    with pytest.raises(normkit.ArgumentError, match="rank 3; at rank 2"):
        model(x[0])


def test_a_trusted_example_leaves_no_guard():
    model = linear_stack()
    assert normkit.fold(model, (X[0],), trust_example=True).changed and not model[1]._modules
    model[1] = nn.Identity()


def zipped(m, x, other=False):
    for conv, norm in zip(m.convs, m.norms, strict=True):
        x = conv(x)
        x = F.relu(norm(x))
    return x if other else -x


def indexed(m, x):
    for index in range(m.depth):
        x = m.norms[index](m.convs[index](x))
    return x


def initialize(m, scale):
    for layer in m.modules():
        if isinstance(layer, (nn.Conv1d, nn.BatchNorm1d)):
            nn.init.constant_(layer.weight, scale)
            m.initialized.append(layer)
            nn.utils.parametrize.is_parametrized(layer, "weight")


TOGETHER = {
    "zipped": (zipped, 2),
    "indexed": (indexed, 2),
    "enumerated": (lambda m, x: [m.norms[i](m.convs[i](y)) for i, y in enumerate(x.split(1))][1], 2),
    "by computed names": (lambda m, x: getattr(m, "norm_{}".format(0))(m.conv(x)), 1),  # noqa: UP032
    "a branch around both": (lambda m, x, other=False: x if other else m.norm(m.conv(x)), 1),
    "a helper": (lambda m, x: apply_if(True, m.norm, m.conv(x)), 1),
    "checkpointed": (lambda m, x: checkpoint(m.stack, x, use_reentrant=False), 1),
    "a private method": (lambda m, x: m.norm(m._first(x)), 1),
    "reshaped alike": (lambda m, x, other=False: m.norm(m.conv(x).flatten(2) if other else m.conv(-x).flatten(2)), 1),
    "a slice that holds both": (lambda m, x: m.stack[:2](x), 1),
}


@pytest.mark.parametrize("forward, count", TOGETHER.values(), ids=TOGETHER)
def test_pairs_that_never_part(forward, count):
    private = {"_first": lambda m, x: m.conv(x)} if "_first" in forward.__code__.co_names else {}
    model = built(forward, initialize=initialize, **private)
    expected, kind = model(X), type(model)
    assert len(normkit.fold(model, (X,)).changed) == count and type(model) is kind
    torch.testing.assert_close(model(X), expected)


class Configured(nn.Module):
    def __init__(self, has_norm=True):
        super().__init__()
        self.has_norm, self.taps = has_norm, [1]
        self.conv = nn.Conv1d(4, 4, 1)
        if has_norm:
            self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        y = self.conv(x)
        if 0 in self.taps or not self.has_norm:
            return y
        return self.norm(y)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_options_that_the_fold_relies_on_cannot_change():
    model = with_random_statistics(Configured()).eval()
    expected = model(X)
    assert "Configured.has_norm" in str(normkit.fold(model, (X,)))
    for form in (pickle.loads(pickle.dumps(model)), torch.jit.script(model), torch.export.export(model, (X,)).module()):
        torch.testing.assert_close(form(X), expected)
    with pytest.raises(normkit.ArgumentError, match="has_norm = True"):
        model.has_norm = False
    model.taps.append(0)
    with pytest.raises(normkit.ArgumentError, match="taps"):
        model(X)


class Bypassed(nn.BatchNorm1d):
    is_on = True

    def forward(self, x):
        return super().forward(x) if self.is_on else x


def test_a_switch_inside_the_norm():
    model = built()
    model.norm = with_random_statistics(Bypassed(4)).eval()
    assert "depends on its is_on" in str(normkit.fold(model, (X,))) and type(model.norm) is Bypassed
    model.norm.is_on, expected = True, model(X)  # that of an instance can be held still
    assert normkit.fold(model, (X,)).changed == ["norm"]
    for form in (model, pickle.loads(pickle.dumps(model.norm))):
        with pytest.raises(normkit.ArgumentError, match="is_on = True"):
            getattr(form, "norm", form).is_on = False
    torch.testing.assert_close(model(X), expected)


def test_a_keyword_on_another_path():
    model = built(lambda m, x, other=False: m.norm(m.conv(x), act="relu") if other else m.norm(m.conv(x)))
    model.norm = normkit.BatchNorm1d(4).eval()
    assert_stays_apart(model, lambda model: model(X, True))


def test_code_without_source():
    single = built(eval("lambda m, x: m.stack(m.norm(m.conv(x)).relu())"))
    assert normkit.fold(single, (X,)).changed == ["norm", "stack.1"]
    whole, sliced = (
        built(eval(f"lambda m, x, other=False: {code}(x) if x.ndim else x"))
        for code in ("m.stack", "m.stack[: 3 - 2 * other]")
    )
    assert normkit.fold(whole, (X,)).changed == ["stack.1"] and not normkit.fold(sliced, (X,)).changed
    branching = built(eval("lambda m, x, other=False: m.conv(x) if other else m.norm(m.conv(x))"))
    assert "not available" in normkit.fold(branching, (X,)).entries[0].detail
    assert normkit.fold(branching, (X,), trust_example=True).changed == ["norm"]


def test_a_flag_of_an_inner_block_that_the_model_never_sets():
    model = nn.Sequential(built(early_return))
    assert "Net.other" in str(report := normkit.fold(model, (X,))) and report.changed == ["0.norm"]
    with pytest.raises(normkit.ArgumentError, match="other = False"):
        model[0](X, other=True)
