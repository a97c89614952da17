"""Optional dependencies, imported on first use."""

import importlib
from pathlib import Path
from typing import Any


def require(module: str, extra: str = "lab") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f'pip install ".[{extra}]"'
        raise ImportError(f"{module.split('.')[0]} is not installed; in normkit's folder, run: {command}") from error


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure that needs no display and touches no global state."""
    return require("matplotlib.figure").Figure(figsize=(width, height), dpi=110, layout="constrained")


def saved(figure: Any, path: str | Path | None) -> Any:
    if path is not None:
        figure.savefig(path)
    return figure
