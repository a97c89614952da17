"""Compiles, without a GPU, the kernels that typical calls launch, and counts what their sm_90 code holds.

`python -m tests.kernels.gpu_builds [pattern]` prints the counts, for the calls whose name matches.
"""

import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from unittest import mock

import torch
import triton

import normkit
from normkit.backends.triton import device
from normkit.table import Table
from tests.kernels import gpu_driver
from tests.support import interleave

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)(.*);", re.MULTILINE)
_FLOAT64 = r"D(ADD|MUL|FMA|SETP|MNMX)|.*(F64|64H)"


def _count(pattern, opcodes):
    return sum(re.match(pattern, opcode) is not None for opcode in opcodes)


@functools.cache
def describe(binary):
    """The main loop is the last that loads. A kernel without any counts as one loop."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]
    whole = [opcode for _, opcode, _ in code if opcode != "NOP"]
    jumps = [(int(rest.split("0x")[-1], 16), address) for address, opcode, rest in code if opcode.startswith("BRA")]
    loops = [[opcode for address, opcode, _ in code if start <= address <= end] for start, end in jumps]
    loops = [loop for loop in loops if _count("LDG", loop)]
    main = loops[-1] if loops else whole
    return {
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "instructions": len(whole),
        "float64": _count(_FLOAT64, whole),
        "spills": _count("STL|LDL", whole),
        "atomics": _count(r"(ATOMG?|REDG?)\.", whole),
        "loop": len(main) if loops else 0,
        "wide_loads": _count(r"LDG.*\.128", main),
        "half_loads": _count(r"LDG.*\.U16", main),
        "narrow_stores": _count(r"STG.*\.U16", main),
        "loop_float64": _count(_FLOAT64, main),
        # Any division takes a reciprocal or calls a routine. A sigmoid has one reciprocal for its exponential.
        "divisions": max(0, _count(r"MUFU\.RCP", main) - _count(r"MUFU\.EX2", main)) + _count("CALL", main),
        "exchanges": _count("BAR|SHFL", main),
    }


def _half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def _leaf(tensor):
    return tensor.detach().requires_grad_()


def few_calls():
    """A name, a layer, its input and keywords. Parameters are float32, so a 2-byte load is an unvectorized input."""
    yield "batch 7x7", normkit.BatchNorm2d(2048), _half(32, 2048, 7, 7), {"act": "relu"}
    yield (
        "instance 24 last",
        normkit.InstanceNorm2d(24, track_running_stats=True),
        interleave(_half(128, 24, 28, 28)),
        {},
    )
    yield "layer 64x56x56", normkit.LayerNorm((64, 56, 56)), _half(8, 64, 56, 56), {}


def all_calls():
    yield from few_calls()
    for side, channels in (7, 512), (14, 1024), (28, 128):
        planar = _half(32, channels, side, side)
        for name, x in (f"{side}x{side}", planar), (f"{side}x{side} last", interleave(planar)):
            yield f"batch skip {name}", normkit.BatchNorm2d(channels), x, {"act": "relu", "skip": _leaf(x)}
            yield f"group {name}", normkit.GroupNorm(32, channels), x.half(), {"act": "silu"}
    image, mask = _half(8, 128, 48, 48), torch.ones(8, 48, 48, dtype=torch.bool)
    planes = torch.ones(8, 128, 1, 1, requires_grad=True)
    for name, x in ("planar", image), ("last", interleave(image)), ("49x49", _half(8, 128, 49, 49)):
        valid = torch.ones_like(x[:, 0], dtype=torch.bool) if name == "49x49" else mask
        yield f"masked {name}", normkit.GroupNorm(32, 128), x, {"act": "silu", "mask": valid.contiguous()}
        modulated = {"scale": planes, "shift": planes, "act": torch.nn.PReLU(128)}
        yield f"modulated {name}", normkit.GroupNorm(32, 128), x, modulated
        yield f"eval float32 {name}", normkit.BatchNorm2d(128).eval(), x.float(), {"act": "gelu"}
        skip = {"act": "gelu", "skip": _leaf(x), "mask": valid.contiguous()}
        yield f"masked {name} skip", normkit.BatchNorm2d(128), x, skip
    yield "batch 24 last", normkit.BatchNorm2d(24), interleave(_half(32, 24, 56, 56)), {"act": "relu6"}
    yield "batch 2-D", normkit.BatchNorm1d(1000), _half(4096, 1000), {"act": "gelu_tanh"}
    yield "many samples", normkit.InstanceNorm1d(8, track_running_stats=True), _half(5000, 8, 64), {}
    yield "switchable", normkit.SwitchableNorm2d(128, momentum=None), image, {"act": "hardswish"}
    yield "64-bit planes", normkit.BatchNorm2d(2048), _half(11000, 2048, 7, 7), {"act": "relu"}

    for width in 72, 768, 4096, 8192, 20000:
        rows = _half(1024, width)
        yield f"layer {width}", normkit.LayerNorm(width), rows, {"residual": rows}
        yield f"rms float32 {width}", normkit.RMSNorm(width), rows.float(), {}
    rows, gains = _half(8, 128, 3, 1024)[:, :, 0], torch.ones(8, 1, 1024, requires_grad=True)
    adaln = {"residual": rows, "branch_scale": gains, "scale": gains, "shift": gains}
    yield "adaLN", normkit.LayerNorm(1024, elementwise_affine=False), rows, adaln
    yield "gated", normkit.RMSNorm(1024, groups=4), rows, {"gate": _leaf(rows), "gate_first": True}
    yield "l2", normkit.L2Norm(clamp=True), rows, {}
    yield "planar channels", normkit.ChannelNorm(128, centred=False), image, {"act": "silu"}

    yield "planar channels 512", normkit.ChannelNorm(512), _half(8, 512, 32, 32), {"skip": _half(8, 512, 32, 32)}
    wide, gains = _half(2, 2, 4096), torch.ones(2, 1, 4096, requires_grad=True)
    everything = {"residual": wide, "skip": _leaf(wide), "gate": _leaf(wide), "act": "gelu"}
    everything |= dict.fromkeys(("branch_scale", "scale", "shift"), gains)
    yield "everything", normkit.LayerNorm(4096), wide, everything
    yield "odd, 9000 planar channels", normkit.ChannelNorm(9000), torch.empty(2, 9000, 64), {}
    after = {"gate": _leaf(rows), "gate_act": "sigmoid", "out_dtype": torch.float32}
    yield "gated after", normkit.RMSNorm(1024, unit_offset=True), rows, after
    yield "heads", normkit.RMSNorm(128), _half(8, 512, 3, 16, 128)[:, :, 1].transpose(1, 2), {}
    yield "frozen", normkit.BatchNorm2d(128).eval().requires_grad_(False), image, {"act": "relu", "skip": image}
    yield "odd, 2x2", normkit.GroupNorm(32, 512), _half(32, 512, 2, 2), {}
    yield "group 2-D", normkit.GroupNorm(32, 512), _half(4096, 512), {}
    rows = _half(1024, 4096)
    yield "layer skip gelu", normkit.LayerNorm(4096), rows, {"skip": _leaf(rows), "act": "gelu", "residual": rows}
    yield "layer float32 sum", normkit.LayerNorm(4096), rows, {"residual": _leaf(rows.float())}
    gains = _leaf(_half(8, 1, 4096))
    modulations, rows = dict.fromkeys(("branch_scale", "scale", "shift"), gains), rows.view(8, 128, 4096)
    yield "adaLN half", normkit.LayerNorm(4096, elementwise_affine=False), rows, {"residual": rows, **modulations}
    yield "adaLN, affine", normkit.LayerNorm(4096), rows, {"residual": rows, **modulations}
    yield "gated float32", normkit.RMSNorm(4096, bias=True), rows.float(), {"gate": _leaf(rows.float()), "act": "gelu"}
    yield "odd, with sizes of 1", normkit.BatchNorm1d(1), torch.empty(1, 1, 3), {}
    yield "odd planes", normkit.InstanceNorm2d(3), _half(1, 3, 225, 225), {}
    yield "odd channels last", normkit.BatchNorm2d(3), interleave(_half(8, 3, 32, 32)), {}
    yield "odd, one row", normkit.LayerNorm(1), torch.empty(1, 1), {}
    yield "odd, wide rows", normkit.LayerNorm(20001), _half(4, 20001), {}


def both_ways(layer, x, keywords):
    with normkit.backend("triton"):
        x = _leaf(x)
        outputs = layer(x, **keywords)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.grad(outputs, x, [torch.empty_like(tensor) for tensor in outputs])


def builds(target, calls):
    launches = gpu_driver.compile_only(target)
    for label, *call in calls:
        both_ways(*call)
        for kernel, binary, programs, warps in launches:
            counts = describe(binary) if target == "sm_90" else {}
            yield {"call": label, "kernel": kernel, "programs": programs, "warps": warps, **counts}
        launches.clear()


def variants(call_of):
    """How many variants of each kernel the lengths from 8 to 100,000 ask for. Nothing is compiled."""
    gpu_driver.compile_only("sm_90")
    asked, stand_in = defaultdict(set), ((), 0, "")
    with mock.patch.object(
        device, "compiled", lambda kernel, *variant: asked[kernel.__name__].add(variant) or stand_in
    ):
        for length in *range(8, 17), *range(50, 1601, 31), 1024, 8191, 8192, 100_000:
            both_ways(*call_of(length))
    return {name: len(found) for name, found in asked.items()}


def all_variants():
    batch, group, layer = normkit.BatchNorm1d(64), normkit.GroupNorm(4, 64), normkit.LayerNorm(64)
    instance, gain = normkit.InstanceNorm1d(3, affine=True, track_running_stats=True), _leaf(_half(4, 1, 64))
    wide = normkit.LayerNorm(20000)
    calls = {
        "batch": lambda length: (batch, _half(8, 64, length), {"act": "relu"}),
        "group, last": lambda length: (group, _half(8, length, 64).mT, {}),
        "instance, odd and masked": lambda n: (instance, _half(5, 3, n), {"mask": torch.ones(5, n, dtype=torch.bool)}),
        "batch sizes": lambda size: (batch, _half(size, 64, 4), {}),
        "layer": lambda length: (layer, _half(4, length, 64), {"scale": gain}),
        "wide rows": lambda count: (wide, _half(count % 2000 + 1, 20000), {}),
        "many planes": lambda length: (group, _half(64, 64, length % 2000 + 8), {}),
        "channel": lambda length: (normkit.ChannelNorm(64), _half(4, 64, length), {}),
    }
    return {name: variants(call_of) for name, call_of in calls.items()}


def needless_variants():
    """The kernels that are compiled again for Batch Norm without gradients, or for a single row."""
    gpu_driver.compile_only("sm_90")
    asked, batch, layer = [], normkit.BatchNorm2d(64), normkit.LayerNorm(1024)
    with mock.patch.object(device, "compiled", lambda *variant: asked.append(variant) or ((), 0, "")):
        for norm, x in (batch, _half(8, 64, 8, 8)), (layer, _half(8, 1024)):
            both_ways(norm, x, {})
        known = set(asked)
        with torch.no_grad(), normkit.backend("triton"):
            batch(_half(8, 64, 8, 8))
        both_ways(layer, _half(1, 1024), {})
    return [variant[0].__name__ for variant in asked if variant not in known]


def received():
    """For each launch of a call: the programs, the threads, and the arguments that NVIDIA's library would read."""
    library, build, kernels, launches = gpu_driver.stub_the_library(), triton.compile, [], []
    triton.compile = lambda *args, **kwargs: kernels.append(build(*args, **kwargs)) or kernels[-1]
    norm, x = normkit.BatchNorm2d(2048, eps=0.25, momentum=0.5), _half(32, 2048, 7, 7).requires_grad_()
    kinds = {"u64": ctypes.c_uint64, "u32": ctypes.c_int32, "f32": ctypes.c_float}

    @ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(programs, threads, parameters):
        declared = re.findall(r"^\s*\.param \.(\w+) .*_param_\d+,?$", kernels[len(launches)].asm["ptx"], re.MULTILINE)
        values = [kinds[kind].from_address(parameters[index]).value for index, kind in enumerate(declared)]
        launches.append(((programs, threads), values))

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    with normkit.backend("triton"):
        tensors = {"x": x, "y": norm(x, act="relu"), "skipped_updates": norm.skipped_updates, **norm.state_dict()}
    names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    return [(sizes, [names.get(value, value) for value in values]) for sizes, values in launches]


if __name__ == "__main__":
    found = list(builds("sm_90", (call for call in all_calls() if re.search("".join(sys.argv[1:]), call[0]))))
    print(Table(list(found[0]), [list(map(str, build.values())) for build in found]))
