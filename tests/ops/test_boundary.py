"""Tensors that are not what they seem, as inputs, gradients and saved tensors: the right result, or a clear error."""

import gc
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import assert_near, interleave, with_gaps


def with_storage_of(size):
    def fault(tensor):
        view = torch.stack([tensor, tensor]).detach()[1]
        view.untyped_storage().resize_(size(view))
        return view

    return fault


FAULTS = {
    "negated view": lambda t: torch._neg_view(-t) if t.is_floating_point() else t,
    "lazy zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "view of a lazy zero": lambda t: torch._efficientzerotensor((2, *t.shape), dtype=t.dtype)[1],
    "freed": with_storage_of(lambda view: 0),
    "shrunk": with_storage_of(lambda view: max(0, 2 * view.nbytes - view.itemsize)),
    "gaps": lambda t: with_gaps(t) if t.is_floating_point() else t,
    "another layout": lambda t: interleave(t),
    "float64": lambda t: t.double() if t.is_floating_point() else t,
    "float32": lambda t: t.float(),
    "shorter": lambda t: t[..., :-1] if t.dim() else t[None],
    "fewer samples": lambda t: t[:-1] if t.dim() else t[None],
    "flat": lambda t: t.flatten(),
    "meta": lambda t: t.to("meta"),
}
ZEROS = "lazy zero", "view of a lazy zero"


def has_memory(tensor):
    return (
        tensor._is_zerotensor()
        or tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    )


def materialized(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor.clone()


# Functions of x and another, both (3, 4, 6), and of a weight for each channel and one for each column.
CALLS = {
    "layer": (lambda x, o, c, w: F.layer_norm(x, 6, w, w), lambda x, o, c, w: formulas.layer_norm(x, w, w)),
    "gated": (
        lambda x, o, c, w: F.rms_norm(x, 6, w, 1e-5, gate=o),
        lambda x, o, c, w: formulas.fused_rows(x, "rms", w, gate=o)[0],
    ),
    "batch": (
        lambda x, o, c, w: F.batch_norm(x, None, None, c, c, True, act="silu", skip=o),
        lambda x, o, c, w: formulas.batch_norm(x, c, c, o, act="silu"),
    ),
    "batch-instance": (
        lambda x, o, c, w: F.batch_instance_norm(x, torch.full((4,), 0.5), weight=c, training=True),
        lambda x, o, c, w: formulas.batch_instance_norm(x, torch.full((4,), 0.5).double(), c),
    ),
    "channel": (lambda x, o, c, w: F.channel_norm(x, c, c), lambda x, o, c, w: formulas.channel_norm(x, c, c)),
    "lrn": (
        lambda x, o, c, w: F.local_response_norm(x, 3, 1.0),
        lambda x, o, c, w: formulas.local_response_norm(x, 3, 1.0),
    ),
}


def leaves():
    torch.manual_seed(0)
    return [torch.randn(size, requires_grad=True) for size in ((3, 4, 6), (3, 4, 6), (4,), (6,))]


def assert_gradients(name, y, tensors, dy):
    found = torch.autograd.grad(y, tensors, dy, materialize_grads=True)
    exact = [tensor.detach().double().requires_grad_() for tensor in leaves()]
    expected = torch.autograd.grad(CALLS[name][1](*exact), exact, materialized(dy).double(), materialize_grads=True)
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, floor=4)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("fault", ["negated view", *ZEROS, "gaps", "freed", "shrunk"])
def test_gradients(fused_device, name, fault):
    if (name == "lrn" and normkit.backends.backend.forced.name == "triton") or fused_device != "cpu":
        pytest.skip("on the CPU, where there is a kernel")
    tensors, dy = leaves(), FAULTS[fault](torch.randn(3, 4, 6))
    y = CALLS[name][0](*tensors)
    if has_memory(dy):
        assert_gradients(name, y, tensors, dy)
    else:
        with pytest.raises(normkit.ArgumentError, match=r"dy .* no memory"):
            y.backward(dy)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(fault=st.sampled_from(sorted(set(FAULTS) - set(ZEROS))), place=st.integers(0, 3))
def test_a_saved_tensor_that_a_hook_changed(name, fault, place):
    tensors, dy = leaves(), torch.randn(3, 4, 6)
    target = tensors[place].data_ptr()
    with torch.autograd.graph.saved_tensors_hooks(
        torch.detach, lambda t: FAULTS[fault](t) if t.data_ptr() == target else t
    ):
        y = CALLS[name][0](*tensors)
    try:
        assert_gradients(name, y, tensors, dy)
    except normkit.ArgumentError:
        assert fault not in ("negated view", "gaps", "another layout")


@pytest.mark.parametrize("name", ["layer", "batch", "channel"])
def test_statistics_are_out_of_a_compressing_hooks_reach(name):
    tensors = [tensor.detach().half().float().requires_grad_() for tensor in leaves()]
    tensors[0].data += 1024  # float16 could not hold the mean of this to a hundredth
    tensors[0].data = tensors[0].data.half().float()
    plain = CALLS[name][0](*tensors)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        compressed = CALLS[name][0](*tensors)
    dy = torch.randn(3, 4, 6)
    assert torch.equal(*[torch.autograd.grad(y, tensors[0], dy)[0] for y in (plain, compressed)])


def test_data_replaced_at_the_same_address():
    x, dy, norm = torch.randn(4, 16, 16, requires_grad=True), torch.randn(4, 16, 16), normkit.RMSNorm(16, 1e-5)
    y, inverse = norm(x), formulas.rms_norm(x.detach().double()) / x.detach()
    x.data = x.data.mT
    assert_near(*torch.autograd.grad(y, norm.weight, dy), (dy * x * inverse).sum((0, 1)), floor=8)


def test_a_gradient_penalty_through_an_l1_loss():
    def penalty_gradient(norm, weight):
        loss = nn.functional.l1_loss(norm(x.to(weight) @ weight.requires_grad_()), x.to(weight))
        return torch.autograd.grad(torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum(), weight)[0]

    x, weight = torch.randn(5, 6), torch.randn(6, 6)
    expected = penalty_gradient(formulas.layer_norm, weight.double())
    assert_near(penalty_gradient(normkit.LayerNorm(6), weight), expected)


@pytest.mark.parametrize("buffer", ["running_mean", "num_batches_tracked"])
def test_freed_running_statistics_are_refused(buffer):
    norm = normkit.BatchNorm1d(4)
    getattr(norm, buffer).untyped_storage().resize_(0)
    with pytest.raises(normkit.ArgumentError, match=f"{buffer} .* no memory"):
        norm(torch.randn(3, 4))
    assert (norm.running_var == 1).all()


def test_the_compiled_call_leaks_no_reference():
    x, weight, short = torch.randn(3, 4, 6, requires_grad=True), torch.randn(6, requires_grad=True), torch.ones(5)
    norm, eps, freed = normkit.BatchNorm1d(4), 1e-5 * 3, FAULTS["freed"](torch.randn(6))
    watched = x, weight, short, freed, eps, norm.running_mean, torch.float32, torch.float64, torch.Tensor, "weight"

    def calls():
        F.layer_norm(x, 6, weight, None, eps, residual=with_gaps(x))[0].sum().backward()
        norm(x, act="relu").sum().backward()
        F.layer_norm(x.detach().as_subclass(torch.Tensor), 6, weight.detach().double().float())
        for bad in (short, freed):
            try:
                F.layer_norm(x, 6, bad, None, eps)
            except normkit.ArgumentError:
                continue

    def state():
        sys._clear_type_cache()  # it holds each new string by which torch looks up an attribute
        gc.collect()
        return [*map(sys.getrefcount, watched), len(gc.get_objects()) // 100], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        calls(), calls()  # the second leaves the layer with a shortcut
        (counts, memory), nones = state(), sys.getrefcount(None)
        for _ in range(300):
            calls()
        later_counts, later_memory = state()
    finally:
        tracemalloc.stop()
    assert later_counts[:-1] == counts[:-1] and later_counts[-1] - counts[-1] <= 1
    assert later_memory - memory < 5_000 and abs(sys.getrefcount(None) - nones) < 150
