"""The findings about the size of activations and gradients, most of which concern transformers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from tests.diagnosis.support import Lambda, batch, codes, found, found_and_fixed, healthy, llama, run_fix, tokens


def scaled(model, factors):
    for name, factor in factors.items():
        model.get_parameter(name).data *= factor
    return model


def test_float16_overflow_is_found_where_it_happens():
    model = scaled(llama(), {"layers.1.mlp.up_proj.weight": 1e5, "layers.1.mlp.down_proj.weight": 1e4}).half()
    first = normkit.doctor(model, (tokens(),)).findings[0]
    assert (first.code, first.layer, first.severity) == ("nonfinite-forward", "layers.1.mlp.down_proj", "error")
    assert all("residual" not in finding.fix for finding in normkit.doctor(model, (tokens(),)).findings)
    found_and_fixed("nonfinite-forward", model, tokens())
    assert normkit.doctor(model, (tokens(),)).errors == []


@pytest.mark.parametrize(
    "function, dtype, advice",
    [
        (lambda self, x: self.last(x * 3e4 + x * 3e4), torch.float16, "bfloat16"),
        (lambda self, x: self.last(-(x * 6e4).abs()), torch.float16, "bfloat16"),
        (lambda self, x: self.last(x.log()), torch.float32, "logarithm"),
        (lambda self, x: self.last(x).sqrt(), torch.float32, "root"),
    ],
)
def test_a_blocks_own_code_is_blamed_and_not_its_layers(function, dtype, advice):
    model = nn.Sequential(nn.LayerNorm(8), Lambda(function, last=nn.Linear(8, 8)), nn.LayerNorm(8)).to(dtype)
    first = normkit.doctor(model, (torch.randn(16, 8, dtype=dtype),)).findings[0]
    assert (first.code, first.layer) == ("nonfinite-forward", "1") and advice in first.fix


def test_attention_logits_that_overflow_float16():
    model = scaled(llama(attn_implementation="eager"), {f"layers.1.self_attn.{name}_proj.weight": 3e3 for name in "qk"})
    assert found_and_fixed("nonfinite-forward", model.half(), tokens()).layer == "layers.1.self_attn"


def test_squares_that_overflow_inside_a_norm_are_found_though_its_output_is_finite():
    class RMSNorm(nn.Module):
        def forward(self, x):
            return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    model, x = nn.Sequential(nn.Embedding(99, 8), RMSNorm()), tokens()
    assert scaled(model, {"0.weight": 500}).half()(x).isfinite().all()
    assert found_and_fixed("nonfinite-forward", model, x).layer == "1"


def test_values_that_are_not_finite_are_traced_to_their_source():
    model = healthy().eval()
    assert "The input already" in normkit.doctor(model, (batch() * torch.nan,)).errors[0].message
    model[4].weight.data[0] = torch.nan
    first, second = normkit.doctor(model, (batch(),)).errors
    assert first.layer == "4" and "'4.weight'" in first.message and second.code == "exploding-gradient"
    assert found_and_fixed("nonfinite-forward", nn.LayerNorm(4, eps=0), torch.ones(2, 4)).message.endswith("eps is 0.")


def test_nan_in_a_later_output_or_before_an_assertion():
    def checked(self, x):
        y = self.layer(x.log())
        assert y.isfinite().all()
        return y

    for function in (checked, lambda self, x: (x, self.layer(x).log())):
        model = Lambda(function, layer=nn.Linear(8, 8).requires_grad_(False))
        assert codes(model, torch.randn(16, 8)) == ["nonfinite-forward"]


def test_masks_and_missing_values_may_be_infinite():
    masking = Lambda(lambda self, x: torch.where(x > 0, x, -torch.inf))
    x, layers = torch.randn(16, 8).index_fill(1, torch.tensor(0), 1), {"a": nn.Linear(8, 8), "masking": masking}
    assert codes(Lambda(lambda self, x: self.a(self.masking(x).softmax(1)), **layers), x) == []
    assert codes(Lambda(lambda self, x: self.masking(self.a(x)), **layers), x) == []
    assert codes(Lambda(lambda self, x: self.a(x.nan_to_num()), **layers), x.log()) == []


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_headroom(autocast):
    model, x = llama().eval().requires_grad_(False), tokens()
    assert codes(model, x) == []
    model.layers[1].mlp.up_proj.weight *= 1e4
    peak = next(depth.peak for depth in normkit.doctor(model, (x,)).depths if depth.layer == "layers.1.mlp.down_proj")
    model.layers[1].mlp.down_proj.weight *= 44_000 / peak * 4
    peak = max(depth.peak for depth in normkit.doctor(model, (x,)).depths)
    model.layers[1].mlp.down_proj.weight *= 44_000 / peak
    (note,) = found("large-activations", model, x)
    assert (note.layer, note.severity) == ("layers.1.mlp.down_proj", "note") and "0.67 times" in note.message
    if not autocast:
        assert found_and_fixed("float16-headroom", model.half(), x).severity == "warning"
    for dtype in (torch.float16, torch.bfloat16) if autocast else ():
        with torch.autocast("cpu", dtype):
            fixes = [finding.fix for finding in found("float16-headroom", model, x)]
            assert fixes == ["Give torch.autocast dtype=torch.bfloat16."] * (dtype is torch.float16)


def test_float16_headroom_inside_a_layer_where_a_mask_is_no_activation():
    def attend(self, x):
        return (x @ x.mT + torch.full((4, 4), -6e4).triu(1).half()).softmax(-1) @ x

    model, x = nn.Sequential(Lambda(attend)), torch.ones(2, 4, 8).half()
    (finding,) = found("float16-headroom", model, x * 64)
    assert finding.layer == "0" and "0.5 times" in finding.message and codes(model, x) == []


def test_a_channel_that_drowns_the_others():
    model = llama()
    model.layers[1].mlp.down_proj.weight.data[3] *= 1e6
    (finding,) = found("outlier-channels", model, tokens())
    assert (finding.layer, finding.severity) == ("layers.2.input_layernorm", "warning")
    assert "channel 3 of 'layers.1.mlp.down_proj'" in finding.fix
    model.layers[1].mlp.down_proj.weight.data[3] /= 1e6
    assert codes(model, tokens()) == []
    table = torch.randn(16, 12) * torch.tensor([1e4] + [1] * 11)
    assert found("outlier-channels", nn.LayerNorm(12), table)[0].fix == "Standardize each feature."


@pytest.mark.parametrize("size, severity", [(100, "note"), (1000, "warning")])
def test_an_outlier_from_a_convolution(size, severity):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), normkit.ChannelNorm(16))
    model[0].bias.data[5] = size / 2
    (finding,) = found("outlier-channels", model, batch())
    assert finding.severity == severity and "'0'" in finding.message + finding.fix


def test_an_outlier_in_one_token_is_a_note():
    model, x = llama(), tokens().clamp_min(1).index_fill(1, torch.tensor(0), 0)
    model.embed_tokens.weight.data[0, 5] = 100
    (finding,) = normkit.doctor(model, (x,)).findings
    assert (finding.code, finding.severity) == ("outlier-channels", "note")
    assert "Channel 5 " in finding.message and "'embed_tokens'" in finding.message


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(6),
        nn.RMSNorm(6),
        nn.GroupNorm(1, 3),
        nn.InstanceNorm2d(3),
        nn.BatchNorm2d(3),
        normkit.ChannelNorm(3),
        normkit.RMSNorm(6, eps=1e-6, unit_offset=True),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_eps_that_dominates(norm):
    assert codes(norm, batch() * 0.03) == []
    assert found_and_fixed("eps-dominates", norm, x := batch() * 1e-5).severity == "warning"
    assert norm(x).square().mean().item() == pytest.approx(1, abs=0.1)


def test_eps_under_another_name_in_momentums_place_and_beside_padding():
    model = scaled(llama(), {"embed_tokens.weight": 1e-3})
    run_fix(first := found("eps-dominates", model, tokens())[0], model)
    assert first.layer == "layers.0.input_layernorm" and "eps-dominates" not in codes(model, tokens())
    found_and_fixed("eps-dominates", nn.BatchNorm2d(3, 0.8), batch() * 0.5)
    assert codes(nn.LayerNorm(8), F.pad(torch.randn(4, 8), (0, 0, 0, 12))) == []


class Norm(Lambda):
    def __init__(self, formula):
        super().__init__(lambda self, x: formula(x) * self.a_2, a_2=nn.Parameter(torch.ones(16)))


@pytest.mark.parametrize(
    "formula, harmless",
    [
        (lambda x: F.layer_norm(x, (16,), eps=1e-6), 0.1),
        (lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), 0.1),
        (lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6), 1e-4),
    ],
)
def test_hand_written_norms_with_a_literal_eps_and_a_gain_of_another_name(formula, harmless):
    model, x = Norm(formula), torch.randn(4, 5, 16)
    assert codes(model, x * harmless) == [] and codes(model, x + torch.eye(16)[3] * 5e3) == ["outlier-channels"]
    (finding,) = normkit.doctor(model, (x * 1e-8,)).findings
    assert finding.code == "eps-dominates" and finding.fix.startswith("In its code, set eps")
    assert codes(model.bfloat16(), x.bfloat16()) == ["stuck-gains"]


def test_a_trained_model_is_not_told_to_change_its_eps_lightly():
    model = nn.LayerNorm(6)
    model.weight.data.uniform_(0.5, 1.5)
    mild, severe = (found("eps-dominates", model, batch() * size)[0] for size in (2e-3, 1e-5))
    assert (mild.severity, severe.severity) == ("note", "warning") and "is trained" in severe.fix


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_attention_that_saturates(implementation):
    model = llama(attn_implementation=implementation, num_key_value_heads=1)
    attention = scaled(model, {f"layers.1.self_attn.{name}_proj.weight": 100 for name in "qk"}).layers[1].self_attn
    assert [finding.layer for finding in found("saturated-attention", model, tokens())] == ["layers.1.self_attn"]
    for name in ("q_proj", "k_proj"):  # as the fix says
        heads = nn.Unflatten(-1, (-1, 16)), normkit.RMSNorm(16), nn.Flatten(-2)
        setattr(attention, name, nn.Sequential(getattr(attention, name), *heads))
    assert "saturated-attention" not in codes(model, tokens())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rows, factor", [(slice(64), 10), (slice(4), 1e4)], ids=["every head", "one head"])
def test_attention_that_saturates_in_torchs_layer(training, rows, factor):
    model, x = nn.TransformerEncoderLayer(32, 8, 16, batch_first=True).train(training), torch.randn(2, 12, 32)
    assert codes(model, x) == []
    model.self_attn.in_proj_weight.data[rows] *= factor
    assert [finding.layer for finding in found("saturated-attention", model, x)] == ["self_attn"]


@pytest.mark.parametrize(
    "weights",
    [
        lambda self, logits: self.softmax(logits),
        lambda self, logits: logits.movedim(-1, 1).softmax(1),
        lambda self, logits: ((logits / 5).tanh() * 5).softmax(-1),
        lambda self, logits: F.pad(logits, (0, 1)).softmax(-1),
    ],
    ids=["module", "axis", "capped", "sink"],
)
def test_other_ways_to_write_attention(weights):
    attention = Lambda(lambda self, q, k: weights(self, q @ k.mT), softmax=nn.Softmax(-1))
    q, k = torch.randn(2, 2, 3, 12, 8)
    assert codes(attention, (q, k)) == []
    assert [finding.layer for finding in found("saturated-attention", attention, (q * 100, k))] == [""]


def test_attention_with_normalized_queries_and_keys_is_told_of_their_gains():
    norms = {"q_norm": nn.RMSNorm(8), "k_norm": nn.RMSNorm(8)}
    model = Lambda(lambda self, x: F.scaled_dot_product_attention(self.q_norm(x), self.k_norm(x), x), **norms)
    (finding,) = found("saturated-attention", scaled(model, {"q_norm.weight": 100}), torch.randn(2, 12, 8))
    assert "gains of 'q_norm' and 'k_norm'" in finding.fix


def test_a_sure_classifier_and_a_masked_key_are_no_saturation():
    x, mask = torch.randn(2, 12, 8), torch.eye(12).sub(1) * 1e9
    assert codes(nn.Sequential(nn.Linear(8, 12), nn.Softmax(-1)), x * 1e3) == []
    assert codes(Lambda(lambda self, x: (x @ x.mT + mask).softmax(-1) @ x), x) == []
    assert codes(Lambda(lambda self, x: (x @ x.mT * 1e3).softmax(-1) @ x), x) == ["saturated-attention"]


def plain_layers(gain):
    layers = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(20)]
    for layer in layers:
        nn.init.normal_(layer[0].weight, std=gain / 4)
    return layers


@pytest.mark.parametrize(
    "code, gain",
    [("vanishing-gradient", 0.3), ("vanishing-gradient", 1e-4), ("exploding-gradient", 5), ("exploding-gradient", 1e3)],
)
def test_gradients_and_both_fixes(code, gain):
    layers, x = plain_layers(gain), torch.randn(16, 32)
    assert "residual blocks" in found(code, nn.Sequential(*layers), x)[0].fix
    assert code not in codes(nn.Sequential(*[normkit.PreNorm(normkit.LayerNorm(32), layer) for layer in layers]), x)
    for layer in layers:
        nn.init.kaiming_normal_(layer[0].weight)
    assert codes(nn.Sequential(*layers), x) == []


def test_a_model_with_residual_connections_is_told_which_layer_to_look_at():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 4, enable_nested_tensor=False)
    model.layers[2].norm2.weight.data.fill_(1e-9)
    inputs = torch.randn(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5)
    (finding,) = found("vanishing-gradient", model, inputs)
    assert "first at 'layers.2.norm2'" in finding.fix and "residual" not in finding.fix
    model.layers[2].norm2.reset_parameters()
    assert codes(model, inputs) == []


def test_a_gradient_of_exactly_zero():
    model, x = nn.Sequential(*plain_layers(1)[:4], nn.Linear(32, 2)), torch.randn(16, 32)
    model[1][0].bias.data.fill_(-100)
    (finding,) = normkit.doctor(model, (x,)).findings
    assert (finding.code, finding.layer) == ("vanishing-gradient", "1.0") and "ReLU" in finding.fix
    model[1][0].bias.data.zero_()
    assert codes(model, x) == []
    model[4].weight.data.zero_()  # as a diffusion transformer starts
    assert codes(model, x) == [] and codes(model[:4] + nn.Sequential(model[4].requires_grad_(False)), x) != []
    gated = Lambda(
        lambda self, x: x + self.gate.tanh() * self.branch(x), branch=model[:4], gate=nn.Parameter(torch.zeros(1))
    )
    assert codes(gated, x) == []


def test_a_gradient_that_is_not_finite_after_a_finite_forward_pass():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Lambda(lambda self, x: (x * 0).sqrt()), nn.Linear(4, 4))
    (finding,) = normkit.doctor(model, (torch.randn(8, 4),)).findings
    assert (finding.code, finding.layer, finding.severity) == (
        "exploding-gradient",
        "1",
        "error",
    ) and "root" in finding.fix
    assert (
        "loss itself" in found("exploding-gradient", model[:2], torch.randn(8, 4), loss=lambda y: y.sqrt().sum())[0].fix
    )


@pytest.mark.parametrize("code, factor", [("exploding-gradient", 2e4), ("vanishing-gradient", 1e-7)])
def test_gradients_that_leave_float16(code, factor):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).half(), torch.randn(8, 4).half()
    model[1].weight.data.fill_(4 if factor > 1 else 0.01)
    options = {"loss": lambda y: y.float().sum() * factor}
    run_fix(found(code, model, x, **options)[0], model)
    assert codes(model, x.bfloat16(), **options) == []


def test_an_untrained_model_in_eval_needs_statistics():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)) for _ in range(30)]).eval()
    x = torch.randn(256, 32)
    (finding,) = normkit.doctor(model, (x,), real_data=False).findings
    run_fix(finding, model, [x])
    assert finding.code == "vanishing-gradient" and codes(model, x) == []
