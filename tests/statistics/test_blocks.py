"""What `masked`, `adapting` and `pinned` share: threads, nesting, errors, checkpoints, replicas and compiling."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit

X = torch.linspace(-3, 5, 2 * 4 * 12).sin().view(2, 4, 12) + torch.linspace(0, 2, 12)
BLOCKS = {
    "mask": lambda model, n: normkit.masked(model, torch.arange(12) < torch.tensor([[12], [n]])),
    "lengths": lambda model, n: normkit.masked(model, lengths=[12, n]),
    "adapting": lambda model, n: normkit.adapting(model, prior=4),
    "pinned": lambda model, n: normkit.pinned(model, normkit.measure(model, lambda: model(X * n), show_progress=False)),
}
pytestmark = [
    pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS),
    pytest.mark.parametrize("kinds", [nn, normkit], ids=["torch", "ours"]),
]


def built(kinds):
    return nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), kinds.BatchNorm1d(4), nn.Tanh(), kinds.GroupNorm(2, 4)).eval()


def attributes(model):
    return [set(vars(module)) - {"_shortcut"} for module in model.modules()]


def test_a_block_belongs_to_its_thread_however_blocks_overlap(kinds, block):
    model, entered, leave = built(kinds), threading.Event(), threading.Event()
    plain, before = model(X), attributes(model)

    def request():
        with block(model, 7):
            entered.set()
            leave.wait(20)
            return model(X)

    with ThreadPoolExecutor(1) as pool:
        with block(model, 5):
            first = model(X)
            assert torch.equal(pool.submit(model, X).result(), plain) and not torch.allclose(first, plain)
            second = pool.submit(request)
            assert entered.wait(20) and torch.equal(model(X), first)
        assert torch.equal(model(X), plain)
        leave.set()
    with pytest.raises(ZeroDivisionError), block(model, 5), block(model, 7):
        assert torch.equal(model(X), second.result())
        raise ZeroDivisionError
    assert torch.equal(model(X), plain) and attributes(model) == before


def test_a_checkpoint_is_repeated_within_the_block(kinds, block):
    model, x, gradients = built(kinds), X.clone().requires_grad_(), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        with block(model, 5):
            loss = run(x).cos().sum()
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


def test_a_replica_takes_the_block_to_its_thread(kinds, block):
    model = built(kinds)
    with block(model, 5), ThreadPoolExecutor(1) as pool:
        replica = model._replicate_for_data_parallel()
        for name, child in model.named_children():
            replica._modules[name] = child._replicate_for_data_parallel()
            replica._modules[name]._parameters = child._parameters
        assert torch.equal(pool.submit(replica, X).result(), model(X))


def test_one_graph_serves_every_block_of_a_shape(kinds, block):
    torch.compiler.reset()
    model, graphs = built(kinds), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for n in (5, 6, 7):
        with block(model, n):
            torch.testing.assert_close(compiled(X), model(X))
    assert len(graphs) == 1
