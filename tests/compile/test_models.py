"""Whole models: what is fused in each, and that outputs, gradients and statistics stay as they were."""

import collections
import copy

import pytest
import torch

import normkit
from normkit.lab.memory import activation_bytes
from normkit.state import tensors_in
from tests.compile import models
from tests.compile.support import assert_close, backward_from, compiled

# Each norm under "" has no neighbour, or shares its one sum with another norm, which takes it.
FUSIONS = {
    models.resnet: {"relu": 5, "skip+relu": 1, "skip": 3, "": 3},
    models.yolo: {"silu": 6},
    models.unet: {"silu": 9, "scale+shift+silu": 8, "": 1},
    models.dit: {"scale+shift": 1, "branch_scale+residual+scale+shift": 4},
    models.wan_vae: {"silu": 8, "residual+silu": 1, "": 1},
    models.llama: {"residual": 4, "": 1},
    models.gemma3: {"residual": 4, "": 9},
    models.mamba2: {"gate": 2, "residual": 2, "": 1},
}


def disturbed(model):
    """Ones and zeros would hide a weight that is left out."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def step(model, inputs):
    torch.manual_seed(0)
    y = tensors_in(model(*inputs))[0]
    backward_from([y])
    return y


def assert_same_step(model, twin, rewritten, inputs):
    assert_close(step(rewritten, inputs), step(model, inputs), "output")
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (twin, model)]
    assert_close(*gradients, "gradients")
    for name, buffer in twin.named_buffers():
        assert_close(buffer, model.get_buffer(name), name)


@pytest.mark.parametrize("build", FUSIONS, ids=lambda build: build.__name__)
def test_fusions(build, monkeypatch):
    model, inputs = build()
    twin = copy.deepcopy(disturbed(model))
    rewritten, fused = compiled(twin, monkeypatch)
    assert_same_step(model, twin, rewritten, inputs)
    assert collections.Counter(fused) == FUSIONS[build]


def each_model(*quick):
    marks = {build: () if build in quick else pytest.mark.heavy for build in FUSIONS}
    return pytest.mark.parametrize("build", [pytest.param(b, marks=marks[b], id=b.__name__) for b in FUSIONS])


@each_model(models.resnet)
def test_it_keeps_no_more_than_accelerate(build, monkeypatch):
    model, inputs = build()
    accelerated = copy.deepcopy(model)
    normkit.accelerate(accelerated)

    def kept(owner, run):
        run(*inputs)
        return activation_bytes(owner, lambda: run(*inputs))

    ours = kept(model, compiled(model, monkeypatch)[0])
    # Under any backend, transformers builds a causal mask that it does without in eager.
    by_dynamo = kept(model, torch.compile(model, backend="eager")) - kept(model, model)
    assert ours <= kept(accelerated, accelerated) + by_dynamo


@each_model(models.yolo)
def test_an_accelerated_model_is_fused_alike(build, monkeypatch):
    model, inputs = build()
    twin = copy.deepcopy(disturbed(model))
    normkit.accelerate(twin)
    rewritten, fused = compiled(twin, monkeypatch)
    assert_same_step(model, twin, rewritten, inputs)
    assert collections.Counter(fused) == FUSIONS[build]


@each_model()
def test_inductor_takes_the_rest(build, monkeypatch):
    model, inputs = build()
    twin = copy.deepcopy(disturbed(model))
    rewritten, fused = compiled(twin, monkeypatch, options={"inductor": True})
    with torch._inductor.config.patch(fallback_random=True):
        assert_same_step(model, twin, rewritten, inputs)
    assert collections.Counter(fused) == FUSIONS[build]
