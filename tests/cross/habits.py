"""The columns of the cross test: what users do to any model. Each gives tensors, to compare with the plain model's."""

import copy
import gc
import io
import pickle
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.utils.checkpoint import checkpoint

from normkit.state import tensors_in


class Setting(NamedTuple):
    build: Callable  # a new model, with the tool
    build_plain: Callable  # and without it, with other weights
    block: Callable  # of the model and its input
    x: torch.Tensor

    def run(self, model, x=None, through=None):
        x = self.x if x is None else x
        with self.block(model, x):
            return tensors_in((model if through is None else through)(x))[0]


def deep_copy(s):
    return s.run(copy.deepcopy(s.build()))


def pickled(s):
    return s.run(pickle.loads(pickle.dumps(s.build())))


def state_dict_into_the_same(s):
    other = s.build()
    for parameter in other.parameters():
        parameter.data += 1
    other.load_state_dict(s.build().state_dict())
    return s.run(other)


def state_dict_into_the_original(s):
    (original := s.build_plain()).load_state_dict(s.build().state_dict())
    return tensors_in(original(s.x))[0]


def pretrained(s):
    with tempfile.TemporaryDirectory() as folder:
        s.build().save_pretrained(folder)
        return tensors_in(type(s.build_plain()).from_pretrained(folder).eval()(s.x))[0]


def compiled(s):
    return s.run(model := s.build(), through=torch.compile(model, backend="eager"))


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return tensors_in(self.model(x))[0]


def exported(s):
    return torch.export.export(FirstOutput(s.build()), (s.x,)).module()(s.x)


def scripted(s):
    torch.jit.save(torch.jit.script(s.build()), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(s.x)


def quantized(s):
    prepared = prepare_fx(s.build(), get_default_qconfig_mapping("x86"), (s.x,))
    prepared(s.x)
    return convert_fx(prepared)(s.x)


def checkpointed(s):
    model = s.build()
    y = s.run(model, through=lambda x: checkpoint(model, x, use_reentrant=False))
    last = [module for module in model.modules() if isinstance(module, (nn.Linear, nn.Conv2d))][-1]
    y.cos().mean().backward()
    is_unchanged = last.bias is not None and last.bias.grad is not None and isinstance(last, nn.Linear)
    return torch.cat([y.flatten(), last.bias.grad]) if is_unchanged else y


def under_autocast(s):
    model = s.build()
    with torch.autocast("cpu"):
        return s.run(model).float()


def other_shapes(s):
    s.run(model := s.build())
    return s.run(model, torch.cat([s.x, s.x], -1)[1:])


def two_threads(s):
    model = s.build()
    with ThreadPoolExecutor(2) as pool:
        return torch.stack(list(pool.map(lambda _: s.run(model), range(4))))


def interrupted(s):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = s.build()
    layer = [module for module in model.modules() if isinstance(module, (nn.Linear, nn.Conv2d))][2]
    with (
        layer.register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
        torch.compiler.set_stance("force_eager"),
    ):
        s.run(model)
    return s.run(model)


def averaged(s):
    average = torch.optim.swa_utils.AveragedModel(model := s.build())
    average.update_parameters(model)
    return s.run(average.module)


def sync_converted(s):
    return s.run(nn.SyncBatchNorm.convert_sync_batchnorm(s.build()).eval())


def deleted(s):
    model = s.build()
    y, largest = s.run(model).detach(), weakref.ref(max(model.parameters(), key=torch.numel))
    del model
    torch.compiler.reset()
    gc.collect()
    assert largest() is None
    return y


# With the models on which torch itself can do it, if not all.
HABITS = {
    deep_copy: None,
    pickled: None,
    state_dict_into_the_same: None,
    state_dict_into_the_original: None,
    pretrained: ("pretrained resnet", "bert", "vae"),
    compiled: None,
    exported: None,
    scripted: ("resnet", "mobilenet"),
    quantized: ("resnet",),
    checkpointed: None,
    under_autocast: None,
    other_shapes: None,
    two_threads: None,
    interrupted: None,
    averaged: None,
    sync_converted: ("resnet", "pretrained resnet"),  # on timm's own layers it drops the activation
    deleted: None,
}
TOLERANCES = {under_autocast: 0.1, quantized: 0.3}  # of the result's size; for all others it is 10⁻⁴
