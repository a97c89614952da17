"""Takes one private name at a time away from normkit, as an upgrade might, and trains without it.

torch itself keeps the name, since a real upgrade would rename its own uses too. Each trial is a fork of a process that
has imported torch and not yet normkit. Run: python -m tests.fallback.breaking [--compile] [name ...]
"""

import ast
import copy
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import runpy
import sys
import traceback
import types
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

PACKAGE = Path(importlib.util.find_spec("normkit").origin).parent


def private_names():
    """As "owner:attribute": those that parts need, those with a stand-in, and any other that `internals` spells out."""
    needed = " ".join(runpy.run_path(str(PACKAGE / "private.py"))["NEEDED_BY"].values()).split()
    source = (PACKAGE / "internals.py").read_text()
    found = re.findall(r'find\("([\w.]+:[\w.]+)"', source)
    found += [f"torch.nn.modules.module:_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward")]
    found += ["torch.compiler:_is_exporting_flag", "torch:Tensor.__dlpack_c_exchange_api__"]
    dotted = [ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    spelled = [name for name in dotted if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z]\w+", name) and name != "torch._C"]
    names = {name.replace(":", ".") for name in (*needed, *found, *spelled)}
    names -= {"torch._C._autograd", "torch._C._dynamo"}  # each name in these goes by itself
    names -= {"torch._C._StaticCudaLauncher._launch_kernel"}  # whose class cannot be changed, and goes whole
    return sorted(":".join(name.rsplit(".", 1)) for name in names if not name.startswith("torch.ops"))


def _refuse_to_normkit(attribute):
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller == "pkgutil" or caller.startswith("normkit"):
        raise AttributeError(f"{attribute} is gone")


def hide(name):
    path, attribute = name.split(":")
    owner = pkgutil.resolve_name(path)
    if isinstance(owner, types.ModuleType):

        class Hiding(type(owner)):
            def __getattribute__(self, asked):
                if asked == attribute:
                    _refuse_to_normkit(attribute)
                return super().__getattribute__(asked)

        owner.__class__ = Hiding
        return
    member = inspect.getattr_static(owner, attribute)

    class Hidden:
        def __get__(self, instance, kind):
            _refuse_to_normkit(attribute)
            return member.__get__(instance, kind) if hasattr(member, "__get__") else member

    setattr(owner, attribute, Hidden())


def network(library):
    torch.manual_seed(0)
    norms = library.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 1), library.GroupNorm(2, 4), library.LayerNorm(5)
    return nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), *norms)


def train(model, call=None):
    """Outputs, gradients and statistics, of enough steps for a shortcut. The last is checkpointed."""
    call, results = call or model, []
    for step in range(4):
        x = torch.randn(3, 4, 5, 5, generator=torch.Generator().manual_seed(step))
        y = checkpoint(call, x, use_reentrant=False) if step == 3 and call is model else call(x)
        results += y, *torch.autograd.grad(y.sin().sum(), [*model.parameters()])
        if step == 2:
            results += [buffer.clone() for buffer in model.buffers()]
    return results


def assert_trains_as(expected, model, call=None):
    torch.testing.assert_close(train(model, call), expected, rtol=1e-3, atol=1e-4)


def exercise(expected, compiles):
    import normkit

    for name in ("auto", "native"):
        with normkit.backend(name):
            assert_trains_as(expected, model := network(normkit))
        assert model[1].num_batches_tracked == 4, "the checkpoint has moved the statistics twice"
    x = torch.randn(3, 4, 5, 5, requires_grad=True)
    for layer in (normkit.SwitchableNorm2d(4), normkit.BatchRenorm(4)):
        torch.autograd.grad(layer(x), x, x)
    layer = normkit.LayerNorm(5)
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (x,)), torch.func.jvp(nn.LayerNorm(5), (x,), (x,)))
    for tool in (normkit.accelerate, normkit.save_memory):
        report = tool(model := network(nn))
        assert_trains_as(expected, model)
        is_on = any(module._forward_hooks or "_call_impl" in vars(module) for module in model.modules())
        assert is_on or "has no torch." in str(report), report
    for library, backend in ((normkit, "aot_eager"), (nn, "normkit")) if compiles else ():
        model = network(library)
        assert_trains_as(expected, model, torch.compile(model, backend=backend))


def trial(name, expected, compiles):
    hide(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exercise(expected, compiles)
    messages = [str(warning.message) for warning in caught if "normkit" in str(warning.message)]
    assert len(messages) <= 1 and all(name.split(":")[1] in message for message in messages), messages


def main(arguments):
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # once, and not in each fork
    expected, failures = copy.deepcopy([tensor.detach() for tensor in train(network(nn))]), {}
    for name in [argument for argument in arguments if ":" in argument] or private_names():
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                trial(name, expected, "--compile" in arguments)
            except BaseException:
                os.write(writing, traceback.format_exc()[-1500:].encode())
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            message, status = pipe.read(), os.waitpid(child, 0)[1]
        if message or status:
            failures[name] = message or f"it died with status {status}"
    print(json.dumps(failures, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
