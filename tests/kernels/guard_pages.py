"""Runs every CPU kernel with each tensor and scratch buffer against an inaccessible page. An overrun kills it."""

import ctypes
import itertools
import math
import mmap
import sys

import torch

import normkit
from normkit.kernels.cpu import launch

_regions = []


def guarded_bytes(size, at_start):
    page = mmap.PAGESIZE
    inner = max(1, math.ceil(size / page)) * page
    region = mmap.mmap(-1, inner + 2 * page)
    _regions.append(region)
    base = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for guard in (base, base + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page if at_start else page + inner - size
    return region, offset, base + offset


def main():
    at_start = False

    def guarded(tensor):
        if tensor.numel() == 0:
            return tensor
        region, offset, _ = guarded_bytes(tensor.nbytes, at_start)
        flat = torch.frombuffer(region, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach()).detach()

    def guarding(allocate):
        return lambda *args, **kwargs: guarded(allocate(*args, **kwargs))

    launch.zeroed_scratch = lambda size: (None, guarded_bytes(size, at_start)[2])
    assert "normkit.kernels.cpu.rowwise" not in sys.modules, "the kernels would keep the original scratch allocator"
    torch.empty_like = guarding(torch.empty_like)
    torch.Tensor.new_empty = guarding(torch.Tensor.new_empty)
    torch.Tensor.new_empty_strided = guarding(torch.Tensor.new_empty_strided)
    torch.set_num_threads(3)

    shapes = [(2, 3, 5), (3, 18, 17), (1, 3, 301), (5, 33, 331), (1, 3, 11003)]
    for side, shape, dtype, last in itertools.product((0, 1), shapes, (torch.float32, torch.bfloat16), (0, 1)):
        at_start = side == 0

        def draw(shape=shape, dtype=dtype, last=last):
            tensor = torch.randn(shape).to(dtype)
            return guarded(tensor.mT.contiguous().mT if last else tensor)

        channels, mask = shape[1], guarded(torch.rand(shape[::2]) > 0.3)
        fused = {"act": "relu", "skip": draw().requires_grad_()}
        calls = [
            (normkit.BatchNorm1d(channels), fused),
            (normkit.BatchNorm1d(channels).eval(), fused),
            (normkit.GroupNorm(3, channels), {**fused, "mask": mask}),
            (normkit.SwitchableNorm1d(channels), fused),
            (normkit.LayerNorm(shape[-1]), {"residual": draw()}),
            (normkit.ChannelNorm(channels), {}),
            (normkit.LocalResponseNorm(4), {}),
        ]
        for norm, keywords in calls:
            for tensor in norm.state_dict(keep_vars=True).values():
                tensor.data = guarded(tensor)
            output = norm(draw().requires_grad_(), **keywords)
            (output[0] if isinstance(output, tuple) else output).backward(draw())
    print("intact")
