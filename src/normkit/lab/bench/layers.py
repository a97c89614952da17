"""Timing layers against eager, torch.compile and the floor."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normkit.lab.bench.cases import Case
from normkit.lab.bench.operands import Operands, draw_all
from normkit.lab.bench.peers import Contestant, with_normkit, with_torch
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.ops.select import backend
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


def _floor(case: Case, operands: Operands) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Elementwise operators that read each input and write each output once: forward, and with backward."""
    x, dy, dh = operands.x.detach(), operands.gradients[0], operands.gradients[-1]
    large = [tensor.detach() for tensor in operands.others.values() if tensor.shape == x.shape]
    other, has_sum = large[0] if large else None, "residual" in case.parts

    def forward() -> Any:
        return x * 2 if other is None else (x * 2, other * 2) if has_sum else x + other

    def both() -> Any:
        outputs = forward()
        if other is None:
            return outputs, x + dy
        return outputs, torch.addcmul(x, dy, dh) if has_sum else (x + dy, other * 2)

    return forward, both


def _step(
    contestant: Contestant, parameters: Sequence[Tensor], operands: Operands, backward: bool
) -> Callable[[], Any]:
    x, others, gradients = operands
    if not backward:
        return lambda: contestant(x, others)
    leaves = [tensor for tensor in (x, *others.values(), *parameters) if tensor.requires_grad]

    def both() -> Any:
        outputs = contestant(x, others)
        return outputs, torch.autograd.grad(outputs, leaves, gradients)

    return both


def _in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    if len(calls) == 1:
        return calls[0]
    cycle = itertools.cycle(calls)
    return lambda: next(cycle)()


def _agree(ours: Any, exact: Any, tolerance: float) -> bool:
    if isinstance(ours, Tensor):
        return bool(
            (ours.detach().to(exact.device) - exact.detach()).norm()
            <= tolerance * exact.detach().norm() + 1e-6 * ours.numel()
        )
    return all(_agree(*pair, tolerance) for pair in zip(ours, exact, strict=True))


def contestants(
    case: Case, dtype: torch.dtype, channels_last: bool, backward: bool, device: torch.device, compiled: bool = False
) -> tuple[dict[str, Callable[[], Any]], Callable[[], tuple[Any, Any]]]:
    """The calls to time, and one that gives normkit's results and the exact ones."""
    drawn = draw_all(case, dtype, channels_last, device)
    ours, (eager, parameters) = with_normkit(case, dtype, device), with_torch(case, dtype, device)
    entrants = {"normkit": ours, "eager": (eager, parameters)}
    if compiled:
        torch.compiler.reset()
        entrants["compile"] = torch.compile(eager, dynamic=case.varies), parameters
    calls = {name: _in_turn([_step(*entrant, one, backward) for one in drawn]) for name, entrant in entrants.items()}
    calls["floor"] = _in_turn([_floor(case, one)[backward] for one in drawn])
    if "mask" in case.parts:
        others = {name: tensor for name, tensor in drawn[0].others.items() if name != "mask"}
        calls["unmasked"] = _step(*with_normkit(case, dtype, device), drawn[0]._replace(others=others), backward)

    def results() -> tuple[Any, Any]:
        where = torch.device("cpu") if device.type == "mps" else device  # Apple's GPU has no float64
        exact = _step(*with_torch(case, torch.float64, where), drawn[0].in_float64(where), backward)
        return _step(*ours, drawn[0], backward)(), exact()

    return calls, results


def bench_layers(
    sets: Mapping[str, Sequence[Case]],
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    device: str = "cpu",
    compiled: bool = True,
    seconds: float = 1.0,
    so_far: Callable[[LayerTimings], object] = lambda _: None,
) -> LayerTimings:
    """Each case in each dtype and layout, forward and forward+backward, in training mode, for `seconds` each."""
    where = torch.device(device)
    pin_allocator()
    runs = [
        (name, case, dtype, channels_last, backward)
        for name, cases in sets.items()
        for case in cases
        for dtype in dtypes
        for channels_last in ([False, True] if len(case.shape) > 3 and not case.is_rowwise else [False])
        for backward in (False, True)
    ]
    timings = []
    with progress("bench", len(runs)) as begin:
        for name, case, dtype, channels_last, backward in runs:
            labels = str(dtype).removeprefix("torch."), "channels-last" if channels_last else "contiguous"
            begin(f"{case.name} {case.shape} {' '.join(labels)} {'fwd+bwd' if backward else 'fwd'}")
            calls, results = contestants(case, dtype, channels_last, backward, where, compiled)
            on_triton = where.type == "cuda" and case.method != "lrn"
            with backend("triton" if on_triton else "auto"), torch.set_grad_enabled(backward):
                agrees = _agree(*results(), _TOLERANCE[dtype])
                times = median_times(calls, where, seconds)
            timings.append(Timing(name, case.name, case.shape, *labels, backward, times, agrees))
            so_far(LayerTimings(hardware(where), timings))
    return LayerTimings(hardware(where), timings)
