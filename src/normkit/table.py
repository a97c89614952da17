"""Tables and progress that read well in a terminal, a pipe and a notebook. Users' text always stays plain text."""

import contextlib
import html
import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_WRAP_AT = 70


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""

    def __str__(self) -> str:
        if not self.rows:
            return self.footer
        # Only prose is wrapped. Names stay on one line, so that they can be searched for.
        lines = [list(self.header)]
        for *cells, last in self.rows:
            first, *rest = [line for part in last.split("\n") for line in _wrap(part)]
            lines += [[*cells, first], *[[""] * len(cells) + [line] for line in rest]]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return f"{text}\n\n{self.footer}" if self.footer else text

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            style = 'style="text-align: left; white-space: pre-line"'
            return "<tr>" + "".join(f"<{tag} {style}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = row("th", self.header) + "".join(row("td", cells) for cells in self.rows) if self.rows else ""
        return f'<table>{body}</table><p style="white-space: pre-line">{html.escape(self.footer)}</p>'


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WRAP_AT, break_long_words=False, break_on_hyphens=False) or [""]


class Tabular:
    """A result that shows as a table."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table().html()


@contextlib.contextmanager
def progress(title: str, total: int | None, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function to call, with a label, as each step begins. It writes to stderr: a bar, or lines in a pipe."""
    steps = itertools.count()
    if not (shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)):

        def print_line(label: str) -> None:
            step = next(steps) + 1
            if shown and (label or step & (step - 1) == 0):  # unlabelled steps: 1, 2, 4, 8, ...
                print(f"{title} [{step}/{total or '?'}] {label}".rstrip(), file=sys.stderr, flush=True)

        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total)
        yield lambda label: bar.update(task, description=f"{title} {label}", completed=next(steps))
