import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import normkit
from tests.support import on_cpu_backends

LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (16, 4)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (5, 4, 9)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (5, 4, 7, 7)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3), (5, 4, 9)),
    "grouped transposed": (lambda: nn.ConvTranspose3d(4, 6, 2, groups=2), (3, 4, 3, 3, 3)),
}
METHODS = {
    "weight": normkit.weight_norm,
    "spectral": normkit.spectral_norm,
    "standardized": normkit.weight_standardization,
    "scaled": partial(normkit.weight_standardization, scaled=True, gamma="relu"),
}
each_layer = pytest.mark.parametrize("build, shape", LAYERS.values(), ids=LAYERS)
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def unit_weights(layer):
    """The weights that feed each output channel, picked out by index."""
    weight = layer.weight.double()
    if not getattr(layer, "transposed", False):
        return weight.flatten(1)
    inputs, outputs = weight.shape[0] // layer.groups, weight.shape[1]
    return torch.stack([weight[unit // outputs * inputs :][:inputs, unit % outputs].flatten() for unit in range(6)])


@each_layer
@each_method
def test_a_copy_can_lose_its_parametrization_alone(method, build, shape):
    layer, x = method(build()).eval(), torch.randn(shape)
    clone = parametrize.remove_parametrizations(copy.deepcopy(layer), "weight")
    torch.testing.assert_close(pickle.loads(pickle.dumps(clone))(x), layer(x))
    clone.load_state_dict(build().state_dict())


@each_method
def test_second_derivatives(method):
    layer, x = method(nn.ConvTranspose1d(4, 2, 2, groups=2)).double().eval(), torch.randn(1, 4, 3).double()
    names, values = zip(*layer.named_parameters(), strict=True)
    assert torch.autograd.gradgradcheck(lambda *p: functional_call(layer, dict(zip(names, p, strict=True)), x), values)


@each_method
def test_compiles_and_exports(method):
    layer, x = method(nn.Conv1d(4, 6, 3)), torch.randn(5, 4, 9)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(
            *[torch.autograd.grad(m(x).sin().sum(), list(m.parameters())) for m in (compiled, layer)]
        )
    program = torch.export.export(layer.eval(), (x,))
    assert "normkit" not in str(program.graph)
    torch.testing.assert_close(program.module()(x), layer(x))


@each_layer
@pytest.mark.parametrize("api", [parametrizations, nn.utils], ids=["parametrization", "hook"])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchs_checkpoints_load(name, api, build, shape):
    theirs, ours = (nn.Sequential(getattr(library, name)(build())) for library in (api, normkit))
    for parameter in theirs.parameters():
        parameter.data.uniform_(0.1, 1)
    x = torch.randn(shape)
    theirs(x)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))
    assert api is nn.utils or ours.state_dict().keys() == theirs.state_dict().keys()


@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("inputs, outputs, groups", [(1, 6, 1), (4, 1, 1), (4, 4, 4), (4, 6, 2)])
@on_cpu_backends
def test_torchs_transposed_checkpoints_load_with_any_dim(inputs, outputs, groups, dim):
    build = partial(nn.ConvTranspose1d, inputs, outputs, 3, groups=groups)
    theirs, ours = parametrizations.weight_norm(build(), dim=dim), normkit.weight_norm(build())
    theirs.parametrizations.weight.original0.data.uniform_(-1, 1)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("dim", [0, 1, 2, None])
@on_cpu_backends
def test_weight_norm_with_torchs_dim(dim):
    ours, theirs = (
        library.weight_norm(nn.ConvTranspose1d(4, 6, 3), dim=dim) for library in (normkit, parametrizations)
    )
    ours.parametrizations.weight.original0.data.uniform_()
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours.weight, theirs.weight)


@each_layer
@on_cpu_backends
def test_weight_norm_gives_each_output_unit_its_length(build, shape):
    layer, x = build(), torch.randn(shape)
    before = layer(x)
    torch.testing.assert_close(normkit.weight_norm(layer)(x), before)
    layer.parametrizations.weight.original0.data.view(-1).copy_(torch.arange(1, 7))
    torch.testing.assert_close(unit_weights(layer).norm(dim=1).float(), torch.arange(1.0, 7))


@pytest.mark.parametrize("dim", ["output", 0, 1, 2, None])
def test_weight_norm_on_torchs_operators_has_the_formulas_derivatives(dim):
    layer = nn.ConvTranspose1d(4, 6, 3, groups=2).double()
    layer.weight.data[0], layer.weight.data[:, 0], layer.weight.data[..., 0] = 0, 0, 0
    chain = normkit.weight_norm(layer, dim=dim).parametrizations.weight
    chain.original0.data.uniform_(1, 2)

    def derivatives(backend):
        with normkit.backend(backend):
            found = [layer.weight, *torch.autograd.grad(layer.weight.exp().sum(), list(chain.parameters()))]
            for _ in range(3):
                found += torch.autograd.grad(
                    sum(t.sin().sum() for t in (layer.weight, *found[3:])), chain.original1, create_graph=True
                )
        return found

    torch.testing.assert_close(derivatives("native"), derivatives("reference"))


def test_weight_norm_of_zero_tiny_and_huge_rows():
    layer = nn.Linear(4, 3)
    weight = layer.weight.data.mul_(torch.tensor([[0], [1e-30], [1e25]])).clone()
    torch.testing.assert_close(normkit.weight_norm(layer).weight, weight, atol=0, rtol=1e-6)
    layer(torch.randn(2, 4)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@each_layer
@pytest.mark.parametrize("library", [normkit, parametrizations], ids=["normkit", "torch"])
def test_data_dependent_initialization(library, build, shape):
    first, x = library.weight_norm(build()), torch.randn(shape) * 3 + 2
    width = first(x).shape[-1]
    model = nn.Sequential(first, nn.SyncBatchNorm(6), nn.ReLU(), library.weight_norm(nn.Linear(width, 5)))
    assert normkit.init_weight_norm(model, x, scale=2.0) == ["0", "3"]
    assert model[1].num_batches_tracked == 0 and not first._forward_pre_hooks
    for units in (first(x).transpose(0, 1).flatten(1), model(x).flatten(0, -2).t()):
        assert units.mean(1).abs().max() < 1e-5 and (units.std(1, correction=0) - 2).abs().max() < 1e-4


def test_initialization_under_autocast():
    model = nn.Sequential(normkit.weight_norm(nn.Linear(4, 6)), normkit.weight_norm(nn.Linear(6, 5)))
    x = torch.randn(64, 4) + 2
    with torch.autocast("cpu"):
        model(x)
        normkit.init_weight_norm(model, x)
    assert model(x).mean(0).abs().max() < 0.1


@pytest.mark.parametrize(
    "batch, message", [(torch.ones(1, 4), "at least two finite values"), (torch.zeros(8, 4).half(), "too little")]
)
def test_a_failed_initialization_changes_nothing(batch, message):
    layer = normkit.weight_norm(nn.Linear(4, 6, dtype=batch.dtype))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(normkit.ArgumentError, match=message):
        normkit.init_weight_norm(layer, batch)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@each_layer
def test_spectral_norm_converges_to_the_largest_singular_value(build, shape):
    layer = normkit.spectral_norm(build(), n_power_iterations=500)
    matrix = layer.weight.transpose(0, int(getattr(layer, "transposed", False))).flatten(1)
    assert torch.linalg.matrix_norm(matrix.double(), 2).item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e-14, 1e25])
def test_spectral_norm_of_tiny_and_huge_weights(scale):
    layer = nn.Linear(4, 6)
    expected = layer.weight / torch.linalg.matrix_norm(layer.weight, 2)
    layer.weight.data *= scale
    torch.testing.assert_close(normkit.spectral_norm(layer, n_power_iterations=500).weight, expected)


def test_spectral_norm_recovers_from_a_zero_weight():
    layer = nn.Linear(4, 6)
    nn.init.zeros_(layer.weight)
    assert not normkit.spectral_norm(layer, n_power_iterations=100).weight.any()
    layer.parametrizations.weight.original.data.normal_()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=1e-4)


def checkpointed(function, reentrant):
    return partial(checkpoint, function, use_reentrant=reentrant)


WRAPPERS = {
    "eager": checkpointed,
    "compiled inside": lambda f, reentrant: checkpointed(
        torch.compile(f, fullgraph=True, backend="aot_eager"), reentrant
    ),
    "compiled outside": lambda f, reentrant: torch.compile(
        checkpointed(f, reentrant), fullgraph=True, backend="aot_eager"
    ),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", [1, 2], ids=["one call a region", "two calls a region"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("earlier", [lambda layer: layer, normkit.weight_norm], ids=["alone", "after weight norm"])
def test_spectral_norm_under_checkpointing(earlier, wrap, calls, reentrant):
    torch.compiler.reset()
    plain, x = normkit.spectral_norm(earlier(nn.Linear(8, 8))), torch.randn(3, 8, requires_grad=True)
    for parameter in plain.parameters():
        parameter.data.normal_()  # the vectors are now far from converged
    other = copy.deepcopy(plain)

    def region(layer):
        return lambda x: layer(layer(x).sin() if calls == 2 else x).sin()

    for function in (region(plain), wrap(region(other), reentrant)):
        # A compiled graph that repeats its own region needs the buffers as it left them, so it runs once.
        function(x if wrap is WRAPPERS["compiled outside"] else function(x)).sum().backward()
    torch.testing.assert_close(*[[parameter.grad for parameter in layer.parameters()] for layer in (other, plain)])
    torch.testing.assert_close(other.state_dict(), plain.state_dict())


NESTINGS = {
    "before": lambda outer, inner, layer, x: outer(lambda z: inner(layer)(layer(z)).sin())(x),
    "after": lambda outer, inner, layer, x: outer(lambda z: layer(inner(layer)(z).sin()).sin())(x),
    "twice": lambda outer, inner, layer, x: sum(outer(lambda z: inner(layer)(z).sin())(x * k) for k in (1, 2)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_spectral_norm_under_nested_checkpoints(nest, reentrant):
    plain, x = normkit.spectral_norm(nn.Linear(8, 8)), torch.randn(3, 8, requires_grad=True)
    for parameter in plain.parameters():
        parameter.data.normal_()
    other = copy.deepcopy(plain)
    wrappers = [partial(checkpointed, reentrant=mode) for mode in reentrant]
    for loss in (nest(lambda f: f, lambda f: f, plain, x).sum(), nest(*wrappers, other, x).sum()):
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*[[parameter.grad for parameter in layer.parameters()] for layer in (other, plain)])
    torch.testing.assert_close(other.state_dict(), plain.state_dict())


@each_layer
@pytest.mark.parametrize("scaled", [False, True])
def test_standardization(build, shape, scaled):
    layer = build()
    layer.weight.data += 100
    raw = unit_weights(layer)
    expected = (raw - raw.mean(1, keepdim=True)) / (raw.var(1, correction=0, keepdim=True) + 1e-3).sqrt()
    normkit.weight_standardization(layer, eps=1e-3, scaled=scaled)
    torch.testing.assert_close(unit_weights(layer), expected / raw.shape[1] ** (scaled / 2), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: normkit.weight_norm(nn.ReLU()), "no tensor named 'weight'"),
        (lambda: normkit.weight_norm(nn.LazyLinear(3)), "not initialized"),
        (lambda: normkit.spectral_norm(nn.Linear(2, 2), dim=2), "no dimension"),
        (lambda: normkit.spectral_norm(normkit.spectral_norm(nn.Linear(2, 2))), "already has"),
        (lambda: normkit.weight_standardization(nn.Linear(1, 2)), "two or more inputs"),
        (lambda: normkit.weight_standardization(nn.Linear(2, 2), scaled=True, gamma="swish"), "no gain is known"),
        (lambda: normkit.weight_standardization(nn.Linear(2, 2), scaled=True, gamma=nn.ReLU()), "gamma must be"),
        (lambda: normkit.weight_standardization(nn.Linear(2, 2), scaled=True, gain_init=torch.nan), "gain_init must"),
        (lambda: normkit.spectral_norm(nn.Linear(2, 2), dim="output"), "no dimension"),
        (lambda: normkit.init_weight_norm(nn.Linear(2, 2), torch.ones(3, 2)), "call weight_norm first"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(normkit.ArgumentError, match=message):
        call()
