"""What each rank of `test_distributed.py` runs. All ranks draw the same data and take their own part."""

import contextlib
import copy
import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import normkit
from tests import formulas
from tests.diagnosis import runs
from tests.ops import cuda_stand_ins
from tests.ops.costs import Launches
from tests.support import assert_near, interleave, saved_by


def check_pooled(shapes, members, group=None, offset=0.0, masked=False, wrap=lambda norm: norm):
    """Rank `members[i]` holds a batch of `shapes[i]`."""
    parts = [[torch.randn(shape) + shift for shift in (offset, 0, 0)] for shape in shapes]  # x, skip and dy
    has_mask = [masked] * len(shapes) if isinstance(masked, bool) else masked
    masks = [torch.rand(n, *rest) > (0.3 if has else -1) for (n, _, *rest), has in zip(shapes, has_mask, strict=False)]
    norm = normkit.SyncBatchNorm(4, momentum=None, process_group=group)
    norm.weight.data.normal_()[0] = 0
    if dist.get_rank() not in members:
        return
    own = members.index(dist.get_rank())

    def joined(tensors):
        return torch.cat([tensor.movedim(1, -1).flatten(0, -2) for tensor in tensors])

    whole, skips, dys = (joined(tensors).double() for tensors in zip(*parts, strict=True))
    valid, weight = torch.cat([mask.flatten() for mask in masks]), norm.weight.detach().double().requires_grad_()
    expected = formulas.batch_norm(whole.requires_grad_(), weight, None, skips, valid, "silu")
    expected.backward(dys)

    x, skip, dy = parts[own]
    x = (interleave(x) if own else x).requires_grad_()
    y = wrap(norm)(x, act="silu", skip=skip, mask=masks[own] if has_mask[own] else None)
    y.backward(dy)
    counts = [mask.numel() for mask in masks]
    assert_near(joined([y]), expected.split(counts)[own], floor=1)
    assert_near(joined([x.grad]), whole.grad.split(counts)[own], floor=1)
    dist.all_reduce(norm.weight.grad, group=group)
    assert_near(norm.weight.grad, weight.grad, floor=10)
    assert_near(norm.running_mean, whole[valid].mean(0), floor=1)
    assert_near(norm.running_var, whole[valid].var(0))


def check_running_norm(rank, world):
    norm, batches = normkit.RunningNorm(3), [torch.randn(size, 3) + 1e3 for size in (5, 0, 2)[:world]]
    norm(batches[rank])
    norm(batches[rank] * (torch.nan if rank == 0 else 1))
    variance, mean = torch.var_mean(torch.cat(batches).double(), 0, correction=0)
    torch.testing.assert_close((norm.mean, norm.var), (mean.float(), variance.float()))
    assert norm.count == sum(map(len, batches))


def synchronization(rank, world):
    check_running_norm(rank, world)
    everyone = list(range(world))
    uneven = [(3, 4, 5), (1, 4, 9), (2, 4, 1)][:world]
    check_pooled(uneven, everyone, offset=1000.0)
    check_pooled(uneven, everyone, masked=True)
    check_pooled([(0, 4, 5), (1, 4, 7), (1, 4, 1)][:world], everyone)
    check_pooled(uneven[:2], [0, world - 1], dist.new_group([0, world - 1]))
    check_pooled(uneven, everyone, wrap=lambda norm: torch.compile(norm, fullgraph=True, backend="aot_eager"))
    with normkit.backend("native"):
        check_pooled(uneven, everyone)
    check_collectives_and_higher_derivatives(rank, world)

    with normkit.backend("native"), cuda_stand_ins.registered():
        check_pooled(uneven, everyone)
        check_pooled([(2, 4, 3, 5), (1, 4, 2, 2), (2, 4, 1, 1)][:world], everyone)
        check_pooled([(0, 4, 5), (1, 4, 7), (0, 4, 1)][:world], everyone)
        check_pooled(uneven, everyone, masked=[True, False, False])  # the formula beside torch's operators
        check_collectives_and_higher_derivatives(rank, world)
        check_fused_operators(rank, world)


def check_fused_operators(rank, world):
    whole, dys = torch.randn(2, 600 * world, 4, 1, 1).bfloat16()  # more values than bfloat16 can count
    for options in ({}, {"affine": False}, {"bias": False, "track_running_stats": False, "dtype": torch.bfloat16}):
        norm, x = normkit.SyncBatchNorm(4, **options), whole.chunk(world)[rank][3 * rank :].clone().requires_grad_()
        kept = torch.cat([torch.arange(603 * each, 600 * (each + 1)) for each in range(world)])
        own = kept // 600 == rank
        with Launches() as forward:
            y, saved = saved_by(lambda norm=norm, x=x: norm(x))
        dy = dys[kept][own]
        with Launches() as backward:
            y.backward(dy)
        exact = whole[kept].double().requires_grad_()
        (expected := formulas.batch_norm(exact)).backward(dys[kept].double())
        assert_near(y, expected[own])
        assert_near(x.grad, exact.grad[own])
        assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 4] == [x.data_ptr()]
        assert "batch_norm_elemt" in forward.names and "batch_norm_backward_elemt" in backward.names
        if not options:
            assert (len(forward.names), len(backward.names)) == (17, 11)

    norm = normkit.SyncBatchNorm(4)
    for samples in (0, rank == 1):  # no value on any rank, and one in all
        y = norm(torch.randn(int(samples), 4, requires_grad=True))
        y.sum().backward()
        assert not y.any() and not norm.weight.grad.any()
    assert norm.skipped_updates.tolist() == [2, 2] and norm.running_var.tolist() == [1] * 4

    x = torch.randn(3, 4, requires_grad=True)
    checkpoint(lambda x: norm(x).sin(), x, use_reentrant=False).sum().backward()
    assert norm.num_batches_tracked == 1


def check_collectives_and_higher_derivatives(rank, world):
    norm, whole = normkit.SyncBatchNorm(4), torch.randn(2 * world, 4, 3)
    x = whole.chunk(world)[rank].clone().requires_grad_()
    with torch.profiler.profile() as profile:
        norm(x).sin().sum().backward()
    assert [event.name for event in profile.events() if event.name.startswith("c10d::")] == [
        "c10d::_allgather_base_",
        "c10d::allreduce_",
    ]

    def penalty_gradient(function, x):
        (slope,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    expected = penalty_gradient(formulas.batch_norm, whole.double().requires_grad_())
    assert_near(penalty_gradient(norm, x), expected.chunk(world)[rank], floor=expected.abs().max().item())

    before = copy.deepcopy(norm.state_dict())
    norm(x * (torch.nan if rank == 0 else 1))
    torch.testing.assert_close(norm.state_dict(), before)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x in batches:
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in model.state_dict().values()]


def training(rank, world):
    def build(batch_norm):
        torch.manual_seed(1)
        layers = nn.Conv1d(3, 6, 1), batch_norm(6), nn.ReLU(), normkit.GroupNorm(2, 6), normkit.LayerNorm(5)
        return normkit.Sequential(*layers)

    mesh, batches = init_device_mesh("cpu", (world,)), torch.randn(4, 6, 3, 5)
    expected, own = train(build(normkit.BatchNorm1d), batches), batches.chunk(world, 1)[rank]
    torch.testing.assert_close(train(nn.parallel.DistributedDataParallel(build(normkit.SyncBatchNorm)), own), expected)
    sharded = build(normkit.SyncBatchNorm)
    for module in (sharded[4], sharded):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(train(sharded, own), expected)

    for norm in (normkit.LayerNorm(5), normkit.RMSNorm(5)):
        parallel = parallelize_module(copy.deepcopy(norm), mesh, SequenceParallel(sequence_dim=0))
        sequences = [distribute_tensor(x, mesh, [Shard(0)]) for x in batches]
        torch.testing.assert_close(train(parallel, sequences), train(norm, batches))


def whole_models(rank, world):
    model, whole = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(9, 8, 4) * torch.arange(9).view(-1, 1, 1)
    wrapped = nn.parallel.DistributedDataParallel(model)
    normkit.recalibrate(wrapped, list(whole[:2] if rank == 0 else whole[2:]), show_progress=False)
    assert_near(model[0].running_var, whole.double().var((0, 1), correction=0))

    (finding,) = normkit.doctor(model, (whole[5],)).findings
    assert finding.code == "unsynced"
    exec(finding.fix, {"model": model, "normkit": normkit})
    assert normkit.doctor(model, (whole[5],)).findings == []


def outlive(rank, vanish):
    norm = normkit.SyncBatchNorm(4)
    norm(torch.randn(3, 4))
    dist.barrier()
    norm.process_group = dist.new_group(timeout=timedelta(seconds=3))
    before = copy.deepcopy(norm.state_dict())
    if rank == 1:
        vanish()
    else:
        with pytest.raises(RuntimeError, match=r"Timed out|Connection"):
            norm(torch.randn(3, 4))
        torch.testing.assert_close(norm.state_dict(), before)
    os._exit(0)


def monitoring(rank, world):
    """Only one rank has a monitor, so any collective of its own would hang."""

    def sharded(model, compiled=False):
        for part in (*model.blocks, model):
            if compiled and part is not model:
                part.compile(backend="aot_eager")
            fully_shard(part, mesh=init_device_mesh("cpu", (world,)))
        return model

    def synchronized():
        return nn.parallel.DistributedDataParallel(runs.convolutions(normkit.SyncBatchNorm))

    for build, norm in [
        (lambda: nn.parallel.DistributedDataParallel(runs.Transformer()), "norm"),
        (synchronized, "1"),
        (lambda: sharded(runs.Transformer()), "blocks.1.norm"),
        (lambda: sharded(runs.Transformer(), compiled=True), "blocks.1.norm"),
    ]:
        losses = []
        for is_monitored in (False, rank == 0):
            torch.manual_seed(0)
            model = build()
            with normkit.monitor(model, every=2) if is_monitored else contextlib.nullcontext() as watch:
                losses.append(torch.stack(runs.train(model)[:5]))
        assert torch.equal(*losses)
        if rank == 0:
            assert not watch.notes and not watch.findings, watch
            assert (
                runs.steps_of(watch, f"input_rms/{norm}") == runs.steps_of(watch, f"gain_gradient/{norm}") == [0, 2, 4]
            )


def death(rank, world):
    outlive(rank, lambda: time.sleep(1))


def absence(rank, world):
    outlive(rank, lambda: time.sleep(6))


if __name__ == "__main__":
    scenario, store, world, rank = *sys.argv[1:3], *map(int, sys.argv[3:])
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), world, rank)
    torch.manual_seed(0)
    globals()[scenario](rank, world)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
