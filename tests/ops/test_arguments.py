"""Bad input gives a clear error and changes nothing."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import normkit
from normkit import functional as F
from tests.ops.test_boundary import FAULTS, has_memory, materialized
from tests.support import LAYOUTS

X, THREE = torch.randn(2, 3, 4), torch.ones(3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: F.layer_norm(X, 5), r"\(5,\).*\(2, 3, 4\)"),
        (lambda: F.rms_norm(X, 4, THREE), r"weight must have shape \(4,\).*\(2, 3, 4\), got \(3,\)"),
        (lambda: F.rms_norm(X, 4, residual=X[0]), r"residual must have shape \(2, 3, 4\)"),
        (lambda: F.layer_norm(X.long(), 4), "torch.int64"),
        (lambda: F.layer_norm(X.to_sparse(), 4), "dense"),
        (lambda: F.layer_norm(X, 4, eps=-1.0), "eps"),
        (lambda: F.group_norm(X, 2), "not divisible into 2 groups"),
        (lambda: F.group_norm(X, 0), "num_groups"),
        (lambda: F.group_norm(X, 1, THREE.double()), "weight must have dtype"),
        (lambda: F.group_norm(X, 1, THREE.to("meta")), "device meta"),
        (lambda: F.group_norm(X, 1, act="tanh"), "act must be one of relu"),
        (lambda: F.group_norm(X, 1, mask=torch.ones(2, 4)), "mask must have dtype torch.bool"),
        (lambda: F.group_norm(X, 1, mask=X > 0), r"mask must have shape \(2, 4\)"),
        (lambda: F.batch_norm(X, None, None), "outside training"),
        (lambda: F.batch_norm(X, THREE, None), "together"),
        (lambda: F.batch_norm(X, THREE, THREE, training=True, momentum=None), "num_batches_tracked"),
        (lambda: F.batch_norm(X, THREE[:1].expand(3), THREE, training=True), "expanded"),
        (lambda: normkit.BatchNorm1d(3)(X[:1, :, 0]), "more than 1 value per channel"),
        (lambda: normkit.BatchNorm2d(3)(X), "expected 4D input"),
        (lambda: F.adaptive_instance_norm(X, X[:, :2]), r"\(2, 3, 4\) and the style \(2, 2, 4\)"),
        (lambda: F.adaptive_instance_norm(X, scale=THREE), "both scale and shift"),
        (lambda: normkit.backend("cuda").__enter__(), "unknown backend"),
    ],
)
def test_message_names_the_cause(call, message):
    with pytest.raises(normkit.ArgumentError, match=message):
        call()


def test_freed_storage_is_refused():
    weight = torch.ones(4)
    F.rms_norm(X, 4, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(normkit.ArgumentError, match="no memory"):
        F.rms_norm(X, 4, weight)


def test_a_weight_resized_before_backward_is_refused():
    norm = normkit.LayerNorm(4)
    y = norm(X)
    norm.weight.data = torch.ones(2)
    with pytest.raises(normkit.ArgumentError, match="weight must have shape"):
        y.sum().backward()


@pytest.mark.parametrize("call", [lambda: F.layer_norm(X.double(), 4), lambda: torch.vmap(F.instance_norm)(X[None])])
def test_a_forced_backend_never_falls_back(call):
    with normkit.backend("cpu"), pytest.raises(normkit.BackendError, match="cannot serve"):
        call()


def test_backend_holds_per_thread():
    results = []
    with normkit.backend("cpu"):
        thread = threading.Thread(target=lambda: results.append(F.layer_norm(X.double(), 4)))
        thread.start()
        thread.join()
    assert results[0].dtype == torch.float64


RUNNING = ["running_mean", "running_var", "momentum", "num_batches_tracked", "skipped_updates"]
EPILOGUE = ["eps", "act", "skip", "scale", "shift"]
FUSED = [*EPILOGUE, "mask"]
ARGUMENTS = {
    "layer_norm": ["normalized_shape", "row weight", "row bias", "eps", "residual", "row branch_scale"],
    "rms_norm": ["normalized_shape", "row weight", "eps", "residual", "row gate", "groups"],
    "batch_norm": ["weight", "bias", "training", *RUNNING, *FUSED],
    "sync_batch_norm": ["weight", "bias", "training", *RUNNING, *FUSED],
    "instance_norm": ["weight", "bias", "use_input_stats", *RUNNING, *FUSED],
    "group_norm": ["num_groups", "weight", "bias", *FUSED],
    "switchable_norm": ["mean_weight", "var_weight", "weight", "bias", "training", "correction", *RUNNING, *FUSED],
    "batch_instance_norm": ["gate", "weight", "bias", "training", *RUNNING, *FUSED],
    "adaptive_instance_norm": ["style", "strength", "eps", "act", "skip", "mask"],
    "local_response_norm": ["size", "alpha", "beta", "k"],
    "channel_norm": ["weight", "bias", *EPILOGUE],
    "l2_norm": ["row weight", "eps"],
}
BAD_OPTIONS = [None, -1, 0, 2.5, 7, float("nan"), float("inf"), "relu7", [1], torch.ones(2)]
TENSOR_FAULTS = [
    lambda t: t[..., :-1] if t.dim() else t[None],
    lambda t: t[None],
    lambda t: t.flatten()[:0],
    lambda t: t.double(),
    lambda t: t.int(),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: t.tolist(),
    lambda t: None,
    lambda t: torch.stack([t, t], -1)[..., 0],
    *[
        fault
        for name, fault in FAULTS.items()
        if name in ("negated view", "freed", "shrunk", "lazy zero", "view of a lazy zero")
    ],
]


def good_arguments(name, shape, training):
    channels = shape[1] if len(shape) > 1 else 1
    values = {key: torch.rand(channels) + 0.1 for key in ("weight", "bias", "gate", "running_mean", "running_var")}
    values |= {key: torch.randn(shape) for key in ("input", "skip", "residual", "style", "row gate")}
    values |= {key: torch.randn(shape[:2] + (1,) * (len(shape) - 2)) for key in ("scale", "shift")}
    values |= {key: torch.randn(shape[-1:]) for key in ("row weight", "row bias", "row branch_scale")}
    values |= {
        "mean_weight": torch.randn(3),
        "var_weight": torch.randn(3),
        "mask": torch.rand(shape[:1] + shape[2:]) > 0.2,
    }
    values |= {"num_batches_tracked": torch.tensor(3), "skipped_updates": torch.zeros(2, dtype=torch.int64)}
    values |= {"normalized_shape": shape[-1:], "training": training, "use_input_stats": training, "momentum": 0.2}
    values |= {"eps": 0.01, "act": "relu", "num_groups": 1, "groups": 1, "correction": 0, "strength": 0.5}
    values |= {"size": 2, "alpha": 0.1, "beta": 0.5, "k": 1.0}
    return {key.removeprefix("row "): values[key] for key in ["input", *ARGUMENTS[name]]}


def test_every_function_is_fuzzed():
    assert sorted(ARGUMENTS) == sorted(F.__all__)


@pytest.mark.parametrize("name", ARGUMENTS)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_call_is_right_or_refused(name, data):
    torch.manual_seed(0)
    shape = tuple(data.draw(st.lists(st.sampled_from([3, 2, 17, 1, 5, 0]), min_size=1, max_size=4)))
    arguments = good_arguments(name, shape, data.draw(st.booleans()))
    arguments["input"] = data.draw(st.sampled_from(list(LAYOUTS.values())))(arguments["input"])
    for key in data.draw(
        st.lists(st.sampled_from(sorted(set(arguments) - {"training", "use_input_stats"})), max_size=2, unique=True)
    ):
        if isinstance(arguments[key], torch.Tensor):
            arguments[key] = data.draw(st.sampled_from(TENSOR_FAULTS))(arguments[key])
        else:
            arguments[key] = data.draw(st.sampled_from(BAD_OPTIONS))
    real = {key: t for key, t in arguments.items() if torch.is_tensor(t) and not t.is_meta and not t.is_sparse}
    real = {key: tensor for key, tensor in real.items() if has_memory(tensor)}
    before = {key: materialized(tensor) for key, tensor in real.items()}

    try:
        result = getattr(F, name)(**arguments)
    except (normkit.ArgumentError, TypeError) as error:
        assert isinstance(error, normkit.ArgumentError) or "must be a tensor" in str(error)
        torch.testing.assert_close(real, before, rtol=0, atol=0)
        return
    if "input" in real and arguments.get("eps") != 0 and arguments.get("k") != 0:
        wide = {key: tensor.double() if tensor.is_floating_point() else tensor for key, tensor in before.items()}
        expected = getattr(F, name)(**arguments | wide)
        torch.testing.assert_close((result, real), (expected, wide), check_dtype=False, rtol=1e-5, atol=1e-5)
