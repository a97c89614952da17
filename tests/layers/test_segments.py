"""Norms over the rows of graphs and packed sequences."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from normkit import extend, functional
from tests.support import assert_matches, assert_near, operators_in, prelu_with, with_gaps

backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def by_segment(formula, x, index):
    y = torch.zeros_like(x)
    for segment in index.unique():
        y[index == segment] = formula(x[index == segment])
    return y


def standardized(x, index, groups, weight=1.0, bias=0.0):
    def formula(rows):
        grouped = rows.unflatten(1, (groups, -1))
        variance, mean = torch.var_mean(grouped, (0, 2), correction=0, keepdim=True)
        return ((grouped - mean) / (variance + 1e-5).sqrt()).flatten(1)

    return by_segment(formula, x, index) * weight + bias


def graph_formula(x, index, weight, bias, mean_scale):
    def formula(rows):
        centred = rows - mean_scale * rows.mean(0)
        return centred / (centred.square().mean(0) + 1e-5).sqrt()

    return by_segment(formula, x, index) * weight + bias


def index_of(sizes, shuffled=True):
    index = torch.repeat_interleave(torch.tensor(sizes))
    return index[torch.randperm(len(index))] if shuffled else index


SIZES = {"small": [7, 0, 1, 40, 0, 12], "few and large": [3000, 1, 1700], "many": [9, 33, 70] * 40}


@backends
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("channels, groups", [(3, 3), (40, 40), (40, 4), (33, 1)])
def test_against_the_formula(backend, shuffled, sizes, channels, groups):
    index = index_of(sizes, shuffled)
    tensors = {"x": torch.randn(len(index), channels) + index[:, None] % 3, "weight": torch.randn(channels)}

    def ours(x, weight, bias):
        if groups == channels:
            return functional.instance_norm(x, weight=weight, bias=bias, segments=index)
        return functional.group_norm(x, groups, weight, bias, segments=index)

    with normkit.backend(backend):
        exact = lambda x, weight, bias: standardized(x, index, groups, weight, bias)  # noqa: E731
        assert_matches(ours, exact, tensors | {"bias": torch.randn(channels)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_an_activation_and_a_skip(dtype):
    index = index_of(SIZES["small"])
    tensors = {name: with_gaps(torch.randn(len(index), 20).to(dtype)) for name in ("x", "skip")}
    ours = lambda x, skip: normkit.InstanceNorm1d(20)(x, segments=index.int(), act="silu", skip=skip)  # noqa: E731
    assert_matches(ours, lambda x, skip: F.silu(standardized(x, index, 20) + skip), tensors)


@pytest.mark.parametrize("layer", [normkit.GroupNorm(2, 8), normkit.SwitchableNorm1d(8)], ids=["kernel", "rule"])
def test_scale_and_slopes_go_by_row_even_with_as_many_segments_as_rows(layer):
    index, x = torch.tensor([3, 0, 3, 0, 3]), torch.randn(5, 8)
    scale, slopes, segments = torch.randn(5, 8), torch.rand(8), {"segments": index, "num_segments": 5}
    y = layer(x, scale=scale, act=prelu_with(slopes), **segments)
    assert_near(y, F.prelu(layer(x, **segments) * scale, slopes))


def test_a_large_mean_costs_no_digits():
    index = index_of([500, 300])
    x = torch.randn(800, 16) + 1e4 * (1 + index[:, None])
    assert_near(functional.instance_norm(x, segments=index), standardized(x.double(), index, 16))


def test_the_kernels_do_all_the_work():
    index, layer, x = index_of([5, 9]), normkit.GroupNorm(2, 8), torch.randn(14, 8)
    assert not {"scatter_add", "index_select", "sort", "mul"} & operators_in(lambda: layer(x, segments=index))


def test_repeated_calls_follow_the_index():
    layer, x, index = normkit.GroupNorm(2, 8), torch.randn(30, 8), torch.zeros(30, dtype=torch.int64)
    for count in (3, 3, 3, 3, 5, 2, 2, 7):
        index.copy_(torch.arange(30) % count)
        assert_near(layer(x, segments=index), standardized(x.double(), index, 2))
    index[0] = -1
    with pytest.raises(normkit.ArgumentError, match="negative"):
        layer(x, segments=index)


@backends
def test_running_statistics_average_the_segments_that_have_a_spread(backend):
    layer, index = normkit.InstanceNorm1d(4, momentum=1.0, track_running_stats=True), index_of([6, 0, 1, 9])
    x = torch.randn(16, 4)
    with normkit.backend(backend):
        layer(x, segments=index)
        assert_near(layer.running_var, (x[index == 0].double().var(0) + x[index == 3].double().var(0)) / 2)
        expected = (x.double() - layer.running_mean) / (layer.running_var.double() + 1e-5).sqrt()
        assert_near(layer.eval()(x, segments=index), expected)


@backends
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_graph_norm(backend, sizes):
    index, layer = index_of(sizes), normkit.GraphNorm(20)
    tensors = {"x": torch.randn(len(index), 20) + 1, "weight": torch.randn(20), "bias": torch.randn(20)}
    ours = lambda x, **own: torch.func.functional_call(layer, own, (x, index))  # noqa: E731
    with normkit.backend(backend):
        assert_matches(
            ours, lambda x, **own: graph_formula(x, index, **own), tensors | {"mean_scale": torch.rand(20) / 2}
        )


@pytest.mark.parametrize(
    "make",
    [normkit.SwitchableNorm1d, normkit.BatchInstanceNorm1d, normkit.FilterResponseNorm, normkit.GlobalResponseNorm],
)
def test_a_rule_takes_segments_for_samples(make):
    layer, samples = make(6), torch.randn(3, 6, 11)
    for parameter in layer.parameters():
        parameter.data.uniform_(0.2, 0.8)
    y = layer(samples.transpose(1, 2).flatten(0, 1), segments=index_of([11] * 3, False), act="silu")
    assert_near(y, layer(samples, act="silu").transpose(1, 2).flatten(0, 1))


def test_a_method_that_would_ignore_them_refuses():
    x, index = torch.randn(8, 4), index_of([3, 5])
    with pytest.raises(normkit.ArgumentError, match="takes no segments"):
        extend.finish(x, x, segments=index)
    with pytest.raises(normkit.ArgumentError, match="takes no segments"):
        normkit.GhostBatchNorm(4, 2)(x, segments=index)


@backends
@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"segments": torch.tensor([0, -1, 1])}, "negative"),
        ({"segments": torch.tensor([0, 2, 1]), "num_segments": 2}, "below num_segments"),
        ({"segments": torch.zeros(3)}, "dtype"),
        ({"segments": torch.zeros(3, dtype=torch.bool)}, "dtype"),
        ({"segments": torch.tensor([0, 1])}, r"shape \(3,\)"),
        ({"segments": torch.tensor([0, 1, 2**40])}, "too many"),
        ({"segments": torch.tensor([0, 1, 1]), "num_segments": 2**40}, "too many"),
        ({"num_segments": 2}, "goes with segments"),
        ({"segments": torch.tensor([0, 1, 1]), "mask": torch.ones(3, dtype=torch.bool)}, "mask"),
    ],
)
def test_a_bad_index_is_named(backend, keywords, message):
    with normkit.backend(backend), pytest.raises(normkit.ArgumentError, match=message):
        normkit.GroupNorm(2, 4)(torch.randn(3, 4), **keywords)


def test_no_rows():
    x, index = torch.randn(0, 4, requires_grad=True), torch.zeros(0, dtype=torch.int64)
    normkit.GraphNorm(4)(normkit.GroupNorm(2, 4)(x, segments=index), index).sum().backward()
    assert x.grad.shape == (0, 4)


def test_off_the_cpu_no_value_is_read_where_the_number_is_given():
    x, index = torch.empty(9, 4, device="meta"), torch.empty(9, dtype=torch.int64, device="meta")
    assert normkit.GraphNorm(4, device="meta")(x, index, 3).shape == (9, 4)
    assert normkit.InstanceNorm1d(4)(x, segments=index, num_segments=3).shape == (9, 4)


@pytest.mark.parametrize("make", [lambda: normkit.GraphNorm(4), lambda: normkit.GroupNorm(2, 4)])
def test_second_derivatives(make):
    layer, index, x = make(), index_of([4, 0, 5]), torch.randn(9, 4)

    def penalty_gradients(layer, x):
        x = x.clone().requires_grad_()
        y = layer(x, index) if isinstance(layer, normkit.GraphNorm) else layer(x, segments=index)
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *layer.parameters()])

    exact = penalty_gradients(copy.deepcopy(layer).double(), x.double())
    torch.testing.assert_close(penalty_gradients(layer, x), exact, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_one_graph_serves_all_batches_and_checks_each_index():
    torch.compiler.reset()
    layer = normkit.GraphNorm(8)
    compiled = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    for step, sizes in enumerate(([5, 6, 9], [4, 0, 9, 12], [30, 7])):
        x, index = torch.randn(sum(sizes), 8, requires_grad=True), index_of(sizes)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_near(compiled(x, index, len(sizes)), layer(x, index))
    with pytest.raises(normkit.ArgumentError, match="below num_segments"):
        compiled(x, index + 1, 2)


def test_graph_norm_is_pygs():
    theirs = pytest.importorskip("torch_geometric.nn").GraphNorm(8)
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours, index, x = normkit.GraphNorm(8), index_of([5, 1, 9]), torch.randn(15, 8)
    ours.load_state_dict(theirs.state_dict())
    for arguments in ((), (index,), (index, 5)):
        torch.testing.assert_close(ours(x, *arguments), theirs(x, *arguments))
    assert ours(x.bfloat16(), index).dtype == theirs(x.bfloat16(), index).dtype


@pytest.mark.parametrize("norm", ["graph_norm", "instance_norm", "layer_norm"])
def test_accelerate_takes_pygs_norms(norm):
    model = pytest.importorskip("torch_geometric.nn").GIN(8, 16, 2, 4, norm=norm)
    index = index_of([9, 1, 20], False)
    x, edges, original = torch.randn(30, 8), torch.randint(30, (2, 80)), copy.deepcopy(model)
    report = normkit.accelerate(model, (x, edges), kwargs={"batch": index})
    assert "norms.0" in report.changed, report
    for keywords in ({"batch": index}, {"batch": index, "batch_size": 4}, {}):
        torch.testing.assert_close(model(x, edges, **keywords), original(x, edges, **keywords), rtol=1e-4, atol=1e-4)
    assert "scatter_add_" not in operators_in(lambda: model.norms[0](torch.randn(30, 16), index))


def test_a_release_of_pyg_that_computes_something_else_is_left_alone():
    class GraphNorm(nn.Module):
        def forward(self, x, batch=None, batch_size=None):
            return x * 2

        forward.__module__, forward.__qualname__ = "torch_geometric.nn.norm.graph_norm", "GraphNorm.forward"

    assert not normkit.accelerate(GraphNorm()).changed
