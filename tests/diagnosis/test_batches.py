"""The findings about what a batch's statistics are taken from, and about a norm's place."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from tests.diagnosis.support import Lambda, batch, codes, found, found_and_fixed, healthy, run_fix, settled

pytestmark = pytest.mark.filterwarnings("ignore:input's size at dim")

OVER_THE_BATCH = [
    nn.BatchNorm2d,
    normkit.SwitchableNorm2d,
    normkit.BatchInstanceNorm2d,
    lambda width: normkit.GhostBatchNorm(width, 16),
    lambda width: normkit.BatchRenorm(width, r_max=1, d_max=0),
]


@pytest.mark.parametrize("kind", OVER_THE_BATCH)
@pytest.mark.parametrize("steps, fix", [(0, "swap"), (2, "swap"), (40, "freeze")])
def test_a_small_batch_and_the_fix_that_suits_the_training_so_far(kind, steps, fix):
    model = settled(nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), kind(8)), steps=steps)
    assert "small-batch" not in codes(model, batch(8))
    finding = found_and_fixed("small-batch", model, batch(2))
    assert finding.severity == "warning" and finding.fix.startswith(f"normkit.{fix}")


def test_the_fix_for_a_trained_model_keeps_its_predictions():
    model, x = healthy(), batch(2)
    model[3].p = 0
    model[1].num_batches_tracked.zero_()  # as in a checkpoint without the count
    expected = model.eval()(x)
    found_and_fixed("small-batch", model.train(), x)
    torch.testing.assert_close(model.train()(x), expected)


def test_a_trained_backbone_and_a_new_head_each_get_their_own_fix():
    model = healthy()
    model[5] = nn.BatchNorm2d(8)
    found_and_fixed("small-batch", model, batch(2))
    assert isinstance(model[1], nn.BatchNorm2d) and not model[1].training and isinstance(model[5], nn.GroupNorm)


def test_what_counts_as_a_methods_batch():
    assert "2 samples" in found_and_fixed("small-batch", normkit.GhostBatchNorm(3, 2), batch()).message
    assert found("small-batch", normkit.BatchRenorm(3), batch(2))[0].severity == "note"
    closed = normkit.BatchInstanceNorm2d(3)
    closed.gate.data.zero_()
    for model in (closed, normkit.SwitchableNorm2d(3, use_batch=False), nn.InstanceNorm2d(3), nn.BatchNorm2d(3).eval()):
        assert "small-batch" not in codes(model, batch(2))


LENGTHS = torch.tensor([20, 9, 5, 12, 20, 7, 4, 10])
VALID = torch.arange(20) < LENGTHS[:, None]


def sequences(norm):
    return Lambda(lambda self, x, **rest: self.norm(self.conv(x)), conv=nn.Conv1d(4, 6, 1, bias=False), norm=norm)


@pytest.mark.parametrize(
    "told",
    [
        {"attention_mask": VALID.long()},
        {"attention_mask": VALID.flip(1).float()},
        {"src_key_padding_mask": ~VALID},
        {"mask": torch.where(VALID, 0, -torch.inf)[:, None, None]},
        {"m": VALID[:, None]},
        {"attention_mask": VALID[:, None].expand(8, 20, 20)},
        {"lengths": LENGTHS},
        {"seq_lens": LENGTHS.tolist()},
        {"n": LENGTHS},
        {"wav_lens": LENGTHS / 20},
    ],
    ids=lambda told: next(iter(told)),
)
def test_padding_is_known_from_masks_and_lengths(told):
    (finding,) = normkit.doctor(sequences(nn.BatchNorm1d(6)), (torch.randn(8, 4, 20),), kwargs=told).findings
    assert finding.code == "padding-in-statistics" and finding.message.startswith("46%")


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(6), normkit.BatchNorm1d(6), nn.InstanceNorm1d(6), nn.GroupNorm(2, 6)])
@pytest.mark.parametrize("fill", [0, -11.5])
def test_padding_is_known_from_the_values_and_masked_clears_it(norm, fill):
    model, x, reports = sequences(norm), torch.randn(8, 4, 20).masked_fill(~VALID[:, None], fill), []
    (finding,) = normkit.doctor(model, (x,)).findings
    assert finding.code == "padding-in-statistics" and "(8, 20)" in finding.fix
    names = {"model": model, "normkit": normkit, "valid": VALID, "x": x, "reports": reports}
    exec(finding.fix.replace("...", "reports.append(normkit.doctor(model, (x,)))"), names)
    assert reports[0].findings == []


def test_padding_in_tokens_in_pictures_and_in_flattened_rows():
    text = Lambda(lambda self, ids: self.norm(self.table(ids).mT), table=nn.Embedding(50, 6), norm=nn.BatchNorm1d(6))
    assert codes(text, torch.randint(1, 50, (8, 20)) * VALID) == ["padding-in-statistics"]
    assert codes(nn.InstanceNorm1d(4), F.pad(torch.randn(1, 4, 10), (0, 20))) == ["padding-in-statistics"]
    pictures = Lambda(lambda self, x, pixel_mask: self.norm(x), norm=nn.BatchNorm2d(3))
    assert codes(pictures, (torch.randn(8, 3, 20, 20), VALID[:, None] & VALID[..., None])) == ["padding-in-statistics"]
    rows = Lambda(lambda self, x, mask: self.norm(x.flatten(0, 1)), norm=nn.BatchNorm1d(4))
    assert codes(rows, (torch.randn(8, 20, 4), VALID)) == ["padding-in-statistics"]


def test_padding_on_the_left_and_a_sample_that_is_all_padding():
    model, x, valid = sequences(nn.BatchNorm1d(6)), torch.randn(8, 4, 20), VALID & (LENGTHS > 4)[:, None]
    assert found("padding-in-statistics", model, (x * VALID[:, None]).flip(2))[0].message.startswith("46%")
    assert found("padding-in-statistics", model, x * valid[:, None])[0].message.startswith("48%")
    for mask in (valid, ~valid):
        assert found("padding-in-statistics", model, x, kwargs={"mask": mask})[0].message.startswith("48%")


def test_padding_that_stays_out_of_the_statistics():
    x, picture, norm = torch.randn(8, 4, 20), batch(8), normkit.BatchNorm1d(4)
    functions = [
        lambda self, x, mask, picture: self.norm(x, mask=mask),
        lambda self, x, mask, picture: self.norm(x.mT[mask]),
        lambda self, x, mask, picture: self.norm((x * mask[:, None]).sum(2)),
        lambda self, x, mask, picture: self.other(picture + x.mean((1, 2)).view(8, 1, 1, 1)),
    ]
    for function in functions:
        assert codes(Lambda(function, norm=norm, other=nn.BatchNorm2d(3)), (x, VALID, picture)) == []
    assert codes(sequences(nn.BatchNorm1d(6).eval()), x, kwargs={"mask": VALID}) == []


def test_what_only_looks_like_padding():
    model, x = sequences(nn.BatchNorm1d(6)), torch.randn(8, 4, 20)
    for told in ({"token_type_ids": (~VALID).long()}, {"mask": torch.rand(8, 20) < 0.5}, {"mask": VALID | True}):
        assert codes(model, x, kwargs=told) == []
    assert codes(model, x[..., :8], kwargs={"mask": torch.ones(8, 8).tril()}) == []
    assert codes(model, x, kwargs={"labels": LENGTHS}) == codes(model, F.pad(x[:, :2], (0, 0, 0, 2))) == []
    assert codes(model, x, kwargs={"target_lengths": LENGTHS // 2}) == []
    denoiser, latents = Lambda(lambda self, x, *rest: self.norm(x), norm=nn.GroupNorm(1, 3)), torch.randn(8, 3, 20, 20)
    assert codes(denoiser, (latents, LENGTHS)) == codes(denoiser, (latents, x.mT, VALID)) == []  # steps; a text
    assert codes(model, x.relu()) == codes(model, F.pad(x * VALID[:, None], (3, 0))) == []


def test_the_wrong_channel_axis():
    def verdicts(model, *shape):
        return [finding.severity for finding in found("channel-axis", model, torch.randn(shape))]

    assert verdicts(nn.InstanceNorm1d(20), 4, 50, 20) == verdicts(nn.InstanceNorm1d(20), 16, 20) == ["warning"]
    assert verdicts(normkit.InstanceNorm2d(3), 4, 9, 9, 3) == verdicts(nn.InstanceNorm2d(3), 4, 3, 9) == ["warning"]
    assert verdicts(nn.BatchNorm1d(20), 8, 50, 20) == verdicts(normkit.BatchNorm2d(3), 8, 9, 9, 3) == ["error"]
    assert verdicts(nn.InstanceNorm1d(20), 4, 20, 50) == verdicts(nn.InstanceNorm1d(20), 20, 50) == []
    assert verdicts(nn.Sequential(nn.Linear(5, 16), nn.InstanceNorm1d(16)), 16, 5) == ["warning"]
    assert verdicts(nn.Sequential(nn.Linear(5, 16), nn.GELU(), nn.BatchNorm1d(16)), 8, 16, 5) == ["warning"]
    assert verdicts(nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(12)), 8, 12, 5) == ["note"]
    recurrent = Lambda(lambda self, x: self.norm(self.gru(x)[0]), gru=nn.GRU(5, 16), norm=nn.BatchNorm1d(16))
    assert verdicts(recurrent, 8, 16, 5) == ["warning"]
    assert "x.movedim(2, 1)" in found("channel-axis", nn.BatchNorm3d(3), torch.randn(8, 5, 3, 4, 4))[0].fix
    found_and_fixed("channel-axis", nn.InstanceNorm1d(7), torch.randn(4, 20, 50))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("length", [16, 30])
def test_the_call_that_the_fix_names_clears_the_wrong_axis(kind, length):
    x, layers = torch.randn(8, length, 5), {"linear": nn.Linear(5, 16), "norm": kind(16)}
    (finding,) = found("channel-axis", nn.Sequential(*layers.values()), x)
    call = finding.fix.partition(": ")[2].removesuffix(".")
    assert codes(Lambda(lambda self, x: eval(call, {"norm": self.norm, "x": self.linear(x)}), **layers), x) == []
    assert codes(Lambda(lambda self, x: self.norm(self.linear(x).mT.contiguous()), **layers), x) == []


def test_a_norm_that_raises_is_a_finding_only_if_that_explains_it():
    report = normkit.doctor(nn.InstanceNorm2d(3), (torch.randn(8, 3, 1, 1),))
    assert report.errors[0].code == "degenerate" and "The forward pass stopped" in str(report)
    with pytest.raises(RuntimeError, match="channels"):
        normkit.doctor(healthy(), (torch.randn(8, 5, 6, 6),))
    with pytest.raises(RuntimeError, match="running_mean"):
        normkit.doctor(nn.BatchNorm2d(4), (batch(),))


def test_a_trained_norm_that_gets_one_value_is_frozen():
    model = settled(nn.BatchNorm1d(4, momentum=None), lambda: torch.randn(64, 4), steps=2)
    assert "freeze" in found_and_fixed("degenerate", model, torch.randn(1, 4)).fix


def test_degenerate_groups():
    model = nn.Sequential(nn.Conv2d(3, 8, 6, bias=False), nn.GroupNorm(8, 8), nn.Conv2d(8, 2, 1))
    assert found_and_fixed("degenerate", model, batch()).severity == "error"


@pytest.mark.parametrize("between", [nn.Identity, nn.ReLU, lambda: nn.Conv2d(8, 8, 1, bias=False)])
@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout2d])
def test_dropout_before_batch_norm(between, dropout):
    model = settled(nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), dropout(0.5), between(), nn.BatchNorm2d(8)))
    assert "recalibrate" in found_and_fixed("dropout-before-norm", model.eval(), batch(64)).fix
    finding = found_and_fixed("dropout-before-norm", model.train(), batch(64))
    expected = 2 + (1 / (torch.pi - 1) if between is nn.ReLU else 0)  # 2 + mean²/variance
    assert finding.layer == "3" and float(finding.message.split()[9]) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("second", [0.05, 0.5])
def test_the_fix_reaches_every_dropout_since_the_last_norm(second):
    model = nn.Sequential(nn.Dropout(0.5), nn.ReLU(), nn.Dropout(second), nn.BatchNorm2d(3))
    assert found_and_fixed("dropout-before-norm", model, batch(64)).message.startswith("Dropout of 0.5 ")


def test_dropout_that_does_not_shift_the_variance():
    def wiring(function):
        layers = {"drop": nn.Dropout(0.5), "norm": nn.BatchNorm2d(3), "group": nn.GroupNorm(1, 3)}
        return codes(Lambda(function, **layers), batch())

    assert wiring(lambda self, x: self.norm(F.dropout(x, 0.5, self.training))) == ["dropout-before-norm"]
    assert wiring(lambda self, x: self.drop(self.norm(x))) == wiring(lambda self, x: self.group(self.drop(x))) == []
    assert wiring(lambda self, x: self.drop(x) + self.norm(x)) == []
    assert wiring(lambda self, x: self.norm(self.group(self.drop(x)))) == []
    assert wiring(lambda self, x: self.norm(x + 0.1 * self.drop(x))) == []


def test_a_bias_that_the_norm_cancels():
    model, x = healthy().eval(), batch()
    model[0].bias = nn.Parameter(torch.full((8,), 0.1))
    model[1].running_mean += 0.1
    expected, (finding,) = model(x), normkit.doctor(model, (x,)).findings
    run_fix(finding, model)
    assert (finding.code, finding.severity) == ("bias-before-norm", "note") and codes(model, x) == []
    torch.testing.assert_close(model(x), expected)


def test_a_bias_that_something_else_reads_or_along_another_axis_is_no_finding():
    branching = Lambda(
        lambda self, x: self.norm(y := self.conv(x)) + y, conv=nn.Conv2d(3, 8, 1), norm=nn.BatchNorm2d(8)
    )
    assert codes(branching, batch()) == []
    assert codes(nn.Sequential(nn.Conv1d(8, 16, 1), nn.BatchNorm1d(5)), torch.randn(8, 5)) == []
