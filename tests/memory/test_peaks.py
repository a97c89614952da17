"""The measurement of peaks, and those that real models reach."""

import copy

import pytest
import torch
from torch import nn

import normkit
from normkit.lab.bench import models, peaks
from normkit.memory.peak import peak_bytes
from tests.memory.models import Residual
from tests.memory.support import SHAPE, UNIT

CPU = torch.device("cpu")


def test_the_peak_counts_what_is_held_at_once():
    earlier = torch.empty(10_000)

    def work():
        first = torch.empty(1000)
        torch.empty(500)
        del first
        torch.empty(1200)

    assert peak_bytes(work, earlier.device) == 4 * 1500


def test_the_benchmark_compares_with_checkpointing():
    model, x = nn.Sequential(*[Residual() for _ in range(20)]), torch.randn(SHAPE)
    found = peaks.measure_peaks(model, lambda twin: {"forward": lambda: twin(x)}, CPU, seconds=0)
    assert found.bytes["torch"] > 40 * UNIT
    for name in ("save_memory", "accelerate + save_memory", "checkpointing"):
        assert found.bytes[name] < 0.8 * found.bytes["torch"]
    rows = list(found.rows("net", width=5))
    assert {len(row) for row in rows} == {5} and rows[0][2].endswith("MiB, 1.00")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "shape", "share"),
    [
        ("mobilenetv2_100", None, 0.38),
        ("efficientnet_b0", None, 0.46),
        ("densenet121", None, 0.55),
        ("tests.memory.models:DiffusionUNet", (4, 3, 64, 64), 0.55),
        ("tests.memory.models:autoencoder", (4, 3, 64, 64), 0.55),
        ("tests.memory.models:VolumeUNet", (2, 1, 64, 64, 64), 0.71),
        ("resnet18", None, 0.67),
        ("resnet50", None, 0.67),
        ("vit_small_patch16_224", None, 0.90),
    ],
)
def test_real_models(name, shape, share):
    def peak(twin):
        for parameter in twin.parameters():
            parameter.grad = torch.zeros_like(parameter)
        return peak_bytes(peaks.training_step(twin, lambda: twin(x)), CPU)

    model, x = models._load(name, shape)
    saving, most = copy.deepcopy(model), share * peak(model)
    normkit.save_memory(saving)
    assert peak(saving) <= most
    normkit.accelerate(saving)
    for backend in ("native", "cpu"):
        with normkit.backend(backend):
            peaks.training_step(saving, lambda: saving(x[:2]))()  # compiles the kernels
            assert peak(saving) <= most
