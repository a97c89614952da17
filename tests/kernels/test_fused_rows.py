"""The operands of the rowwise norms: y = act(norm(h)·scale + shift + skip)·gate_act(gate)."""

import pytest
import torch

import normkit
from normkit import functional as F
from tests import formulas
from tests.support import assert_matches, assert_near, operators_in, prelu_with


def check(divisor, tensors, device="cpu", **options):
    """Against the formula. With a residual, both results count."""
    h_dtype = torch.promote_types(tensors["x"].dtype, tensors.get("residual", tensors["x"]).dtype)

    def ours(x, prelu=None, **rest):
        rest |= options if prelu is None else {**options, "act": prelu_with(prelu)}
        result = F.layer_norm(x, **rest) if divisor == "std" else F.rms_norm(x, eps=1e-5, **rest)
        return torch.stack(result) if "residual" in rest else result

    def exact(x, **rest):
        rest |= {name: value for name, value in options.items() if name not in ("unit_offset", "out_dtype")}
        if options.get("unit_offset"):
            rest["weight"] = 1 + rest["weight"]
        y, h = formulas.fused_rows(x, divisor, stored=h_dtype if "residual" in rest else None, **rest)
        return torch.stack([y, h]) if "residual" in rest else y

    return assert_matches(ours, exact, tensors, device)


def draw(shape, names, dtype=torch.float32, **shapes):
    """The named operands in the input's shape, the parameters in that of a row, and the others as given."""
    shapes |= {name: shape[-1:] if name in ("weight", "bias") else shape for name in ["x", *names.split()]}
    return {name: torch.randn(size).to(dtype) for name, size in shapes.items()}


def for_each_sample(shape):
    return dict.fromkeys(("branch_scale", "scale", "shift"), (shape[0], *[1] * (len(shape) - 2), shape[-1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gated_residual_and_adaln(careful_device, dtype):
    shape = 3, 7, 45
    check("std", draw(shape, "residual", dtype, **for_each_sample(shape)), careful_device)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 900, 130), (5, 200, 130), (700, 3, 70), (2, 33, 2100), (9, 4, 50, 70)], ids=str)
def test_samples_divided_among_workers(threads, shape, count):
    threads(count)
    check("std", draw(shape, "residual", **for_each_sample(shape)))


@pytest.mark.parametrize(
    "scale, shift",
    [
        ((20,), (2, 3, 5, 20)),
        ((2, 1, 1, 20), (2, 3, 1, 20)),
        ((), (1,)),
        ((1, 3, 1, 20), (5, 20)),
        ((2, 3, 5, 1), (2, 1, 5, 1)),
        ((4, 1, 1, 1, 20), (20,)),
    ],
    ids=str,
)
def test_modulation_of_any_shape(device, scale, shift):
    shape = 2, 3, 5, 20
    check("rms", draw(shape, "weight", scale=scale, shift=shift, branch_scale=shift), device)


def test_gradients_of_broadcast_half_precision_operands_are_rounded_once(careful_device):
    check("rms", draw((4, 60, 20), "", torch.bfloat16, scale=(1, 60, 1), shift=()), careful_device)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("gate_act", ["silu", "sigmoid"])
@pytest.mark.parametrize("width, groups", [(48, 1), (111, 3), (20000, 2)])
def test_gate(device, gate_first, gate_act, width, groups):
    check("rms", draw((5, width), "weight gate"), device, gate_first=gate_first, gate_act=gate_act, groups=groups)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("shape", [(2, 19, 38), (2, 1, 9000)], ids=str)
def test_everything_at_once(careful_device, shape, gate_first):
    tensors = draw(shape, "weight bias residual skip gate", torch.float16, **for_each_sample(shape))
    options = {"act": "gelu", "gate_act": "identity", "gate_first": gate_first, "unit_offset": True, "groups": 2}
    check("rms", tensors, careful_device, **options)


@pytest.mark.parametrize("shape, slopes", [((6, 40), 40), ((2, 6, 40), 1), ((2, 6, 40), 6)], ids=str)
def test_prelu(device, shape, slopes):
    check("std", draw(shape, "weight bias skip", prelu=(slopes,)), device)


@pytest.mark.parametrize("wanted", ["branch_scale", "residual", "gate", "shift"])
def test_only_one_gradient_is_wanted(fused_device, wanted):
    shape = 2, 5, 24
    tensors = draw(shape, "residual gate", **for_each_sample(shape))
    ours = {name: t.to(fused_device, copy=True).requires_grad_(name == wanted) for name, t in tensors.items()}
    exact = {name: t.double().requires_grad_(name == wanted) for name, t in tensors.items()}
    y, _ = F.rms_norm(ours.pop("x"), eps=1e-5, gate_first=True, **ours)
    expected, _ = formulas.fused_rows(exact.pop("x"), "rms", gate_first=True, **exact)
    gradients = (torch.autograd.grad(out.sin().sum(), by[wanted])[0] for out, by in ((y, ours), (expected, exact)))
    assert_near(*gradients, floor=4)


def test_only_the_sum_is_used(fused_device):
    x, residual, gain = (
        torch.randn(size, device=fused_device, requires_grad=True) for size in ((2, 5, 24), (2, 5, 24), (2, 1, 24))
    )
    F.layer_norm(x, residual=residual, branch_scale=gain)[1].sum().backward()
    assert torch.equal(x.grad, gain.expand_as(x)) and (residual.grad == 1).all()
    assert_near(gain.grad, x.double().sum(1, keepdim=True))


def test_dtypes_promote_unless_one_is_given(device):
    x, wide = torch.randn(2, 5, 24, device=device).bfloat16(), torch.randn(2, 1, 24, device=device)
    assert F.rms_norm(x, scale=wide).dtype == torch.float32
    assert F.rms_norm(x, scale=wide[0, 0, 0].double()).dtype == torch.bfloat16
    assert [F.rms_norm(x[..., :1], scale=one).dtype for one in (wide[0, 0, :1], wide[0, 0, 0])] == [wide.dtype, x.dtype]
    y, h = F.rms_norm(x, residual=x.float(), out_dtype=torch.bfloat16)
    assert (y.dtype, h.dtype) == (torch.bfloat16, torch.float32)


VIEWS = {
    "split of qkv": lambda: torch.randn(2, 9, 3, 4, 24)[:, :, 1],
    "transposed heads": lambda: torch.randn(2, 9, 4, 24).transpose(1, 2),
    "both": lambda: torch.randn(2, 9, 3, 4, 24).permute(2, 0, 3, 1, 4)[1],
    "expanded": lambda: torch.randn(2, 1, 4, 24).expand(2, 9, 4, 24),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_rows_are_read_in_place(fused_device, view):
    scale, shift = torch.randn(2, 1, 1, 6 * 24).chunk(6, -1)[1:3]
    tensors = {"x": view(), "gate": view(), "weight": torch.randn(24), "scale": scale, "shift": shift}
    assert check("rms", tensors, fused_device).is_contiguous()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_rows_are_not_copied(view):
    x, dy, modulation = view().requires_grad_(), view(), torch.randn(2, 1, 1, 48).chunk(2, -1)
    weight, gate, scale, shift = (t.requires_grad_() for t in (torch.randn(24), view(), *map(torch.detach, modulation)))

    def step():
        torch.autograd.grad(F.rms_norm(x, weight=weight, gate=gate, scale=scale, shift=shift), (x, scale), dy)

    assert operators_in(step) == set()


def test_more_strided_axes_than_the_kernels_step_along(fused_device):
    x = torch.randn(3, 3, 3, 3, 3, 3, 24)[:2, :2, :2, :2, :2, :2]
    check("rms", {**draw(x.shape, "weight gate", scale=(2, 2, 1, 1, 1, 1, 24), shift=(24,)), "x": x}, fused_device)


@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize("dim", [-1, 1, 0])
def test_l2_norm(device, dim, clamp):
    x = torch.randn(4, 6, 21)
    x.movedim(dim, -1)[0, 0], x.movedim(dim, -1)[1, 1] = 0, 1e-3  # shorter than eps
    assert_matches(
        lambda x, weight: F.l2_norm(x, weight, 0.1, dim=dim, clamp=clamp),
        lambda x, weight: (
            formulas.divided(x, "clamped" if clamp else "length", dim, 0.1).movedim(dim, -1) * weight
        ).movedim(-1, dim),
        {"x": x, "weight": torch.randn(x.shape[dim])},
        device,
    )


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("spread", [1e-20, 1.0, 1e25])
def test_the_clamp_is_that_of_normalize(dim, spread):
    x = torch.randn(2, 6, 21) * spread
    assert_near(normkit.L2Norm(dim=dim, clamp=True)(x), torch.nn.functional.normalize(x.double(), dim=dim))


def test_rms_norms_options():
    norm, x = normkit.RMSNorm(12, 1e-5, bias=True, unit_offset=True, groups=3), torch.randn(5, 12)
    assert not norm.weight.any() and not norm.bias.any() and list(norm.state_dict()) == ["weight", "bias"]
    assert_near(norm(x), formulas.fused_rows(x.double(), "rms", groups=3)[0])
    with pytest.raises(normkit.ArgumentError, match="not divisible into 5 groups"):
        normkit.RMSNorm(12, groups=5)
