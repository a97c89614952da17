"""What people do with torch's layers between calls works with normkit's, and with accelerated ones."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.support import assert_near

BATCH_METHODS = {
    "ghost": lambda: normkit.GhostBatchNorm(4, 4),
    "renorm": lambda: normkit.BatchRenorm(4),
    "switchable": lambda: normkit.SwitchableNorm2d(4),
    "batch-instance": lambda: normkit.BatchInstanceNorm2d(4),
}


def with_twin(model, ours):
    """The model, and the same on the kernels."""
    if ours is None:
        normkit.accelerate(ours := copy.deepcopy(model))
    return model, ours


@pytest.mark.parametrize("name", BATCH_METHODS)
def test_update_bn_refreshes_every_batch_method(name):
    averaged, data = AveragedModel(nn.Sequential(BATCH_METHODS[name]())), torch.randn(4, 8, 4, 5, 5) + 3
    averaged(data[0] * 9)
    update_bn(data, averaged)
    norm = averaged.module[0]
    assert_near(norm.running_mean, data.double().mean((0, 1, 3, 4)))
    assert norm.momentum == 0.1 and len([*averaged.modules()]) == 3


def test_update_bn_leaves_a_frozen_method_alone():
    model = nn.Sequential(normkit.BatchRenorm(4))
    model[0].running_mean.fill_(5)
    normkit.freeze(model)
    update_bn(torch.randn(2, 8, 4), model)
    assert model[0].running_mean.tolist() == [5] * 4


@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.convert_sync_batchnorm])
@pytest.mark.parametrize("name", BATCH_METHODS)
def test_sync_converters_leave_other_methods_alone(name, convert):
    norm = BATCH_METHODS[name]()
    assert convert(nn.Sequential(norm))[0] is norm


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("act", [nn.Identity, nn.SiLU])
@pytest.mark.parametrize("library", [nn, normkit])
def test_the_bias_may_be_stepped_before_backward(library, act, create_graph):
    ours = normkit.Sequential(normkit.GroupNorm(2, 4), act()) if library is normkit else None
    x, gradients = torch.randn(3, 4, 5), []
    for model in with_twin(nn.Sequential(nn.GroupNorm(2, 4), act()), ours):
        y = model(x)
        with torch.no_grad():
            model[0].bias += 1
        found = torch.autograd.grad(y.sin().sum(), [*model.parameters()], create_graph=create_graph)
        gradients.append(torch.autograd.grad(found[1].square().sum(), model[0].bias) if create_graph else found)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


HOOKS = {
    "tensor": lambda y, _, run: y.register_hook(lambda gradient: run() and None),
    "node": lambda y, _, run: y.grad_fn.register_hook(lambda *_: run() and None),
    "leaf": lambda _, x, run: x.register_post_accumulate_grad_hook(lambda _: run() and None),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forward_pass_in_a_gradient_hook_is_no_repeat(hook, reentrant):
    repeated, critic, x = normkit.BatchNorm1d(3), normkit.BatchRenorm(3), torch.randn(8, 3, requires_grad=True)
    y = checkpoint(lambda x: repeated(x).sin(), x, use_reentrant=reentrant)
    HOOKS[hook](y, x, lambda: [critic(x.detach())])
    y.sum().backward()
    assert critic.num_batches_tracked == repeated.num_batches_tracked == 1


@pytest.mark.parametrize("training", [False, True])
def test_an_accelerated_instance_norm_whose_tracking_was_switched_off(training):
    models, x = with_twin(nn.InstanceNorm1d(4, track_running_stats=True).train(training), None), torch.randn(3, 4, 5)
    for model in models:
        model.track_running_stats = False
    torch.testing.assert_close(*[(model(x), model.state_dict()) for model in models])


def test_batch_renorm_keeps_its_correction_while_tracking_is_off():
    norm, x = normkit.BatchRenorm(4), 2 * torch.randn(16, 4) + 1
    norm.track_running_stats = False
    assert_near(norm(x), x.double() / (1 + 1e-5) ** 0.5)  # within the limits, r and d undo the batch's statistics
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


@pytest.mark.parametrize("dtype, level", [(torch.bfloat16, 1e3), (torch.float16, 1e5)])
def test_revin_puts_the_level_back_in_full_precision(dtype, level):
    revin = normkit.RevIN(2)
    z, statistics = revin(level + torch.randn(3, 32, 2))
    forecast = z[:, -8:].to(dtype)
    assert_near(revin.invert(forecast, statistics), forecast.double() * statistics.spread + statistics.mean)
    assert revin.invert(forecast, statistics).dtype is torch.float32


@pytest.mark.parametrize(
    "build",
    [
        lambda: normkit.BatchNorm2d(4),
        lambda: normkit.InstanceNorm2d(4, track_running_stats=True),
        *[BATCH_METHODS[name] for name in ("renorm", "switchable")],
    ],
)
def test_one_graph_serves_a_schedule_of_tensors(build):
    torch.compiler.reset()
    norm, plain, graphs = build(), build().double(), []
    names = [name for name in ("momentum", "d_max") if hasattr(norm, name)]
    vars(norm).update({name: torch.tensor(0.0) for name in names})
    compiled = torch.compile(norm, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for value in (0.5, 0.25, 0.125):
        for name in names:
            getattr(norm, name).fill_(value)
            setattr(plain, name, value)
        x = torch.randn(3, 4, 2, 2) + 2
        assert_near(compiled(x), plain(x.double()))
    assert_near(norm.running_var, plain.running_var)
    assert len(graphs) == 1


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_exported_batch_norm_turns_to_eval_by_its_flag(momentum):
    """As torchao's `move_exported_model_to_eval` does it."""
    norm, x = normkit.BatchNorm2d(4, momentum=momentum), torch.randn(4, 4, 3, 3) + 2
    norm(x)
    exported = torch.export.export(copy.deepcopy(norm), (x,)).module()
    (node,) = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
    node.update_arg(5, False)
    exported.recompile()
    torch.testing.assert_close((exported(x), exported.running_var), (norm.eval()(x), norm.running_var))
