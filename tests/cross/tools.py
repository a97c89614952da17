"""The rows of the cross test. A new tool is one more row."""

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import normkit
from normkit.compile.backend import backend


def no_block(model, x):
    return contextlib.nullcontext()


class Tool(NamedTuple):
    apply: Callable = lambda model, x: None  # changes the model in place, or gives another
    block: Callable = no_block  # what is open while the model runs
    # The same function in torch's own terms, on a model that normkit has not touched.
    formula: Callable = lambda model, x: None
    models: tuple = ("resnet", "mobilenet", "pretrained resnet", "bert", "vae")


BATCH = "resnet", "mobilenet", "pretrained resnet"


def of_type(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def use_our_layers(model, x):
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old) in (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm):
                sizes = (old.num_groups,) * isinstance(old, nn.GroupNorm) if hasattr(old, "num_groups") else ()
                new = getattr(normkit, type(old).__name__)(*sizes, len(old.weight), eps=old.eps).train(old.training)
                new.load_state_dict(old.state_dict())
                setattr(parent, name, new)


def swap(model, x):
    normkit.swap(model, *("batch", "layer") if of_type(model, nn.BatchNorm2d) else ("layer", "rms"))


def swapped(model, x):
    def over_sample(norm, args, y):
        y = nn.functional.group_norm(args[0], 1, norm.weight, norm.bias, norm.eps)
        return norm.act(y) if hasattr(norm, "act") else y

    def without_centring(norm, args, y):
        return nn.functional.rms_norm(args[0], norm.normalized_shape, norm.weight, norm.eps) + norm.bias

    for norm in of_type(model, (nn.BatchNorm2d, nn.LayerNorm)):
        norm.register_forward_hook(over_sample if isinstance(norm, nn.BatchNorm2d) else without_centring)


def recalibrated(model, x):
    def take(norm, args):
        norm.running_var[:], norm.running_mean[:] = torch.var_mean(args[0], (0, 2, 3), correction=0)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for norm in of_type(model, nn.BatchNorm2d):
            hooks.enter_context(norm.register_forward_pre_hook(take))
        model(x)


def everything_valid(model, x):
    return normkit.masked(model, torch.tensor([True]))


def as_measured(model, x):
    return normkit.pinned(model, normkit.measure(model, lambda: model(x), show_progress=False))


@contextlib.contextmanager
def monitored(model, x):
    with normkit.monitor(model) as watch:
        yield
    assert not watch.notes


def quietly(tool, **options):
    return lambda model, x: tool(model, **{name: value(x) for name, value in options.items()}) and None


TOOLS = {
    "layers": Tool(use_our_layers, models=("resnet", "pretrained resnet", "bert", "vae")),
    "accelerate": Tool(quietly(normkit.accelerate)),
    "backend": Tool(lambda model, x: model.compile(backend=backend)),
    "save_memory": Tool(quietly(normkit.save_memory)),
    "doctor": Tool(lambda model, x: normkit.doctor(model, (x,)) and None),
    "monitor": Tool(block=monitored),
    "fold": Tool(quietly(normkit.fold, example_inputs=lambda x: (x,)), models=BATCH),
    "swap": Tool(swap, formula=swapped, models=(*BATCH, "bert")),
    "freeze": Tool(quietly(normkit.freeze), models=BATCH),
    "sync": Tool(quietly(normkit.sync), models=BATCH),
    "recalibrate": Tool(
        quietly(normkit.recalibrate, batches=lambda x: [x], show_progress=lambda x: False),
        formula=recalibrated,
        models=BATCH,
    ),
    "to_torch": Tool(lambda model, x: normkit.to_torch(model)),
    # With no padding, a prior that outweighs any batch, and the input's own statistics, these change nothing.
    "masked": Tool(block=everything_valid, models=(*BATCH, "vae")),
    "adapting": Tool(block=lambda model, x: normkit.adapting(model, prior=1e12), models=BATCH),
    "pinned": Tool(block=as_measured, models=("vae",)),
}
# The first of each takes away the norms that the second works on, or is given another model than it expects.
POINTLESS = {
    (first, second) for first in ("fold", "swap") for second in ("fold", "swap", "recalibrate", "layers", "adapting")
}
POINTLESS |= {
    ("fold", "masked"),
    ("masked", "fold"),
    ("adapting", "fold"),
    ("adapting", "swap"),
    ("freeze", "adapting"),
    ("adapting", "freeze"),
}
POINTLESS |= {
    ("freeze", "recalibrate"),
    ("freeze", "layers"),
    ("sync", "layers"),
    ("sync", "swap"),
    ("masked", "pinned"),
    ("pinned", "masked"),
}
ROWS = [(name,) for name in TOOLS] + [pair for pair in itertools.permutations(TOOLS, 2) if pair not in POINTLESS]
