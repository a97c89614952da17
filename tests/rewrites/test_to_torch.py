import copy
import io
import pickle

import pytest
import timm
import torch
import transformers
from torch import nn

import normkit
from tests.models import TEXT, network, with_random_statistics
from tests.support import assert_near

pytestmark = [pytest.mark.usefixtures("either_backend"), pytest.mark.filterwarnings("ignore::FutureWarning")]


def after(*rewrites, build=network):
    def rewritten():
        model = with_random_statistics(build())
        for rewrite in rewrites:
            rewrite(model)
        return model

    return rewritten


def with_activation():
    return nn.Sequential(timm.layers.BatchNormAct2d(3))


X = torch.randn(4, 3, 4, 6, generator=torch.Generator().manual_seed(0))
EXPRESSIBLE = {
    "Sequential": lambda: normkit.Sequential(normkit.BatchNorm2d(3), nn.SiLU(), normkit.GroupNorm(1, 3, bias=False)),
    "InstanceNorm": lambda: normkit.InstanceNorm2d(3, affine=True, track_running_stats=True),
    "LocalResponseNorm": lambda: normkit.LocalResponseNorm(2),
    "RMSNorm": lambda: normkit.RMSNorm(6, 1e-5),
    "RMSNorm with options": lambda: normkit.RMSNorm((4, 6), 1e-5, bias=True, unit_offset=True, groups=3),
    "ChannelNorm": lambda: normkit.ChannelNorm(3),
    "L2Norm": lambda: nn.Sequential(normkit.L2Norm(3, dim=1, affine=True), normkit.L2Norm(clamp=True)),
    "DynamicTanh": lambda: normkit.DynamicTanh(6),
    "PreNorm": lambda: normkit.Sequential(*[normkit.PreNorm(normkit.LayerNorm(6), nn.Linear(6, 6)) for _ in "ab"]),
    "PostNorm": lambda: normkit.PostNorm(normkit.LayerNorm(6), nn.Linear(6, 6)),
    "NFBlock": lambda: normkit.NFBlock(normkit.weight_standardization(nn.Conv2d(3, 3, 1)), act="gelu"),
    "weight norms": lambda: nn.Sequential(normkit.weight_norm(nn.Linear(6, 6)), normkit.spectral_norm(nn.Linear(6, 6))),
    "accelerate and save_memory": after(normkit.accelerate, normkit.save_memory),
    "fold": after(lambda model: normkit.fold(model.eval(), (X,))),
    "freeze and sync": after(lambda model: normkit.freeze(model, "1"), normkit.sync),
    "swap with an activation": after(lambda model: normkit.swap(model, "batch", "group"), build=with_activation),
}


@pytest.mark.parametrize("build", EXPRESSIBLE.values(), ids=EXPRESSIBLE)
def test_the_copy_computes_the_same_and_holds_nothing_of_normkit(build):
    model = with_random_statistics(build()).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    before, expected = repr(model), copy.deepcopy(model).double()(X.double())
    plain = normkit.to_torch(model)
    assert repr(model) == before and {*map(id, plain.parameters())}.isdisjoint(map(id, model.parameters()))
    pickled = pickle.dumps(plain)
    assert b"normkit" not in pickled
    for form in (plain, pickle.loads(pickled), torch.jit.script(plain), torch.export.export(plain, (X,)).module()):
        assert_near(form(X), expected, floor=4)


def test_a_rewritten_copy_refuses_save_pretrained(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**TEXT))
    normkit.to_torch(model).save_pretrained(tmp_path)
    normkit.swap(model, "layer", "rms")
    pickled = pickle.dumps(normkit.to_torch(model))
    assert b"normkit" not in pickled
    with pytest.raises(KeyError, match="call save_pretrained on the model given to to_torch"):
        pickle.loads(pickled).save_pretrained(tmp_path, safe_serialization=True)


def test_a_freeze_keeps_its_effect():
    model = network()[:3]
    normkit.freeze(model, "1", affine=True)
    plain = pickle.loads(pickle.dumps(copy.deepcopy(normkit.to_torch(model)))).train()
    torch.testing.assert_close(plain(X), model(X))
    torch.optim.swa_utils.update_bn([X], plain)
    torch.jit.save(torch.jit.script(plain), file := io.BytesIO())
    (loaded := torch.jit.load(io.BytesIO(file.getvalue()))).train()(X)
    assert torch.equal(loaded.state_dict()["1.running_mean"], model[1].running_mean)
    assert type(plain[1]) is nn.BatchNorm2d and not plain[1].weight.requires_grad


class Fusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = normkit.BatchNorm2d(3)

    def forward(self, x):
        return self.norm(x, skip=x)


@pytest.mark.parametrize(
    "layer, message",
    [
        (normkit.SwitchableNorm2d(3), "0, a SwitchableNorm2d"),
        (normkit.BatchRenorm(3), "only in eval mode"),
        (type("Own", (normkit.GroupNorm,), {})(1, 3), "0, a Own"),
        (Fusing(), r"0\.norm.*skip="),
    ],
)
def test_what_torch_cannot_express_is_named(layer, message):
    with pytest.raises(normkit.ArgumentError, match=message):
        normkit.to_torch(nn.Sequential(layer))
