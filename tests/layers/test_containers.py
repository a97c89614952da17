import pytest
import torch
from torch import nn

import normkit


def count_fused(output):
    """The steps of the graph behind `output` that are normkit's, and the names of the others."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    names = [node.name() for node in seen if "Accumulate" not in node.name()]
    return names.count("FusedBackward"), sorted(name for name in names if name != "FusedBackward")


@pytest.mark.parametrize("act", [nn.ReLU(True), nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Hardswish()], ids=str)
def test_sequential_fuses_a_norm_with_its_activation(act):
    fused, x = normkit.Sequential(normkit.GroupNorm(2, 4), act), torch.randn(3, 4, 5)
    assert count_fused(fused(x)) == (1, [])
    torch.testing.assert_close(fused(x), nn.Sequential(*fused)(x))


@pytest.mark.parametrize("index", [0, 1])
def test_a_hook_sees_what_it_would_without_fusion(index):
    model, x, seen = normkit.Sequential(normkit.BatchNorm1d(4), nn.ReLU()), torch.randn(6, 4), []
    handle = model[index].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)[1 - index]))
    assert model(x).min() == 0 and seen[0].min() < 0
    handle.remove()
    assert count_fused(model(x)) == (1, [])


def test_subclasses_and_replaced_children_are_not_fused():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + 1

    x = torch.randn(6, 4)
    assert normkit.Sequential(normkit.BatchNorm1d(4), Shifted())(x).min() == 1
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(normkit.Sequential(normkit.BatchNorm1d(4), nn.ReLU()))
    assert converted(x).min() == 0


class Attention(nn.MultiheadAttention):
    def forward(self, x, scale=1, **options):
        y, weights = super().forward(x, x, x, **options)
        return y * scale, weights


@pytest.mark.parametrize("norm", [normkit.RMSNorm(8), nn.LayerNorm(8), normkit.GroupNorm(1, 5)], ids=str)
def test_placement_passes_arguments_and_extra_outputs(norm):
    attention, x = Attention(8, 2), torch.randn(3, 5, 8)
    y, weights = normkit.PreNorm(norm, attention)(x, 2, need_weights=False)
    torch.testing.assert_close(y, x + attention(norm(x), 2)[0])
    assert weights is None
    torch.testing.assert_close(normkit.PostNorm(norm, attention)(x, scale=2)[0], norm(x + attention(x, 2)[0]))


def test_additions_are_fused_into_the_norm():
    x = torch.randn(3, 8, requires_grad=True)
    assert count_fused(normkit.PostNorm(normkit.LayerNorm(8), nn.Tanh())(x)) == (1, ["TanhBackward0"])
    stack = normkit.Sequential(*[normkit.PreNorm(normkit.RMSNorm(8), nn.Tanh()) for _ in range(3)])
    assert count_fused(stack(x)) == (3, ["AddBackward0", *["TanhBackward0"] * 3])
    torch.testing.assert_close(stack(x), nn.Sequential(*stack)(x))


@pytest.mark.parametrize("placement", [normkit.PreNorm, normkit.PostNorm])
def test_placement_round_a_layer_that_returns_a_pair_traces(placement):
    model, x = normkit.Sequential(placement(normkit.LayerNorm(8), nn.GRU(8, 8))), torch.randn(3, 2, 8)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_post_norm_of_nested_tensors(layout):
    block, sequences = normkit.PostNorm(normkit.LayerNorm(8), nn.Linear(8, 8)), [torch.randn(2, 8), torch.randn(3, 8)]
    y = block(torch.nested.nested_tensor(sequences, layout=layout))
    torch.testing.assert_close(y.unbind(), [block(sequence) for sequence in sequences])


def test_a_block_compiled_in_place_runs_compiled():
    block, graphs = normkit.PreNorm(normkit.LayerNorm(8), nn.Tanh()), []
    block.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    normkit.Sequential(block)(torch.randn(3, 8))
    assert graphs
