import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

import normkit
from tests.models import (
    Borrowing,
    Casting,
    Slimmable,
    network,
    offloaded,
)


@pytest.mark.parametrize("accelerated", [False, True])
def test_freeze_survives_train_and_copies(accelerated):
    model = network()
    if accelerated:
        normkit.accelerate(model)
    before = copy.deepcopy(model.state_dict())
    normkit.freeze(model, "1", affine=True)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval().train()
    model(torch.randn(2, 3, 4, 5))
    assert model.state_dict().keys() == before.keys() and torch.equal(model[1].running_var, before["1.running_var"])
    assert model[5].num_batches_tracked == 1 and not model[1].weight.requires_grad

    assert normkit.unfreeze(model).changed == ["1"]
    model(torch.randn(2, 3, 4, 5))
    assert model[1].num_batches_tracked == 1 and model[1].weight.requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_freeze_survives_scripting():
    model, x = network(), torch.randn(2, 3, 4, 5)
    normkit.freeze(model, "1")
    scripted = torch.jit.script(model)
    scripted.train()(x)
    assert model[1].num_batches_tracked == 0 and model[5].num_batches_tracked == 1
    torch.jit.save(scripted.eval(), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    loaded.train()(x)
    assert torch.equal(loaded.state_dict()["1.running_mean"], model[1].running_mean)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(torch.jit.freeze(loaded.eval())(x), model.eval()(x))
    assert type(model[1]) is nn.BatchNorm2d  # which quantization needs, to fuse it


def test_weight_averaging_does_not_find_a_frozen_norm():
    model = network()
    normkit.freeze(model, "1")
    model[1].running_mean.fill_(5)
    swa = pytest.importorskip("lightning.pytorch.callbacks").StochasticWeightAveraging(0.1)
    model.device = "cpu"
    swa.reset_batch_norm_and_save_state(model)
    assert model[1].running_mean.eq(5).all() and list(swa.momenta) == [model[5]]


def lightnings_revert(model):
    """After training, Lightning moves the tensors of each SyncBatchNorm into a plain Batch Norm."""
    new = nn.BatchNorm2d(model.num_features)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, getattr(model, name))
    return new


def timms_converter(model):
    return pytest.importorskip("timm.layers").convert_sync_batchnorm(model)


TORCHS = nn.SyncBatchNorm.convert_sync_batchnorm


@pytest.mark.parametrize("prepare", [lambda norm: norm.double().float(), copy.deepcopy])
@pytest.mark.parametrize("convert", [TORCHS, timms_converter, lambda norm: lightnings_revert(TORCHS(norm))])
def test_a_freeze_survives_the_sync_converters(convert, prepare):
    norm, x = nn.BatchNorm2d(3), torch.randn(2, 3, 2, 2) + 5
    normkit.freeze(norm, affine=True)
    norm = convert(prepare(norm)).train()
    norm(x)
    assert not norm.running_mean.any() and convert(nn.BatchNorm2d(3)).train().training
    assert normkit.unfreeze(norm).changed == [""] and norm.training and norm.weight.requires_grad


@pytest.mark.parametrize("kind", [Slimmable, Casting, Borrowing])
def test_a_norm_that_slices_casts_or_borrows_its_buffers(kind):
    model, x = nn.Sequential(kind(2)), torch.tensor([[4.0, 4.0], [6.0, 6.0]])
    assert len(normkit.freeze(model).changed) == 1
    torch.testing.assert_close(model.train()(x), x / (1 + 1e-5) ** 0.5)
    normkit.unfreeze(model)
    assert model(x).mean().abs() < 1e-6


class AlwaysTraining(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=True)


def test_a_freeze_that_could_not_hold_is_refused():
    block = Borrowing(2)
    block.dropout = nn.Dropout()
    first, second = normkit.freeze(nn.Sequential(AlwaysTraining(2), block))
    assert "in eval mode too" in first.detail and "its own mode" in second.detail and block.training
    holder = nn.Module()  # as in an exported graph
    holder.running_mean, holder.running_var = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))
    assert "only holds the tensors" in str(normkit.freeze(holder))


@pytest.mark.parametrize("targets", [["group"], ["switchable"], ["group", "batch"]])
def test_unfreeze_after_a_swap(targets):
    norm = nn.BatchNorm2d(4)
    norm.bias.requires_grad_(False)
    normkit.freeze(norm, affine=True)
    for source, target in itertools.pairwise(["batch", *targets]):
        normkit.swap(norm, source, target)
    assert not norm.weight.requires_grad and norm.train().training == (targets != ["switchable"])
    assert normkit.unfreeze(norm).changed == [""]
    assert norm.weight.requires_grad and not norm.bias.requires_grad and norm.training


def test_an_offloaded_model():
    model = offloaded(network())
    assert all("offloaded" in entry.detail for entry in normkit.freeze(model, affine=True))
    assert normkit.freeze(model).changed == ["1", "5"]
    model.train()(torch.randn(2, 3, 2, 2))
    assert model[1].num_batches_tracked == 0
