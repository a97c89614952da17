"""Comparing a function, and all its gradients, with a float64 formula."""

import subprocess
import sys

import pytest
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
on_cpu_backends = pytest.mark.usefixtures("cpu_or_native")


def interleave(x):
    """Channels-last, at any rank."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def with_gaps(x):
    """The same values in every second element of a larger buffer."""
    return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0]


LAYOUTS = {"planar": lambda x: x, "interleaved": interleave, "gaps": with_gaps}


def assert_near(actual, exact, what="output", floor=0.0):
    """Within one rounding to the result's dtype, plus a few float32 roundings of its largest value or of `floor`."""
    assert actual.shape == exact.shape, what
    exact = exact.detach().cpu().double()
    size = max(floor, exact.abs().max().item()) if exact.numel() else 0.0
    info = torch.finfo(actual.dtype)
    tolerance = {"rtol": info.eps, "atol": 2e-6 * size + info.smallest_normal * info.eps}
    torch.testing.assert_close(actual.detach().cpu().double(), exact, **tolerance, msg=lambda text: f"{what}: {text}")


def _leaves(tensors, convert):
    return {
        name: convert(tensor).detach().requires_grad_() if tensor.is_floating_point() else convert(tensor)
        for name, tensor in tensors.items()
        if tensor is not None
    }


def _moved(tensor, device):
    """As `to`, but keeping strides that leave gaps."""
    if tensor.device.type == device:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)


def assert_matches(function, formula, tensors, device="cpu", dy_layout=LAYOUTS["planar"]):
    """Calls both on `tensors`, by name. Returns the function's output."""
    ours = _leaves(tensors, lambda tensor: _moved(tensor, device))
    exact = _leaves(tensors, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    y, expected = function(**ours), formula(**exact)
    assert_near(y, expected)

    dy = _moved(dy_layout(torch.randn(y.shape).to(y.dtype)), device)
    before = dy.clone()
    y.backward(dy)
    expected.backward(dy.cpu().double())
    assert torch.equal(dy, before), "backward changed dy"
    for name, tensor in ours.items():
        if tensor.requires_grad:
            # A sum of terms of random sign may cancel; its error follows the size that such sums usually have.
            usual = (y.numel() / tensor.numel()) ** 0.5 if y.numel() else 0.0
            assert_near(tensor.grad, exact[name].grad, f"gradient of {name}", floor=usual)
    return y


def prelu_with(weight):
    """An nn.PReLU whose weight is this very tensor."""
    module = torch.nn.PReLU()
    del module.weight
    module.weight = weight
    return module


def operators_in(call):
    """The names of torch's operators that it runs, but for allocations and views."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    return {name for name in names if not any(word in name for word in ("empty", "detach", "as_strided", "view"))}


def saved_by(call):
    """The result, and the tensors that autograd keeps for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
        return call(), saved


def padding_mask(shape):
    """Random holes, one sample that is all padding, and one whose first positions are."""
    mask = torch.rand(shape[0], *shape[2:]) > 0.3
    mask[-1] = False
    if len(shape) > 2:
        mask[0].view(-1)[: mask[0].numel() // 3] = False
    return mask


def run_python(code, timeout=600, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def enters_engine(call):
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return "run_directly" in names
