"""The manual's ways to save and load a rewritten model."""

import pytest
import torch

import normkit
from tests.models import with_random_statistics

IMAGES = torch.linspace(-2, 2, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
REWRITES = {
    "fold": lambda model: normkit.fold(model.eval(), (IMAGES,)),
    "swap": lambda model: normkit.swap(model, "batch", "group"),
    "sync": normkit.sync,
    "freeze": normkit.freeze,
    "recalibrate": lambda model: normkit.recalibrate(model, [[IMAGES, torch.arange(2)]]),
}


@pytest.mark.parametrize("name", REWRITES)
def test_save_pretrained(name, tmp_path):
    transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")
    kind = transformers.ResNetForImageClassification
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model, changes_tensors = with_random_statistics(kind(config)), name in ("fold", "swap")
    with normkit.backend("reference"):
        report = REWRITES[name](model)
        assert len(report.changed) == len(report) and ("from_pretrained" in str(report)) == changes_tensors
        model.save_pretrained(tmp_path, save_original_format=False)
        if changes_tensors:
            REWRITES[name](loaded := kind(config))
            safetensors.load_model(loaded, tmp_path / "model.safetensors")
        else:
            loaded = kind.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.eval()(IMAGES).logits, model.eval()(IMAGES).logits)
