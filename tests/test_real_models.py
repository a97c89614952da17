import copy
import pickle

import pytest
import torch

import normkit
from normkit.lab.memory import activation_bytes
from tests.models import MODELS, first_output, operators_in, photos, with_random_statistics

TORCHS_NORMS = {"native_batch_norm", "native_layer_norm", "native_group_norm", "rsqrt"}


def assert_alike(actual, expected, tolerance=1e-4):
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_accelerate(name):
    original, kwargs, args = MODELS[name]()
    model = copy.deepcopy(original)
    report = normkit.accelerate(model, args, kwargs=kwargs)
    assert len(report) > 0 and len(report.changed) == len(report)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert repr(model) == repr(original)
    assert not TORCHS_NORMS & operators_in(lambda: first_output(copy.deepcopy(model), args, kwargs))

    model = pickle.loads(pickle.dumps(model))
    for training in (True, False):
        assert_alike(*[first_output(m.train(training), args, kwargs) for m in (model, original)])
    normkit.restore(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.heavy] * (n in ("densenet121", "convnext_tiny"))) for n in MODELS]
)
def test_twenty_steps_give_the_same_losses(name):
    original, kwargs, args = MODELS[name]()
    target, losses = torch.randn_like(first_output(copy.deepcopy(original), args, kwargs)), []
    for accelerated in (False, True):
        model = copy.deepcopy(original).train()
        # Small steps, because a deep network on four images is chaotic under any change of rounding.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2 if args[0].dim() == 2 else 1e-6)
        if accelerated:
            normkit.accelerate(model)
        for _ in range(20):
            optimizer.zero_grad()
            losses.append((first_output(model, args, kwargs) - target).square().mean())
            losses[-1].backward()
            optimizer.step()
    before, after = torch.stack(losses).detach().view(2, 20)
    assert before[-1] < before[0] and (after - before).abs().max() < 0.05 * (before[0] - before[-1])


@pytest.mark.parametrize("name", ["llama", "gemma", "t5"])
def test_bfloat16_language_models_keep_their_cast_order(name):
    original, kwargs, args = MODELS[name]()
    for parameter in original.bfloat16().eval().parameters():
        parameter.data += torch.randn_like(parameter) * 0.3 * (parameter.dim() == 1)
    model = copy.deepcopy(original)
    normkit.accelerate(model)
    assert "rsqrt" not in operators_in(lambda: first_output(model, args, kwargs))
    assert (first_output(model, args, kwargs) == first_output(original, args, kwargs)).float().mean() > 0.9


@pytest.mark.parametrize("name", ["mobilenet_v2", "efficientnet_b0"])
def test_a_quarter_less_memory_is_kept(name):
    model, _, (x,) = MODELS[name]()
    before = activation_bytes(model, lambda: model(x))
    normkit.accelerate(model)
    assert activation_bytes(model, lambda: model(x)) < 0.75 * before


@pytest.mark.parametrize("name, count", [("resnet18", 20), ("efficientnet_b0", 49), ("densenet121", 59)])
def test_fold(name, count):
    model, _, args = MODELS[name]()
    expected = with_random_statistics(model).eval()(*args)
    normkit.accelerate(model)
    assert len(normkit.fold(model, args).changed) == count
    assert_alike(pickle.loads(pickle.dumps(model))(*args), expected)


def test_timms_activations_survive_sync_and_swap():
    model, _, args = MODELS["efficientnet_b0"]()
    expected, keys = first_output(model, args, {}), list(model.state_dict())
    assert len(normkit.sync(model).changed) == 49 and list(model.state_dict()) == keys
    assert_alike(first_output(model, args, {}), expected)

    assert len(normkit.swap(model, "batch", "group").changed) == 49
    x = torch.randn(2, 32, 4, 4)
    torch.testing.assert_close(model.bn1(x), torch.nn.functional.silu(torch.group_norm(x, 16)))
    assert copy.deepcopy(model)(*args).isfinite().all()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "HuggingFaceTB/SmolLM2-135M-Instruct", "stabilityai/sd-vae-ft-mse"]
)
def test_pretrained(name):
    if name.startswith("timm"):
        model, args = pytest.importorskip("timm").create_model(f"hf_hub:{name}", pretrained=True), (photos(),)
    elif name.startswith("stabilityai"):
        model, args = pytest.importorskip("diffusers").AutoencoderKL.from_pretrained(name), (photos(64)[:2],)
    else:
        library = pytest.importorskip("transformers")
        model = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        args = (
            library.AutoTokenizer.from_pretrained(name)("The mean and the variance of", return_tensors="pt").input_ids,
        )
    assert not [finding for finding in normkit.doctor(model.eval(), args).findings if finding.severity != "note"]
    expected = first_output(model, args, {})
    report = normkit.accelerate(model, args)
    assert len(report.changed) == len(report) > 0
    assert_alike(first_output(model, args, {}), expected)
