"""Healthy published models, in float32 on real input, raise no warning."""

import pytest
import torch

import normkit
from tests.diagnosis.support import codes, found, found_and_fixed
from tests.models import photos

pytestmark = pytest.mark.heavy

TEXTS = [
    "The mean and the variance of each channel are estimated from the batch, and an average of both is kept for later.",
    "It rained all day, so we stayed in.",
]


def warnings_of(model, inputs):
    return [finding for finding in normkit.doctor(model, inputs).findings if finding.severity != "note"]


def from_timm(name):
    return pytest.importorskip("timm").create_model(f"hf_hub:timm/{name}", pretrained=True)


def with_text(name):
    library = pytest.importorskip("transformers")
    tokenizer = library.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, return_tensors="pt", padding=True))
    return library.AutoModel.from_pretrained(name, dtype=torch.float32), inputs


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv3_small_100.lamb_in1k"])
@pytest.mark.parametrize("training, samples", [(False, 1), (False, 2), (True, 8)])
def test_classifiers(name, training, samples):
    model, x = from_timm(name).train(training), photos()[:samples]
    assert codes(model, x) == []
    assert "preprocessing" in found("stale-statistics", model, x * 58 + 120)[0].fix


def test_photographs_that_were_not_standardized():
    x = photos()
    plain = (x - x.min()) / (x.max() - x.min())
    assert "preprocessing" in found("stale-statistics", from_timm("resnet18.a1_in1k").eval(), plain)[0].fix


def test_the_advice_for_a_small_batch_keeps_the_predictions():
    model, x = from_timm("resnet18.a1_in1k"), photos()[:2]
    expected = model.eval()(x)
    found_and_fixed("small-batch", model.train(), x)
    torch.testing.assert_close(model.train()(x), expected)


@pytest.mark.parametrize("training, side", [(False, 64), (False, 480), (True, 224)])
def test_detr(training, side):
    model = pytest.importorskip("transformers").DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    assert warnings_of(model.train(training), photos(side)[:2]) == []


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_language_models(name):
    model, inputs = with_text(name)
    assert warnings_of(model.eval(), inputs) == warnings_of(model.train(), inputs) == []


def test_smollm2_has_little_room_in_float16():
    model, inputs = with_text("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert codes(model.requires_grad_(False), inputs) == ["large-activations", "outlier-channels"]
    assert found_and_fixed("float16-headroom", model.half(), inputs).layer == "layers.11.mlp.down_proj"
