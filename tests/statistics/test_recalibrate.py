import copy
from collections import namedtuple

import pytest
import torch
from torch import nn

import normkit
from tests.hand_written import module_with
from tests.models import (
    Borrowing,
    Casting,
    Forces,
    Slimmable,
    Transposing,
    network,
    offloaded,
)
from tests.support import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:The statistics now rest on")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, torch.zeros(3)], lambda x: {"input": x, "label": 1}])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), normkit.SwitchableNorm1d(3), Transposing(3)], ids=str)
def test_recalibrate_pools_the_variance_between_batches(norm, wrap):
    model = nn.Sequential(nn.Dropout(0.5), copy.deepcopy(norm))
    normkit.accelerate(model)
    batches = [torch.randn(size, 3, 3) + offset for size, offset in ((5, 1000), (9, 1006), (2, 997))]
    with_bad_one = [*batches, batches[0] * torch.nan]
    assert normkit.recalibrate(model, map(wrap, with_bad_one)).changed == ["1"]
    whole = torch.cat(batches).double()
    variance, mean = torch.var_mean(whole, (0, 1 if isinstance(norm, Transposing) else 2), correction=0)
    assert_near(model[1].running_mean, mean)
    assert_near(model[1].running_var, variance)
    assert model[0].training and model[1].momentum == 0.1


def test_recalibrate_tracked_instance_norm():
    norm, x = nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(6, 3, 9) + torch.randn(6, 1, 1) * 5
    normkit.recalibrate(norm, x.split(4))
    assert_near(norm.running_var, x.double().var(2).mean(0))


def test_recalibrate_leaves_frozen_layers_and_survives_errors():
    model, good = network(), torch.randn(4, 3, 2, 2)
    normkit.freeze(model, "1")
    before = copy.deepcopy(model.state_dict())
    for batches, error in (([good, good[:, :2]], RuntimeError), ([], normkit.ArgumentError)):
        with pytest.raises(error):
            normkit.recalibrate(model, batches)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert normkit.recalibrate(model, [good]).changed == ["5"]
    assert torch.equal(model[1].running_mean, before["1.running_mean"])


def test_recalibrate_takes_a_last_batch_of_one():
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    normkit.recalibrate(norm, x.split(2))
    torch.testing.assert_close(norm.running_mean, x.mean(0))


X, MASK, CLASSES = torch.arange(8.0).view(4, 2), torch.tensor([True, True, False, False]), torch.arange(4)


def masking(m, x, mask=None):
    return m.norm(x if mask is None else x[mask])


def wrapped(model):
    return module_with(lambda m, *args, **kwargs: m.inner(*args, **kwargs), inner=model)


WRAPPERS = [lambda model: model, torch.optim.swa_utils.AveragedModel, lambda model: wrapped(wrapped(model))]
CLEAR = {
    "no place for labels": (lambda m, x: m.norm(x), [X, CLASSES], 3),
    "only a switch": (lambda m, x, features=False: m.norm(x), [X, X], 3),
    "labels by name": (lambda m, x, labels=None, mask=None: masking(m, x, mask), [X, CLASSES], 3),
    "required": (lambda m, x, mask: m.norm(x[mask]), [X, MASK, CLASSES], 1),
    "a tuple of arguments": (masking, (X, MASK), 1),
    "a dict": (masking, {"x": X, "mask": MASK, "label": CLASSES, "file": "a.png"}, 1),
    "a named tuple": (
        lambda m, x, scale=None, mask=None: masking(m, x, mask),
        namedtuple("Batch", "x mask")(X, MASK),
        1,
    ),
    "the dict itself": (lambda m, batch, **options: m.norm(batch["image"]), {"image": X}, 3),
    "all of *args": (lambda m, *parts: m.norm(torch.cat(parts)), [X, X + 2], 4),
}
AMBIGUOUS = {
    "a mask": (masking, [X, MASK]),
    "a mask and labels": (masking, (X, MASK, CLASSES)),
    "lengths or labels": (lambda m, x, lengths=None: m.norm(x), (X, CLASSES)),
    "a number by default": (lambda m, x, domain=0: m.norm(x), [X, CLASSES]),
    "keyword only": (lambda m, x, *, mask=None: m.norm(x), (X, MASK)),
    "**kwargs": (lambda m, x, **kwargs: m.norm(x), [X, MASK]),
    "a mask where labels go": (lambda m, x, labels=None, mask=None: m.norm(x), [X, MASK]),
    "another key": (masking, {"x": X, "padding": MASK}),
    "numbers under another key": (masking, {"x": X, "lengths": [2, 2]}),
    "labels for a conditional model": (lambda m, x, y=None: m.norm(x), {"x": X, "label": CLASSES}),
    "no key fits": (lambda m, x: m.norm(x), {"image": X}),
    "the list itself": (lambda m, batch: m.norm(batch[0]), [X, MASK]),
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("forward, batch, mean", CLEAR.values(), ids=CLEAR)
def test_a_batch_with_one_reading(forward, batch, mean, wrap):
    model = wrap(module_with(forward, norm=nn.BatchNorm1d(2)))
    (name,) = normkit.recalibrate(model, [batch]).changed
    assert model.get_submodule(name).running_mean[0] == mean


@pytest.mark.parametrize("wrap", WRAPPERS[:2])
@pytest.mark.parametrize("forward, batch", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_batch_is_refused(forward, batch, wrap):
    with pytest.raises(normkit.ArgumentError, match="inputs="):
        normkit.recalibrate(wrap(module_with(forward, norm=nn.BatchNorm1d(2))), [batch])


@pytest.mark.parametrize("inputs", [lambda batch: batch[:2], lambda batch: {"x": batch[0], "mask": batch[1]}])
def test_inputs_says_how_to_read_a_batch(inputs):
    model = module_with(masking, norm=nn.BatchNorm1d(2))
    normkit.recalibrate(model, [[X, MASK, CLASSES]], inputs=inputs)
    assert model.norm.running_mean.tolist() == [1, 2]


def test_a_stream_of_unknown_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(X)

    normkit.recalibrate(norm := nn.BatchNorm1d(2), torch.utils.data.DataLoader(Stream(), 2))
    assert norm.running_mean.tolist() == [3, 4]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_eval_mode_holds_a_layer_only_inside_a_training_model(wrap):
    model = nn.Sequential(nn.BatchNorm1d(2).eval(), nn.BatchNorm1d(2))
    assert [entry.changed for entry in normkit.recalibrate(wrap(model), [X])] == [False, True]
    assert [entry.changed for entry in normkit.recalibrate(wrap(model.eval()), [X])] == [True, True]


def test_the_buffers_keep_their_memory():
    norm = nn.BatchNorm1d(2, momentum=None).share_memory()
    held = norm.state_dict()
    normkit.recalibrate(norm, [X])
    norm(X + 2)
    assert held["running_mean"].tolist() == [4, 5] and norm.running_mean.is_shared()


def test_statistics_that_overflow_are_not_stored():
    norm = nn.BatchNorm1d(2).half()
    (entry,) = normkit.recalibrate(norm, [X.half() * 1000])
    assert not entry.changed and "overflow float16" in entry.detail and not norm.running_mean.any()


def test_each_channel_of_a_supernet_pools_the_batches_that_used_it():
    norm = Slimmable(3)
    assert "1 channels were not used" in normkit.recalibrate(norm, [X, X[:, :1] + 2]).entries[0].detail
    assert norm.running_mean.tolist() == [4, 4, 0] and norm.running_var.tolist() == [6, 5, 1]


@pytest.mark.parametrize("kind", [Casting, Borrowing])
def test_a_norm_that_casts_or_borrows_its_buffers(kind):
    model = nn.Sequential(kind(2), nn.BatchNorm1d(2))
    first, _ = normkit.recalibrate(model, [X]).changed
    assert model.get_submodule(first).running_var.tolist() == [5, 5] and model[1].running_mean.abs().max() < 1e-6


def test_a_forward_that_differentiates():
    model, x = Forces(), torch.randn(6, 4)
    assert "from 6 values" in normkit.recalibrate(model, [x]).entries[0].detail
    assert_near(model.bn.running_mean, model.linear(x).double().mean(0))


def test_an_offloaded_model():
    model, x = network().eval(), torch.randn(4, 3, 2, 2)
    expected, with_buffers = copy.deepcopy(model), offloaded(copy.deepcopy(model), offload_buffers=True)
    assert normkit.recalibrate(offloaded(model), [x]).changed == normkit.recalibrate(expected, [x]).changed
    torch.testing.assert_close(model(x), expected(x))
    assert all("offloaded" in entry.detail for entry in normkit.recalibrate(with_buffers, [x]))
    with pytest.raises(normkit.ArgumentError, match="meta device"):
        normkit.recalibrate(network().to("meta"), [x])


def test_a_norm_that_picks_rows_of_buffers_with_other_names():
    def forward(m, x, row=0):
        return nn.functional.batch_norm(x, m.means.select(0, row), m.variances[row], training=m.training)

    norm = module_with(forward, means=nn.Buffer(torch.zeros(2, 2)), variances=nn.Buffer(torch.ones(2, 2)))
    normkit.recalibrate(norm, [(X, 0), (X + 1, 1)])
    assert norm.means.tolist() == [[3, 4], [4, 5]]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm, normkit.BatchNorm1d])
def test_padding_stays_out_inside_a_masked_block(kind):
    class Padded(nn.Sequential):
        def forward(self, x, valid):
            with normkit.masked(self, valid):
                return super().forward(x)

    model, x, valid = Padded(kind(3)), torch.randn(2, 3, 6) + 2, torch.arange(6) < torch.tensor([[6], [2]])
    assert normkit.recalibrate(model, [(x * valid[:, None], valid)]).changed == ["0"]
    variance, mean = torch.var_mean(x.mT[valid].double(), 0, correction=0)
    torch.testing.assert_close((model[0].running_mean, model[0].running_var), (mean.float(), variance.float()))


def test_a_norm_that_splits_its_buffers():
    class Halves(nn.BatchNorm1d):
        def forward(self, x):
            halves = zip(x.chunk(2, 1), self.running_mean.chunk(2), self.running_var.split(2), strict=True)
            return torch.cat([nn.functional.batch_norm(*half, training=self.training) for half in halves], 1)

    norm, x = Halves(4), torch.randn(9, 4) * 2 + torch.arange(4)
    assert normkit.recalibrate(norm, [x[:4], x[4:]]).changed == [""]
    assert_near(norm.running_mean, x.double().mean(0))
    assert_near(norm.running_var, x.double().var(0, correction=0))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_norm_is_reported_and_left_as_it_was():
    model = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)), nn.BatchNorm1d(4))
    scripted, plain = normkit.recalibrate(model, [torch.randn(9, 4) + 1])
    assert plain.changed and not scripted.changed and "scripted" in scripted.detail
    assert model[0].training and not model[0].running_mean.any()


def deep(norm=nn.BatchNorm1d):
    return nn.Sequential(*[layer for _ in range(4) for layer in (nn.Conv1d(6, 6, 1), norm(6), nn.Tanh())]).eval()


def varied(count, steps=4):
    return torch.randn(count, 6, steps) * (torch.rand(count, 1, 1) + 0.5) + torch.randn(count, 6, 1)


def in_one_batch(model, x):
    """The layers in float64, each with the statistics of what it gets."""
    x = x.double()
    for layer in copy.deepcopy(model).double():
        if isinstance(layer, (nn.Conv1d, nn.Tanh)):
            x = layer(x)
        else:
            variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
            x = (x - mean) / (variance + 1e-5).sqrt()
    return x


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, normkit.BatchNorm1d, normkit.BatchRenorm])
@pytest.mark.parametrize("count, steps", [(40, 4), (150, 1)])
def test_the_result_does_not_depend_on_the_batch_size(norm, count, steps):
    model, x = deep(norm), varied(count, steps)
    normkit.recalibrate(model, iter(x[x.mean((1, 2)).argsort()].split(1)), show_progress=False)
    expected = in_one_batch(model, x)
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_large_batches_are_read_once():
    model, calls = deep(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    normkit.recalibrate(model, varied(20000).split(5000))
    assert len(calls) == 4


def test_a_long_iterator_that_has_not_settled_is_refused(monkeypatch):
    monkeypatch.setattr("normkit.statistics.batches._MOST_BYTES_KEPT", 2000)
    model = deep()
    with pytest.raises(normkit.ArgumentError, match="only once"):
        normkit.recalibrate(model, iter(varied(40).split(1)))
    assert not model[1].running_mean.any()
    assert "may still be" in str(normkit.recalibrate(model, iter(varied(40).split(1)), sweeps=1))


def test_the_prior_counts_the_old_statistics_as_samples():
    norm, old, new = nn.BatchNorm1d(6), varied(48), varied(2) + 3
    normkit.recalibrate(norm, [old])
    with pytest.warns(UserWarning, match="2 samples alone"):
        normkit.recalibrate(copy.deepcopy(norm), [new])
    normkit.recalibrate(norm, new.split(1), prior=48)
    variance, mean = torch.var_mean(torch.cat([old, new]).double(), (0, 2), correction=0)
    assert_near(norm.running_mean, mean)
    assert_near(norm.running_var, variance)
