"""Compiles, for one target and without a GPU, every kernel launch that some typical calls would make."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import normkit
from normkit.kernels.gpu.launch import Device
from tests.support import interleave

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def build(target, kernel, args, constants):
    """Specialized on the arguments exactly as a launch would."""
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), target, options.__dict__)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", listing)),
        "wide_loads": len(re.findall(r"LDG\.E\S*\.128", listing)),
        "half_loads": len(re.findall(r"LDG\.E\S*\.U16", listing)),
        "atomics": len(re.findall(r"\b(?:ATOMG?|REDG?)\.", listing)),
    }


def calls(thorough):
    """A name, a layer, its input and keywords. Parameters are float32, so a 2-byte load is an unvectorized input."""
    image, mask = torch.empty(8, 128, 48, 48, dtype=torch.bfloat16), torch.ones(8, 48, 48, dtype=torch.bool)
    for width in (768, 4096, 8192, 20000) if thorough else (768, 20000):
        rows = torch.empty(1024, width, dtype=torch.bfloat16)
        yield f"layer {width}", normkit.LayerNorm(width), rows, {"residual": rows}
        yield f"rms {width}", normkit.RMSNorm(width), rows.float(), {}
    for layout, x in (("planar", image), ("interleaved", interleave(image))):
        yield f"batch {layout}", normkit.BatchNorm2d(128), x, {"act": "relu", "skip": x.clone().requires_grad_()}
        yield f"group {layout}", normkit.GroupNorm(32, 128), x.half(), {"act": "silu", "mask": mask}
    rows, gains = (
        torch.empty(8, 128, 3, 1024, dtype=torch.bfloat16)[:, :, 0],
        torch.ones(8, 1, 1024, requires_grad=True),
    )
    adaln = {"residual": rows, "branch_scale": gains, "scale": gains, "shift": gains}
    yield "adaLN", normkit.LayerNorm(1024, elementwise_affine=False), rows, adaln
    yield "gated", normkit.RMSNorm(1024, groups=4), rows, {"gate": rows.detach().requires_grad_(), "gate_first": True}
    planes = torch.ones(8, 128, 1, 1, requires_grad=True)
    yield "modulated", normkit.GroupNorm(32, 128), image, {"scale": planes, "shift": planes, "act": torch.nn.PReLU(128)}
    yield "eval", normkit.BatchNorm2d(128).eval(), image.float(), {"act": "gelu"}
    yield "switchable", normkit.SwitchableNorm2d(128, momentum=None), image, {"act": "hardswish"}
    yield "odd, with sizes of 1", normkit.BatchNorm1d(1), torch.empty(1, 1, 3), {"act": "gelu_tanh"}
    yield "odd, planar channels", normkit.ChannelNorm(128, centred=False), image, {"act": "silu"}
    yield "odd, one row", normkit.LayerNorm(1), torch.empty(1, 1), {}


def main(name):
    launches = []

    def as_h100(self, device):
        self.device, self.processors = device, 132

    Device.__init__ = as_h100
    Device.launch = lambda self, kernel, programs, *args, **constants: launches.append((kernel, args, constants))
    results = []
    for label, layer, x, keywords in calls(thorough=name == "sm_90"):
        with normkit.backend("triton"):
            output = layer(x.detach().requires_grad_(), **keywords)
            output = output if isinstance(output, tuple) else (output,)
            torch.autograd.backward(output, [torch.empty_like(tensor) for tensor in output])
        for launch in launches:
            compiled = build(TARGETS[name], *launch)
            results.append(
                {"call": label, "kernel": launch[0].__name__, **(describe(compiled) if name == "sm_90" else {})}
            )
        launches.clear()
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
