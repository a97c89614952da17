import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from tests.support import assert_near, on_cpu_backends

LAYERS = {
    "batch": normkit.BatchNorm1d,
    "instance": lambda *args, **kwargs: normkit.InstanceNorm1d(*args, track_running_stats=True, **kwargs),
    "switchable": normkit.SwitchableNorm1d,
    "batch-instance": normkit.BatchInstanceNorm1d,
    "sync": normkit.SyncBatchNorm,
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
FOUR_AND_SIX = torch.tensor([[[4.0, 6.0]]])


@each_layer
@pytest.mark.parametrize("bad", ["nan", "inf", "overflow", "empty", "masked"])
def test_a_bad_batch_changes_nothing_but_is_counted(device, build, bad):
    norm = build(20, momentum=None).to(device)
    norm(torch.randn(4, 20, 5, device=device))
    before = copy.deepcopy(norm.state_dict())
    x = torch.randn(0 if bad == "empty" else 4, 20, 5, device=device)
    x[:1, 17, 2] = {"nan": torch.nan, "inf": torch.inf, "overflow": 1e30}.get(bad, 0)
    y = norm(x, mask=torch.zeros(4, 5, dtype=torch.bool, device=device) if bad == "masked" else None)
    assert bad not in ("nan", "inf") or not y.isfinite().all(), "a gradient scaler must see the overflow"
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)
    assert norm.skipped_updates.tolist() == [1, 1]

    norm(torch.randn(4, 20, 5, device=device))
    assert norm.skipped_updates.tolist() == [1, 0] and norm.num_batches_tracked == 2


@each_layer
def test_cumulative_average_ignores_an_empty_batch(device, build):
    norm = build(1, momentum=None).to(device)
    for x in (FOUR_AND_SIX[:0], FOUR_AND_SIX, FOUR_AND_SIX * 3):
        norm(x.to(device))
    assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx([10, 10])


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_once(device, build, reentrant):
    norm, x = build(1).to(device), FOUR_AND_SIX.to(device, copy=True).requires_grad_()
    checkpoint(lambda x: norm(x).sin(), x, use_reentrant=reentrant).sum().backward()
    assert norm.running_mean.item() == pytest.approx(0.5)
    assert norm.num_batches_tracked == (0 if isinstance(norm, nn.InstanceNorm1d) else 1)


@each_layer
def test_padding_stays_out(device, build):
    x, padded, plain = torch.randn(2, 4, 20, device=device) + 3, build(4).to(device), build(4).to(device)
    mask = (torch.arange(40, device=device) < 20) & torch.tensor([[True], [True], [False]], device=device)
    y = padded(nn.functional.pad(x, (0, 20, 0, 0, 0, 1), value=torch.nan), mask=mask)
    assert_near(y[:2, :, :20], plain(x))
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


@each_layer
@on_cpu_backends
@pytest.mark.parametrize("how", ["cast", "built", "assigned"])
def test_statistics_stay_float32(build, how):
    norm = build(1, momentum=0.05, dtype=torch.bfloat16 if how == "built" else None)
    if how == "assigned":
        rounded = {key: t.bfloat16() if t.is_floating_point() else t for key, t in norm.state_dict().items()}
        norm.load_state_dict(rounded, assign=True)
    elif how == "cast":
        nn.Sequential(norm).bfloat16()
    for _ in range(250):
        norm((FOUR_AND_SIX + 5).bfloat16())
    assert norm.running_mean.dtype == torch.float32 and norm.running_mean.item() == pytest.approx(10, abs=1e-3)


def test_casting_down_loses_no_digits_and_checkpoints_load_both_ways():
    ours, theirs = normkit.BatchNorm1d(2), nn.BatchNorm1d(2).half()
    ours.running_var.fill_(1.2345678)
    assert ours.half().running_var[0].item() == pytest.approx(1.2345678) and ours.weight.dtype == torch.float16
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert ours.running_var[0] == theirs.running_var[0] and ours.double().running_var.dtype == torch.float64


def test_half_precision_buffers_given_to_the_function_never_overflow(device):
    mean, variance = torch.zeros(1, device=device).half(), torch.ones(1, device=device).half()
    normkit.functional.batch_norm((FOUR_AND_SIX * 1e4).half().to(device), mean, variance, training=True)
    assert (mean.item(), variance.item()) == (0, 1)


@on_cpu_backends
def test_strided_buffers():
    buffers = torch.zeros(3, 2)
    normkit.functional.batch_norm(FOUR_AND_SIX.expand(1, 3, 2), *buffers.unbind(1), training=True, momentum=0.5)
    assert buffers.tolist() == [[2.5, 1]] * 3


@each_layer
def test_eval_gradient_uses_the_statistics_of_its_own_forward(device, build):
    norm, x = build(3).to(device).eval(), torch.randn(4, 3, 5, device=device, requires_grad=True)
    (expected,), y = torch.autograd.grad(norm(x), x, x), norm(x)
    norm.train()(x * 10)
    assert torch.equal(torch.autograd.grad(y, x, x)[0], expected)


@pytest.mark.parametrize("kind", [normkit.BatchNorm1d, normkit.SwitchableNorm1d, normkit.BatchRenorm])
def test_a_tensor_serves_as_momentum(device, kind):
    norm = kind(1, momentum=torch.linspace(0.5, 0.1, 5)[0]).to(device)
    norm(torch.tensor([[4.0], [6.0]], device=device))
    assert norm.running_mean.item() == 2.5
