"""The manual's ways to save and load a rewritten model."""

import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_model
from torch import nn

import normkit
from tests.models import MODELS, with_random_statistics

IMAGES = torch.linspace(-2, 2, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
REWRITES = {
    "fold": lambda model: normkit.fold(model.eval(), (IMAGES,)),
    "swap": lambda model: normkit.swap(model, "batch", "group"),
    "sync": normkit.sync,
    "freeze": normkit.freeze,
    "recalibrate": lambda model: normkit.recalibrate(model, [[IMAGES, torch.arange(2)]], prior=4),
}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    return with_random_statistics(transformers.ResNetForImageClassification(config))


@pytest.mark.parametrize("name", REWRITES)
def test_save_pretrained(name, tmp_path):
    model = resnet()
    with normkit.backend("reference"):
        report = REWRITES[name](model)
        assert len(report.changed) == len(report)
        model.save_pretrained(tmp_path)
        REWRITES[name](rewritten := resnet())
        load_model(rewritten, tmp_path / "model.safetensors")
        if name == "swap":
            with pytest.raises(RuntimeError, match="mismatch"):
                type(model).from_pretrained(tmp_path)
            assert {*normkit.load_swapped(loaded := resnet(), tmp_path).changed} == {*report.changed}
        else:
            loaded = type(model).from_pretrained(tmp_path)
        for each in (loaded, rewritten):
            torch.testing.assert_close(each.eval()(IMAGES).logits, model.eval()(IMAGES).logits)


def test_a_folded_model_folds_the_originals_checkpoint():
    original, folded = resnet().eval(), resnet().eval()
    normkit.fold(folded, (IMAGES,))
    folded.load_state_dict(state := original.state_dict())
    torch.testing.assert_close(folded(IMAGES).logits, original(IMAGES).logits)
    del state["resnet.embedder.embedder.normalization.running_var"]
    with pytest.raises(RuntimeError, match=r"Missing key.*running_var"):
        folded.load_state_dict(state)


def test_a_folded_model_that_has_trained_on_still_fits_the_original():
    folded, original = resnet().eval(), resnet().eval()
    normkit.fold(folded, (IMAGES,))
    for parameter in folded.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    original.load_state_dict(folded.state_dict())
    torch.testing.assert_close(original(IMAGES).logits, folded(IMAGES).logits, rtol=1e-4, atol=1e-4)


SWAPS = [(nn.LayerNorm, "layer", "rms"), (nn.LayerNorm, "layer", "dynamic-tanh"), (nn.RMSNorm, "rms", "layer")]
SWAPS += [(nn.BatchNorm1d, "batch", target) for target in ("group", "layer", "switchable", "ghost-batch", "instance")]


@pytest.mark.parametrize("kind, source, target", SWAPS)
def test_a_swapped_state_dict_loads_into_the_right_layers_alone(kind, source, target, either_backend):
    model, x = nn.Sequential(kind(32)), torch.randn(4, 32, 32)
    nn.init.normal_(model[0].weight)
    assert normkit.swap(model, source, target, groups=2, ghost_size=2, example_inputs=(x,)).changed
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Sequential(kind(32)).load_state_dict(model.state_dict(), strict=False)
    normkit.load_swapped(loaded := nn.Sequential(kind(32)), model.state_dict())
    assert torch.equal(loaded(x), model(x))


def test_a_swapped_model_refuses_other_state_dicts():
    first, second, rows = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.LayerNorm(8)
    normkit.swap(first, "batch", "group", groups=2), normkit.swap(second, "batch", "group", groups=4)
    normkit.swap(rows, "layer", "rms")
    with pytest.raises(RuntimeError, match=r"'group 2'.*'group 4'"):
        first.load_state_dict(second.state_dict())
    with pytest.raises(RuntimeError, match="load it before the swap"):
        rows.load_state_dict(nn.LayerNorm(8).state_dict())


def test_a_checkpoint_that_does_not_fit_leaves_the_model_as_it_was():
    model, other = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), nn.Sequential(nn.LayerNorm(8))
    normkit.swap(other, "layer", "rms")
    with pytest.raises(normkit.ArgumentError, match=r"lacks 1\.weight"):
        normkit.load_swapped(model, other.state_dict())
    assert type(model[0]) is nn.LayerNorm


def test_saving_is_refused_where_loading_could_not_notice(tmp_path):
    model = type("Pretrained", (nn.Sequential,), {"save_pretrained": print})(nn.LayerNorm(8, elementwise_affine=False))
    normkit.swap(model, "layer", "rms")
    with pytest.raises(normkit.ArgumentError, match="load_swapped"):
        model.save_pretrained(tmp_path)


def test_trainer_still_exempts_swapped_norms_from_weight_decay():
    model = MODELS["gpt2"]()[0]
    before = transformers.Trainer.get_decay_parameter_names(None, model)
    assert len(normkit.swap(model, "layer", "rms").changed) == 5
    assert transformers.Trainer.get_decay_parameter_names(None, pickle.loads(pickle.dumps(model))) == before
    assert len(normkit.swap(model, "rms", "layer").changed) == 5
