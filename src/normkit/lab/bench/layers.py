"""Timing layers against eager, torch.compile and the floor."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normkit.lab.bench.cases import ACROSS, ROWWISE, Case
from normkit.lab.bench.peers import Contestant, with_normkit, with_torch
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.ops.backend import backend
from normkit.spec.layout import in_layout
from normkit.table import Table, Tabular, progress

# Root-mean-square difference from eager in float64, relative to the result's own size.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Timing:
    set: str
    layer: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    backward: bool
    seconds: dict[str, float]  # normkit, eager, floor, compile unless left out, and unmasked for a masked case
    agrees: bool

    def speedup(self, *peers: str) -> float:
        """Over the best of `peers`."""
        return min(self.seconds[peer] for peer in peers if peer in self.seconds) / self.seconds["normkit"]


@dataclass(frozen=True, repr=False)
class LayerTimings(Tabular):
    hardware: str
    timings: list[Timing]

    def table(self) -> Table:
        header = [
            "layer",
            "shape",
            "dtype",
            "layout",
            "pass",
            "normkit",
            "vs eager",
            "vs compile",
            "÷ floor",
            "bandwidth",
        ]
        rows = [
            [
                t.layer,
                "×".join(map(str, t.shape)),
                t.dtype,
                t.layout,
                "fwd+bwd" if t.backward else "fwd",
                f"{t.seconds['normkit'] * 1e6:,.1f} µs",
                f"{t.speedup('eager'):.2f}×",
                f"{t.speedup('compile'):.2f}×" if "compile" in t.seconds else "",
                f"{1 / t.speedup('floor'):.2f}",
                f"{t.speedup('floor'):.0%}" + ("" if t.agrees else "  RESULTS DIFFER"),
            ]
            for t in self.timings
        ]
        lines = []
        for name, group in itertools.groupby(self.timings, lambda timing: timing.set):
            timings = list(group)
            eager, floor, best = (
                [t.speedup(*p) for t in timings] for p in (["eager"], ["floor"], ["eager", "compile"])
            )
            mean = statistics.geometric_mean
            peer = (
                f", {mean(best):.2f}× the better peer (worst {min(best):.2f}×)"
                if "compile" in timings[0].seconds
                else ""
            )
            lines.append(
                f"{name}: {mean(eager):.2f}× eager (worst {min(eager):.2f}×){peer}, {1 / mean(floor):.2f}× the floor"
            )
        costs = [1 / timing.speedup("unmasked") for timing in self.timings if "unmasked" in timing.seconds]
        if costs:
            lines.append(
                f"A mask costs {statistics.geometric_mean(costs):.2f} of the time without (worst {max(costs):.2f})"
            )
        note = f"Geometric means on {self.hardware}. Bandwidth is the share of the floor's."
        return Table(header, rows, "\n".join([*lines, note]))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _floor(case: Case, inputs: Sequence[Any], dy: Tensor | None, dh: Tensor) -> Callable[[], None]:
    """Elementwise operators that read each input and write each output once."""
    x, addend, _, style = (None if tensor is None else tensor.detach() for tensor in inputs)
    other = style if addend is None else addend
    assert x is not None

    def forward() -> Any:
        return x * 2 if other is None else (x * 2, other * 2) if case.method in ROWWISE else x + other

    def both() -> Any:
        assert dy is not None
        outputs = forward()
        if other is None:
            return outputs, x + dy
        return outputs, torch.addcmul(x, dy, dh) if case.method in ROWWISE else (x + dy, other * 2)

    return forward if dy is None else both


def _step(
    contestant: Contestant, parameters: Sequence[Tensor], inputs: Sequence[Any], gradients: Sequence[Tensor] | None
) -> Callable[[], Any]:
    if gradients is None:
        return lambda: contestant(*inputs)
    leaves = [tensor for tensor in (*inputs, *parameters) if tensor is not None and tensor.requires_grad]

    def both() -> Any:
        outputs = contestant(*inputs)
        return outputs, torch.autograd.grad(outputs, leaves, gradients)

    return both


def _agree(ours: Any, exact: Any, tolerance: float) -> bool:
    if isinstance(ours, Tensor):
        return bool((ours.detach() - exact.detach()).norm() <= tolerance * exact.detach().norm() + 1e-6 * ours.numel())
    return all(_agree(*pair, tolerance) for pair in zip(ours, exact, strict=True))


def contestants(
    case: Case, dtype: torch.dtype, channels_last: bool, backward: bool, device: torch.device, compiled: bool = False
) -> tuple[dict[str, Callable[[], Any]], Callable[[], Any]]:
    """The calls to time, and one that gives the exact results."""
    generator = torch.Generator(device).manual_seed(0)

    def draw() -> Tensor:
        return in_layout(torch.randn(case.shape, generator=generator, device=device).to(dtype), channels_last)

    mask = None
    if case.masked:  # each sample is padded from a length of its own
        lengths = torch.linspace(0.5, 1, case.shape[0], device=device) * case.shape[-1]
        valid = torch.arange(case.shape[-1], device=device) < lengths.view(-1, *[1] * (len(case.shape) - 2))
        mask = valid.expand(case.shape[0], *case.shape[2:]).contiguous()
    x, addend, style = (draw().requires_grad_() if used else None for used in (True, case.adds, case.method == "adain"))
    inputs, dy = (x, addend, mask, style), draw()
    dh = draw() if case.adds and case.method in ROWWISE else None
    gradients = None if not backward else [dy] if dh is None else [dy, dh]

    eager, parameters = with_torch(case, dtype, device)
    calls = {
        "normkit": _step(*with_normkit(case, dtype, device), inputs, gradients),
        "eager": _step(eager, parameters, inputs, gradients),
        "floor": _floor(case, inputs, dy if backward else None, dy if dh is None else dh),
    }
    if case.masked:
        calls["unmasked"] = _step(*with_normkit(case, dtype, device), (x, addend, None, style), gradients)
    if compiled:
        torch.compiler.reset()
        calls["compile"] = _step(torch.compile(eager, dynamic=False), parameters, inputs, gradients)

    def exactly(tensor: Tensor | None) -> Tensor | None:
        return (
            tensor.detach().double().contiguous().requires_grad_()
            if tensor is not None and tensor is not mask
            else tensor
        )

    def exact() -> Any:
        wide = [*map(exactly, inputs)], gradients and [gradient.double().contiguous() for gradient in gradients]
        return _step(*with_torch(case, torch.float64, device), *wide)()

    return calls, exact


def bench_layers(
    sets: Mapping[str, Sequence[Case]],
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    device: str = "cpu",
    compiled: bool = True,
    seconds: float = 1.0,
) -> LayerTimings:
    """Each case in each dtype and layout, forward and forward+backward, in training mode, for `seconds` each."""
    where = torch.device(device)
    pin_allocator()
    runs = [
        (name, case, dtype, channels_last, backward)
        for name, cases in sets.items()
        for case in cases
        for dtype in dtypes
        for channels_last in ([False, True] if len(case.shape) > 3 and case.method not in ROWWISE else [False])
        for backward in (False, True)
    ]
    timings = []
    with progress("bench", len(runs)) as begin:
        for name, case, dtype, channels_last, backward in runs:
            labels = str(dtype).removeprefix("torch."), "channels-last" if channels_last else "contiguous"
            begin(f"{case.name} {case.shape} {' '.join(labels)} {'fwd+bwd' if backward else 'fwd'}")
            calls, exact = contestants(case, dtype, channels_last, backward, where, compiled)
            on_triton = where.type == "cuda" and case.method not in ACROSS
            with backend("triton" if on_triton else "auto"), torch.set_grad_enabled(backward):
                agrees = _agree(calls["normkit"](), exact(), _TOLERANCE[dtype])
                times = median_times(calls, where, seconds)
            timings.append(Timing(name, case.name, case.shape, *labels, backward, times, agrees))
    return LayerTimings(hardware(where), timings)
