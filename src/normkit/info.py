"""`normkit info`: what normkit runs on here, and why anything does not run."""

import dataclasses
import importlib.metadata
import platform
import sys
import warnings
from typing import Any

import torch

from normkit import fallback, functional, private
from normkit.backends.triton import tuned
from normkit.errors import BackendError, FallbackWarning
from normkit.ops.select import BACKENDS, backend
from normkit.release import VERSION
from normkit.table import Table, Tabular

_PACKAGES = "torch", "numba", "llvmlite", "numpy", "triton"
_TOOLS = "shortcuts", "rules", "accelerate", "save_memory", "compile"
_VECTOR_FEATURES = "avx", "fma", "f16c", "neon", "sve", "bf16", "fullfp16"  # how their names begin


@dataclasses.dataclass(frozen=True, repr=False)
class Info(Tabular):
    versions: dict[str, str]
    processor: str
    features: list[str]
    backends: dict[str, str | None]  # None if it is available, or else the reason
    tools: dict[str, str | None]
    notes: list[str]

    def table(self) -> Table:
        rows = [[name, version] for name, version in self.versions.items()]
        rows += [["processor", self.processor], ["features", " ".join(self.features)]]
        for label, parts in (("{} backend", self.backends), ("{}", self.tools)):
            rows += [
                [label.format(name), f"not available: {why}" if why else "available"] for name, why in parts.items()
            ]
        return Table(["part", "state"], rows, "\n".join(self.notes))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _features() -> list[str]:
    """Those that the kernels are compiled for."""
    try:
        from llvmlite import binding

        found = binding.get_host_cpu_features()
    except Exception:  # the backend's row names the cause
        return [torch.backends.cpu.get_cpu_capability().lower()]
    return sorted(name for name, is_there in found.items() if is_there and name.startswith(_VECTOR_FEATURES))


def _why_unavailable(name: str) -> str | None:
    """By a call, forward and backward, which compiles two kernels the first time."""
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    if name == "triton" and device == "cpu" and not tuned.is_interpreted(torch.device(device)):
        return "torch sees no CUDA or ROCm GPU"
    try:
        with backend(name):
            functional.layer_norm(torch.ones(2, 8, device=device, requires_grad=True)).sum().backward()
    except BackendError as error:
        return str(error).partition(": ")[2]
    return None


def info() -> Info:
    versions = {"normkit": VERSION, "python": f"{platform.python_version()} on {sys.platform}"}
    versions |= {package: _version(package) for package in _PACKAGES}
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        backends = {name: _why_unavailable(name) for name in BACKENDS}
        tools = {name: fallback.why_off(name) for name in _TOOLS}
    tools["shortcuts"] = tools["shortcuts"] or backends["cpu"]  # the same compiler builds them
    notes = [f"Slower code stands in for {name.replace(':', '.')}." for name in private.stood_in_for]
    notes += [tuned.advice(torch.device("cuda", 0))] if torch.cuda.is_available() else []
    return Info(versions, platform.machine(), _features(), backends, tools, notes)
