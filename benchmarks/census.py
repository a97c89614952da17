"""How many of a library's norm classes `accelerate` puts on the kernels, and whether any changes its output.

A class counts if its name says "Norm" or "GRN", it has no layers of its own, and it can be built from a width and run
on one tensor, or on a tensor and a gate. The names only pick what is tried: recognition never sees them.

Run: python benchmarks/census.py [transformers] [diffusers] [timm]
"""

import collections
import copy
import importlib
import inspect
import itertools
import re
import sys
import types
import warnings
from pathlib import Path

import torch

import normkit
from normkit.table import Table, progress

LIBRARIES = {  # where the classes are, and the least share that must reach the kernels
    "transformers": ("models/*/modeling_*.py", 0.96),
    "diffusers": ("**/*.py", 0.9),
    "timm": ("**/*.py", 0.9),
}
NAME = r"\w*(Norm(?!al)|_norm|GRN)"
WIDTH = 64
SHAPES = [(3, 5, WIDTH), (2, WIDTH, 5, 7), (2, 5, 7, WIDTH), (3, WIDTH, 5), (2, WIDTH, 3, 5, 7)]
CONFIG = types.SimpleNamespace(
    hidden_size=WIDTH, d_model=WIDTH, rms_norm_eps=1e-6, layer_norm_eps=1e-6, eps=1e-6, hidden_act="silu"
)
ARGUMENTS = (WIDTH,), (WIDTH, 1e-6), (WIDTH, 16), (8, WIDTH), (CONFIG,), ()
DTYPES = (torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float32, torch.bfloat16), (torch.float16,) * 2
LAYOUTS = (
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
)


def norm_classes(library):
    root = Path(library.__file__).parent
    paths = sorted(root.glob(LIBRARIES[library.__name__][0]))
    sources = [path for path in paths if re.search(f"^class {NAME}", path.read_text(), re.M)]
    with progress(library.__name__, len(sources)) as begin:
        for path in sources:
            begin("")
            try:
                module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            except ImportError:  # it needs an optional package
                continue
            for name, kind in vars(module).items():
                is_own = inspect.isclass(kind) and kind.__module__ == module.__name__ and kind.__name__ == name
                if is_own and re.match(NAME, name) and issubclass(kind, torch.nn.Module):
                    yield kind


def instance(kind):
    """The layer with random tensors, and inputs that it accepts. None if there is no such thing."""
    is_gated = "gate" in inspect.signature(kind.forward).parameters
    takes_width = next(iter(inspect.signature(kind).parameters), "") not in ("eps", "p", "channel_dim")
    for arguments, shape in itertools.product(ARGUMENTS if takes_width else [(), (1e-6,)], SHAPES):
        try:
            layer, inputs = kind(*arguments), [torch.randn(shape) for _ in range(1 + is_gated)]
            if any(list(child.parameters()) for child in layer.children()):
                return None
            if any("eps" in name and value >= 1 for name, value in vars(layer).items()):  # it took a size for eps
                continue
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)
                    if isinstance(tensor, torch.nn.Parameter) and "eps" not in name:  # weights have both signs
                        tensor.data.mul_(torch.randn(tensor.shape).sign())
            if layer(*inputs).shape == shape:
                return layer, inputs
        except Exception:
            continue
    return None


def is_unchanged(layer, inputs):
    """In both modes, and several dtypes and layouts: dtype, strides, and values but for rare ties in rounding."""
    cases = [(dtypes, LAYOUTS[0]) for dtypes in DTYPES] + [(DTYPES[0], layout) for layout in LAYOUTS[1:]]
    accelerated = copy.deepcopy(layer)
    normkit.accelerate(accelerated)
    for training, ((parameters, data), layout) in itertools.product((True, False), cases):
        theirs, ours = (copy.deepcopy(module).to(parameters).train(training) for module in (layer, accelerated))
        arguments = [layout(x.to(data)) for x in inputs]
        try:
            expected = theirs(*arguments)
        except RuntimeError:
            continue
        y = ours(*arguments)
        differs = (y - expected).abs() > 1e-5 * expected.abs().max()
        is_alike = differs.float().mean() <= 0.01
        if training and isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and parameters.itemsize == 2:
            # torch rounds the batch's statistics to half precision, and normkit does not: it must be the nearer.
            exact = theirs.double()(*[x.double() for x in arguments])
            is_alike = (y - exact).norm() <= (expected - exact).norm()
        if (y.dtype, y.stride()) != (expected.dtype, expected.stride()) or not is_alike:
            return False
    return True


def take_census(library):
    """Prints it, and gives whether it meets the mark."""
    outcomes, changed = collections.defaultdict(list), []
    for kind in norm_classes(library):
        if (built := instance(kind)) is not None:
            entries = normkit.accelerate(copy.deepcopy(built[0]), built[1]).entries
            detail = entries[0].detail if entries else "it was not taken for a norm"
            outcomes[bool(entries) and all(entry.changed for entry in entries), detail].append(kind.__name__)
            changed += [] if is_unchanged(*built) else [kind.__name__]
    total = sum(map(len, outcomes.values()))
    reached = sum(len(names) for (was, _), names in outcomes.items() if was)
    rows = [
        [str(len(names)), detail, ", ".join(names[: 3 if was else None])]
        for (was, detail), names in sorted(outcomes.items())
    ]
    summary = (
        f"{library.__name__} {library.__version__}: {reached} of {total} stand-alone norm classes ran on the kernels "
        f"({reached / total:.1%}); output changed in {len(changed)} {changed or ''}\n"
    )
    print(Table(["classes", "result", "for example"], rows, summary), flush=True)
    return not changed and reached >= LIBRARIES[library.__name__][1] * total


def main(names):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    passed = [take_census(importlib.import_module(name)) for name in names or LIBRARIES]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
