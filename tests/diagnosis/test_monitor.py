"""What `monitor` logs and finds."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import normkit
from normkit.diagnosis.monitoring import measures
from normkit.diagnosis.observation import depths
from tests.diagnosis.runs import Transformer, convolutions, steps_of, train


def rms(x):
    return float(x.detach().double().square().mean().sqrt())


def test_the_measures_follow_their_formulas():
    model, x, logged = Transformer().eval(), torch.randn(4, 8, 16) * 3, {}
    block = model.blocks[0]
    nn.init.normal_(block.norm.weight)
    with normkit.monitor(model, lambda name, value, step: logged.update({name: value})):
        (model(x) * x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
    query, key, _ = block.project(block.norm(x)).detach().double().chunk(3, -1)
    expected = {
        "input_rms/blocks.0.norm": rms(x),
        "headroom/blocks.0.norm": 65504 / float(x.abs().max()),
        "gain_rms/blocks.0.norm": rms(block.norm.weight),
        "gain_max/blocks.0.norm": float(block.norm.weight.detach().abs().max()),
        "gain_gradient/blocks.0.norm": rms(block.norm.weight.grad),
        "output_gradient/norm": float(x.double().norm()),
        "attention_logit/blocks.0": float((query @ key.mT / 4).max()),
    }
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_drift_and_skipped_updates():
    model, x = nn.Sequential(normkit.BatchNorm1d(5, momentum=0.0)), torch.randn(64, 5) * 3 + 2
    model(x * torch.nan)
    with normkit.monitor(model) as watch:
        model(x)
    found = [watch.history[f"{name}/0"][0][1] for name in ("mean_drift", "spread_drift", "skipped_updates")]
    assert found == pytest.approx([float(x.mean(0).median()), float(x.std(0, correction=0).median()), 1], rel=1e-4)


def test_tensorboard_reads_what_was_logged(tmp_path):
    model = convolutions()
    with SummaryWriter(tmp_path) as writer, normkit.monitor(model, log=writer.add_scalar, every=2) as watch:
        train(model)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == watch.history.keys()
    assert [event.step for event in events.Scalars("input_rms/1")] == [0, 2, 4]
    assert events.Scalars("mean_drift/5")[-1].value == pytest.approx(watch.history["mean_drift/5"][-1][1])


def test_a_step_is_one_of_all_the_models_optimizers():
    model, other = convolutions(), nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[:2], other, other, model[2:])]
    with normkit.monitor(model, every=3, first_step=10) as watch:
        for _ in range(6):
            model.zero_grad()
            for _ in range(4):
                model(torch.randn(8, 8, 16)).cos().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert steps_of(watch, "gain_gradient/1") == [10, 12, 15]


def test_steps_without_an_optimizer():
    model = convolutions()
    with normkit.monitor(model, every=4) as watch:
        for _ in range(13):
            model.zero_grad()
            model(torch.randn(8, 8, 16)).cos().mean().backward()
    assert steps_of(watch, "input_rms/1") == [0, 4, 8, 12]


def test_validation_is_not_sampled():
    model = convolutions()
    with normkit.monitor(model, every=1) as watch:
        train(model, 2, before=lambda step, x: torch.no_grad()(model)(x * 1e3))
    assert max(value for _, value in watch.history["input_rms/1"]) < 2


@pytest.mark.parametrize("momentum", [0.1, 0.01])
@pytest.mark.parametrize("every", [1, 20])
def test_a_healthy_run_has_no_findings(momentum, every):
    for model in (Transformer(), convolutions(lambda width: nn.BatchNorm1d(width, momentum=momentum))):
        with normkit.monitor(model, every=every) as watch:
            train(model, 61, before=lambda step, x: x.mul_(10).add_(5))
        assert not watch.findings and not watch.notes


def found_in(model, steps=9, **options):
    with normkit.monitor(model, every=2) as watch:
        train(model, steps, **options)
    return watch, [(finding.code, finding.layer, finding.step) for finding in watch.findings]


def test_exploding_logits(caplog):
    model = Transformer()
    watch, found = found_in(model, before=lambda step, x: step == 3 and model.blocks[1].project.weight.data.mul_(50))
    assert found == [("saturated-attention", "blocks.1", 4)]
    assert "RMSNorm" in watch.findings[0].fix and "blocks.1" in str(watch)
    assert "step 4, saturated-attention in 'blocks.1'" in caplog.text


def test_a_growing_stream_is_named_before_it_overflows(tmp_path):
    model = Transformer()
    options = {"around": lambda: torch.autocast("cpu", torch.float16)}
    watch, found = found_in(model, 23, before=lambda step, x: model.blocks[0].out.weight.data.mul_(2), **options)
    assert [finding[:2] for finding in found[:2]] == [
        ("float16-headroom", "blocks.0.out"),
        ("nonfinite-forward", "blocks.0.out"),
    ]
    assert found[0][2] < found[1][2]
    watch.plot(tmp_path / "run.png")
    assert (tmp_path / "run.png").stat().st_size > 10_000
    assert json.loads(json.dumps(watch.to_dict(), allow_nan=False))["findings"][0]["step"] == found[0][2]


def test_large_values_count_only_if_they_have_grown():
    for start, expected in ((0, []), (3, [("large-activations", "blocks.0.norm", 4)])):
        assert found_in(Transformer(), before=lambda step, x, start=start: step >= start and x.mul_(1e4))[1] == expected


@pytest.mark.parametrize("odd, expected", [(range(5, 99), [("stale-statistics", "1", 6)]), ([4], [])])
def test_statistics_that_drift_and_one_odd_batch(odd, expected):
    model = convolutions()
    train(model, 30)
    normkit.freeze(model)
    assert found_in(model, before=lambda step, x: step in odd and x.mul_(10))[1] == expected


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(measures, "MOST_KEPT", 8)
    model = convolutions()
    with normkit.monitor(model, every=1) as watch:
        train(model, 44)
    assert steps_of(watch, "input_rms/1") == [0, 8, 16, 24, 32, 40, 43]
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_other_steps_run_no_operator_of_ours():
    def operators(step, x):
        if step == 1:
            profiler.start()

    counts = []
    for block in (lambda model: torch.enable_grad(), normkit.monitor):
        with block(model := convolutions()):
            profiler = torch.profiler.profile()
            train(model, 3, before=operators)
            profiler.stop()
        counts.append(sum(event.name.startswith("aten::") for event in profiler.events()))
    assert counts[0] == counts[1] > 0


def test_copies_and_pickles_hold_nothing_of_it():
    model = convolutions()
    before = pickle.dumps(model), set(vars(model))
    with normkit.monitor(model), normkit.monitor(model):
        assert b"normkit" not in pickle.dumps(model)
        assert not copy.deepcopy(model)._forward_pre_hooks
    assert (len(pickle.dumps(model)), set(vars(model))) == (len(before[0]), before[1])


def test_a_measurement_that_fails_does_not_end_the_run(monkeypatch):
    def fail(x):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(depths, "mean_and_variance", fail)
    watch, _ = found_in(convolutions())
    assert len(watch.notes) == 1 and "no room" in watch.notes[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    model = convolutions()
    with model[2].register_forward_hook(fail), pytest.raises(error), normkit.monitor(model):
        train(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 2.5}, {"first_step": -1}, {"log": "runs/"}])
def test_bad_arguments(options):
    with pytest.raises((normkit.ArgumentError, TypeError), match=next(iter(options))):
        normkit.monitor(nn.LayerNorm(2), **options)
