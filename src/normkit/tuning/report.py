"""The table of verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normkit.backends.triton.kinds import Kind
from normkit.backends.triton.tuned import MODES, Setup
from normkit.table import Table, Tabular


def _count(values: int) -> str:
    power = max(0, values.bit_length() - 1) // 10
    return f"{values / 1024**power:.4g}{' KMGT'[power]}".strip()


def _where_faster(verdict: dict[str, Any], mode: str) -> str:
    boxes = verdict["faster"][mode]
    if not boxes:
        return "off"
    sizes, best = {tuple(box[2:]) for box in boxes}, max(map(max, verdict["speedups"][mode]))
    is_everywhere = len(boxes) == 1 and boxes[0][0] < verdict["widths"][0] and boxes[0][1] > verdict["widths"][-1]
    span = f"{_count(min(least for least, _ in sizes))} to {_count(max(most for _, most in sizes))}"
    return f"{span}{'' if is_everywhere else ' for some widths'}, up to {best:.1f}×"


@dataclass(frozen=True, repr=False)
class Tuning(Tabular):
    """What `tune` found. It prints as a table.

    Attributes:
        setup: The GPU and the versions that the verdicts hold for.
        verdicts: For each kind of call: its `outcome`, and the `speedups` or else a `detail`.
        pending: The kinds for which the time did not suffice.
        path: The file that holds the verdicts.
    """

    setup: Setup
    verdicts: dict[Kind, dict[str, Any]]
    pending: list[Kind]
    path: Path

    def table(self) -> Table:
        rows = [
            [
                *kind,
                *[_where_faster(verdict, mode) for mode in MODES],
                ": ".join(filter(None, map(verdict.get, ("outcome", "detail")))),
            ]
            for kind, verdict in self.verdicts.items()
        ]
        used = sum(any(verdict["faster"].values()) for verdict in self.verdicts.values())
        notes = [
            ", ".join(value if name == "gpu" else f"{name} {value}" for name, value in self.setup.items()) + ".",
            f"Triton is on for {used} of {len(rows)} kinds, at the numbers of input values shown.",
            f"The verdicts are in {self.path}.",
        ]
        if self.pending:
            notes.append(f"The time was up with {len(self.pending)} kinds to go. A run without --again continues.")
        return Table(("kind", "dtype", "layout", *MODES, "check"), rows, "\n".join(notes))

    def to_dict(self) -> dict[str, Any]:
        """The setup, the verdicts and the pending kinds as plain data, ready for `json.dumps`."""
        verdicts = [kind._asdict() | verdict for kind, verdict in self.verdicts.items()]
        return {"setup": self.setup, "verdicts": verdicts, "pending": [kind._asdict() for kind in self.pending]}
