import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import normkit
from tests.support import DTYPES

# name, arguments, keywords, input shape
CASES = [
    ("BatchNorm1d", (6,), {}, (5, 6)),
    ("BatchNorm1d", (6,), {"momentum": None, "affine": False}, (5, 6, 7)),
    ("BatchNorm2d", (6,), {"momentum": 0.3, "eps": 1e-3}, (3, 6, 4, 5)),
    ("BatchNorm2d", (6,), {"track_running_stats": False}, (3, 6, 4, 5)),
    ("BatchNorm3d", (6,), {}, (2, 6, 3, 4, 5)),
    ("InstanceNorm1d", (6,), {}, (6, 9)),
    ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, (3, 6, 4, 5)),
    ("InstanceNorm3d", (6,), {"track_running_stats": True}, (6, 3, 4, 5)),
    ("GroupNorm", (2, 6), {}, (3, 6, 4, 5)),
    ("GroupNorm", (3, 6), {"affine": False}, (3, 6, 4)),
    ("LayerNorm", (5,), {"bias": False}, (3, 4, 5)),
    ("LayerNorm", ([4, 5],), {"elementwise_affine": False}, (3, 4, 5)),
    ("RMSNorm", (5,), {}, (3, 4, 5)),
    ("LocalResponseNorm", (4,), {"alpha": 0.5}, (2, 6, 4, 5)),
]
each_case = pytest.mark.parametrize("name, arguments, keywords, shape", CASES, ids=[case[0] for case in CASES])


@each_case
def test_behaves_as_torchs_layer(name, arguments, keywords, shape):
    ours, theirs = (getattr(library, name)(*arguments, **keywords) for library in (normkit, nn))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        x = torch.randn(shape) * 2 + 1
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the signatures are those of torch 2.14")
@pytest.mark.parametrize("name", sorted({case[0] for case in CASES} | {"SyncBatchNorm"}))
def test_constructor_is_torchs(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters.values() for library in (normkit, nn))
    ours = [p for p in ours if not (name == "RMSNorm" and p.name in ("bias", "unit_offset", "groups"))]
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize(
    "name", ["batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm", "local_response_norm"]
)
def test_positional_arguments_are_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(library.functional, name)).parameters.values() for library in (normkit, nn)
    )
    optional = {"normalized_shape": None}  # torch requires it
    expected = [(p.name, optional.get(p.name, p.default)) for p in theirs]
    assert [(p.name, p.default) for p in ours if p.kind == p.POSITIONAL_OR_KEYWORD] == expected


@pytest.mark.parametrize("norm", [normkit.BatchNorm1d(3, bias=False), normkit.GroupNorm(1, 3, bias=False)], ids=str)
def test_without_bias(norm):
    norm.reset_parameters()
    assert [name for name, _ in norm.named_parameters()] == ["weight"]
    assert norm(torch.randn(4, 3, 5)).mean().abs() < 1e-6


@each_case
def test_copies_and_pickles(name, arguments, keywords, shape):
    norm, x = getattr(normkit, name)(*arguments, **keywords), torch.randn(shape)
    norm(x)
    for clone in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert torch.equal(clone.eval()(x), norm.eval()(x))


@each_case
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device(name, arguments, keywords, shape, assign):
    with torch.device("meta"):
        norm = getattr(normkit, name)(*arguments, **keywords)
        assert norm(torch.empty(shape)).shape == shape
    real, x = getattr(normkit, name)(*arguments, **keywords), torch.randn(shape)
    (norm if assign else norm.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert torch.equal(norm(x), real(x))
    torch.testing.assert_close(norm.state_dict(), real.state_dict())


@each_case
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_output_has_the_inputs_dtype(name, arguments, keywords, shape, dtype):
    assert getattr(normkit, name)(*arguments, **keywords).to(dtype)(torch.randn(shape).to(dtype)).dtype == dtype


@pytest.mark.parametrize("case", [case for case in CASES if case[3][0] != 6], ids=lambda case: case[0])
def test_empty_batch(case):
    name, arguments, keywords, shape = case
    norm, x = getattr(normkit, name)(*arguments, **keywords), torch.empty(0, *shape[1:], requires_grad=True)
    norm(x).sum().backward()
    assert x.grad.shape == x.shape and not any(parameter.grad.any() for parameter in norm.parameters())


def test_the_worked_example():
    x = torch.tensor([[0.0, 0, 1, 5], [0, 1, 5, 1], [1, 5, 1, 0], [5, 1, 0, 0]]).view(1, 1, 4, 4)
    norm = normkit.BatchNorm2d(1)
    assert norm(x).unique().tolist() == pytest.approx([-0.8140906, -0.3131118, 1.6908035], abs=2e-7)
    assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx([0.1625, 1.325])
    assert norm.eval()(x).unique().tolist() == pytest.approx([-0.1411704, 0.7275708, 4.2025356], abs=5e-7)


def test_channel_norm_without_a_weight_still_checks_the_channels():
    with pytest.raises(normkit.ArgumentError, match=r"expected 6 channels.*\(2, 5, 3, 6\)"):
        normkit.ChannelNorm(6, affine=False)(torch.randn(2, 5, 3, 6))


@pytest.mark.parametrize(
    "norm", [normkit.GroupNorm(2, 4), normkit.SwitchableNorm2d(4).eval(), normkit.LocalResponseNorm(3)], ids=str
)
def test_per_sample_gradients_of_channels_last_input(norm):
    def loss(x):
        return norm(x).sin().sum()

    samples = torch.randn(3, 2, 5, 6, 4).movedim(-1, 2).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(loss, samples)), samples)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(samples), expected)
