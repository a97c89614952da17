"""Runs every CPU kernel with each tensor and scratch buffer against an inaccessible page. An overrun kills it."""

import ctypes
import itertools
import math
import mmap

import torch

import normkit
from normkit import internals
from normkit.backends.cpu.call import symbols

FLOATS = "float64", "float32", "bfloat16"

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

    dtypes = {getattr(internals.c_library(), f"aoti_torch_dtype_{name}")(): getattr(torch, name) for name in FLOATS}

    def new_tensor(rank, shape, strides, dtype, _device, _index, handle):
        _regions.append(guarded(torch.empty_strided(shape[:rank], strides[:rank], dtype=dtypes[dtype])))
        _regions.append(ctypes.c_void_p(_regions[-1]._cdata))
        handle[0] = ctypes.addressof(_regions[-1])
        return 0

    def scratch(size, count=1):
        """Kernels ask for a cache line more than they use, to align it. This is aligned already."""
        return guarded_bytes(-(-size * count // 64) * 64 - 64, at_start)[2]

    word, words, small = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int32
    callbacks = {
        "aoti_torch_empty_strided": ctypes.CFUNCTYPE(small, word, words, words, small, small, small, words)(new_tensor),
        "aoti_torch_delete_tensor_object": ctypes.CFUNCTYPE(small, word)(lambda _: 0),
        "malloc": ctypes.CFUNCTYPE(word, word)(scratch),
        "calloc": ctypes.CFUNCTYPE(word, word, word)(scratch),
        "free": ctypes.CFUNCTYPE(None, word)(lambda _: None),
    }
    addresses = symbols.addresses() | {name: ctypes.cast(f, ctypes.c_void_p).value for name, f in callbacks.items()}
    symbols.addresses = lambda: addresses
    torch.set_num_threads(3)

    shapes = [(2, 3, 5), (3, 18, 17), (1, 3, 301), (5, 33, 331), (1, 3, 11003)]
    for side, shape, dtype, last in itertools.product((0, 1), shapes, (torch.float32, torch.bfloat16), (0, 1)):
        at_start = side == 0

        def draw(shape=shape, dtype=dtype, last=last):
            tensor = torch.randn(shape).to(dtype)
            return guarded(tensor.mT.contiguous().mT if last else tensor)

        channels, mask = shape[1], guarded(torch.rand(shape[::2]) > 0.3)
        fused = {"act": "relu", "skip": draw().requires_grad_()}
        planes, rows = (
            dict.fromkeys(("scale", "shift"), guarded(torch.randn(size)).requires_grad_())
            for size in ((*shape[:2], 1), (shape[0], 1, shape[2]))
        )
        calls = [
            (normkit.BatchNorm1d(channels), fused),
            (normkit.BatchNorm1d(channels).eval(), fused),
            (normkit.GroupNorm(3, channels), {**fused, "mask": mask}),
            (normkit.SwitchableNorm1d(channels), fused),
            (normkit.LayerNorm(shape[-1]), {"residual": draw()}),
            (normkit.ChannelNorm(channels), {}),
            (normkit.LocalResponseNorm(4), {}),
        ]
        if dtype is torch.float32:
            gated = {"gate": draw().requires_grad_(), "gate_first": True, "branch_scale": rows["scale"]}
            calls += [
                (normkit.GroupNorm(3, channels), {**fused, **planes, "act": torch.nn.PReLU(channels)}),
                (normkit.ChannelNorm(channels, centred=False), fused | planes),
                (normkit.RMSNorm(shape[-1], groups=math.gcd(shape[-1], 7)), fused | rows | gated),
            ]
        for norm, keywords in calls:
            for tensor in norm.state_dict(keep_vars=True).values():
                tensor.data = guarded(tensor)
            output = norm(draw().requires_grad_(), **keywords)
            (output[0] if isinstance(output, tuple) else output).backward(draw())
    print("intact")
