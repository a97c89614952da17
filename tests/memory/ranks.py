"""One of two processes that train with and without save_memory. Run by `test_distributed.py`."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import normkit
from tests.memory.support import SHAPE, UNIT, assert_same, held_bytes


def blocks(norm):
    """Each norm's output is saved by the next block, when FSDP has sharded the norm's parameters again."""
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Conv2d(16, 16, 1), norm(), nn.SiLU()) for _ in range(3)])


def sharded(model):
    for part in (*model, model):
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


class Reduces(nn.Module):
    """As tensor parallelism does, it sums over the ranks in place and tells autograd nothing."""

    def forward(self, x):
        dist.all_reduce(x)
        return x


def compare(model, wrap, units, saves_before_wrapping=True):
    saving = copy.deepcopy(model)
    if saves_before_wrapping:
        normkit.save_memory(saving)
    model, saving = wrap(model), wrap(saving)
    if not saves_before_wrapping:
        normkit.save_memory(saving)
    torch.manual_seed(dist.get_rank())
    x, results, held = torch.randn(SHAPE), [], []
    for twin in (model, saving):
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        for _ in range(2):
            twin(x).square().mean().backward()
            optimizer.step()
        results.append([getattr(t, "to_local", t.detach)() for t in twin.state_dict().values()])
        held.append(held_bytes(lambda twin=twin: twin(x)))
    assert_same(*results)
    assert round((held[0] - held[1]) / UNIT) == units, held


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    for is_first in (True, False):
        compare(blocks(lambda: nn.BatchNorm2d(16)), nn.parallel.DistributedDataParallel, 5, is_first)
        compare(blocks(lambda: nn.GroupNorm(4, 16)), sharded, 5, is_first)
    compare(blocks(lambda: normkit.GroupNorm(4, 16)), sharded, 5)
    compare(blocks(lambda: normkit.SyncBatchNorm(16)), nn.parallel.DistributedDataParallel, 5)
    compare(blocks(lambda: nn.Sequential(nn.BatchNorm2d(16), Reduces())), lambda model: model, 0)
    with pytest.raises(normkit.ArgumentError, match="before sharding"):
        normkit.save_memory(sharded(blocks(nn.Identity)), (torch.randn(SHAPE),))
    dist.destroy_process_group()
