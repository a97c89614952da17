"""How many of transformers' norm classes `accelerate` recognizes, and whether any changes its output.

A class counts if "Norm" is in its name, it has no layers of its own, and it can be built from a width and run on one
tensor. The names only pick what is tried: recognition never sees them. Run: python benchmarks/census.py
"""

import collections
import copy
import importlib
import inspect
import re
import sys
import types
import warnings
from pathlib import Path

import torch
import transformers

import normkit
from normkit.table import Table, progress

WIDTH = 64
SHAPES = [(3, 5, WIDTH), (2, WIDTH, 5, 7), (2, 5, 7, WIDTH), (3, WIDTH, 5)]


def norm_classes():
    root = Path(transformers.__file__).parent
    sources = [
        path
        for path in sorted(root.glob("models/*/modeling_*.py"))
        if re.search(r"^class \w*Norm", path.read_text(), re.M)
    ]
    with progress("import", len(sources)) as begin:
        for path in sources:
            begin("")
            try:
                module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            except ImportError:  # it needs an optional package
                continue
            for name, kind in vars(module).items():
                if re.search("Norm(?!al)", name) and inspect.isclass(kind) and kind.__module__ == module.__name__:
                    yield kind


def instance(kind):
    """The layer with random tensors and an input that it accepts, or None."""
    config = types.SimpleNamespace(hidden_size=WIDTH, d_model=WIDTH, rms_norm_eps=1e-6, layer_norm_eps=1e-6, eps=1e-6)
    for arguments in ((WIDTH,), (WIDTH, 1e-6), (config,), ()):
        for shape in SHAPES:
            try:
                layer, x = kind(*arguments), torch.randn(shape)
                took_width_for_eps = any("eps" in name and value == WIDTH for name, value in vars(layer).items())
                if took_width_for_eps or any(list(child.parameters()) for child in layer.children()):
                    break
                for tensor in (*layer.parameters(), *layer.buffers()):
                    if tensor.is_floating_point():
                        tensor.data.uniform_(0.5, 1.5)
                if isinstance(layer(x), torch.Tensor):
                    return layer, x
            except Exception:
                continue
    return None


def is_unchanged(layer, x):
    """In both modes and three dtypes: dtype, strides, and values to the last bit but for rare ties in rounding."""
    for training in (True, False):
        for parameters, data in (
            (torch.float32,) * 2,
            (torch.bfloat16,) * 2,
            (torch.float32, torch.bfloat16),
            (torch.float16,) * 2,
        ):
            original = copy.deepcopy(layer).to(parameters).train(training)
            accelerated = copy.deepcopy(original)
            normkit.accelerate(accelerated)
            try:
                expected = original(x.to(data))
            except RuntimeError:
                continue
            y = accelerated(x.to(data))
            differs = (y - expected).abs() > 1e-5 * expected.abs().max()
            if (y.dtype, y.stride()) != (expected.dtype, expected.stride()) or differs.float().mean() > 0.01:
                return False
    return True


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    outcomes, changed = collections.defaultdict(list), []
    for kind in norm_classes():
        built = instance(kind)
        if built is not None:
            (entry,) = normkit.accelerate(copy.deepcopy(built[0]))
            outcomes[entry.changed, entry.detail].append(kind.__name__)
            changed += [] if is_unchanged(*built) else [kind.__name__]
    total = sum(map(len, outcomes.values()))
    recognized = sum(len(names) for (was, _), names in outcomes.items() if was)
    rows = [
        [str(len(names)), detail, ", ".join(names[: 3 if was else None])]
        for (was, detail), names in sorted(outcomes.items())
    ]
    summary = (
        f"transformers {transformers.__version__}: {recognized} of {total} stand-alone norm classes recognized "
        f"({recognized / total:.1%}); output changed in {len(changed)} {changed or ''}"
    )
    print(Table(["classes", "result", "for example"], rows, summary))
    return bool(changed) or recognized < 0.9 * total


if __name__ == "__main__":
    sys.exit(main())
