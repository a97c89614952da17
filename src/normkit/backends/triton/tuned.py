"""What `tune` found: the calls for which Triton was right and faster than torch's operators on this machine.

There is one file for each setup. A process reads it once, and takes a missing, stale or damaged one for no verdicts.
"""

import contextlib
import ctypes
import hashlib
import importlib
import json
import os
import platform
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from normkit import release
from normkit.backends.cache import cache
from normkit.backends.triton.kinds import kind_of, width_of
from normkit.private import constant_when_compiled
from normkit.spec.families import Family
from normkit.spec.operands import Operands
from normkit.spec.options import Options
from normkit.spec.shapes import input_of

MODES = "inference", "training"

Setup = dict[str, str]
Verdicts = dict[str, dict[str, Any]]  # by the key of a kind
Box = tuple[int, int, int, int]  # the least and the greatest width, and likewise the size


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def _driver() -> str:
    for module in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            return Path(f"/sys/module/{module}/version").read_text().strip()
    for library in ("libcuda.so.1", "nvcuda.dll"):  # on Windows, and in its Linux
        with contextlib.suppress(OSError):
            ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
            return f"CUDA {version.value}"
    return platform.release()  # the driver came with the kernel


def _gpu(device: torch.device) -> str:
    if device.type == "cpu":
        return "Triton's interpreter"
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.multi_processor_count} multiprocessors"


def setup_of(device: torch.device) -> Setup:
    """Everything that a verdict depends on."""
    return {
        "gpu": _gpu(device),
        "driver": _driver(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
        "normkit": f"{release.VERSION} {release.digest('spec', 'reference', 'backends', 'ops', 'tuning')}",
    }


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def _folder() -> Path:
    return platformdirs.user_cache_path("normkit") / "verdicts"


def path_for(setup: Setup) -> Path:
    return _folder() / f"{_digest(setup)}.json"


def contents(setup: Setup, verdicts: Verdicts) -> dict[str, Any]:
    """What the file holds."""
    return {"setup": setup, "verdicts": verdicts, "checksum": _digest([setup, verdicts])}


def read(setup: Setup) -> Verdicts:
    try:
        stored = json.loads(path_for(setup).read_bytes())
        return stored["verdicts"] if stored == contents(setup, stored["verdicts"]) else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


class _Known:
    def __init__(self, device: torch.device) -> None:
        can_have_any = (device.type == "cuda" and torch.cuda.is_available()) or is_interpreted(device)
        self.verdicts: Verdicts = {}
        with contextlib.suppress(Exception):  # a Triton that cannot be imported has no results
            if can_have_any and os.path.isdir(_folder()):  # until then, Triton need not even be imported
                self.verdicts = read(setup_of(device))
        faster = [verdict["faster"][mode] for verdict in self.verdicts.values() for mode in MODES]
        self.least_size = min((box[2] for boxes in faster for box in boxes), default=torch.inf)


class _ByDevice(dict[torch.device, _Known]):
    def __missing__(self, device: torch.device) -> _Known:
        return self.setdefault(device, _Known(device))


known = _ByDevice()


def read_again() -> None:
    """For when the file has changed."""
    known.clear()
    cache.clear()


def may_be_faster(x: Tensor) -> bool:
    """Whether Triton was faster for any kind of call on so few values."""
    return x.numel() >= known[x.device].least_size


@constant_when_compiled
def has_any_faster(device: torch.device) -> bool:
    return known[device].least_size < torch.inf


@constant_when_compiled
def _boxes(device: torch.device, key: str, mode: str) -> tuple[Box, ...]:
    verdict = known[device].verdicts.get(key)
    return () if verdict is None else tuple(map(tuple, verdict["faster"][mode]))


def why_not_faster(family: Family, options: Options, operands: Operands) -> str | None:
    """None if it is. In compiled code, symbolic sizes are guarded only at the edges of the boxes."""
    x = input_of(operands)
    if not has_any_faster(x.device):
        return "`normkit tune` has found no kernel faster than torch's operators on this device"
    if (kind := kind_of(family, options, operands)) is None:
        return "torch's operators serve this kind of call off the CPU"
    is_training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands.values())
    width, size = width_of(family, options, x), x.numel()
    for least_width, most_width, least_size, most_size in _boxes(x.device, kind.key(), MODES[int(is_training)]):
        if least_width <= width <= most_width and least_size <= size <= most_size:
            return None
    return _why_off(x.device, kind.key(), f"--kinds {kind.name} --dtypes {kind.dtype}")


@constant_when_compiled
def _why_off(device: torch.device, key: str, flags: str) -> str:
    verdict = known[device].verdicts.get(key)
    if verdict is None:
        return f"its kernel has not been checked here; run `normkit tune {flags}`"
    if verdict["outcome"] != "right":
        return f"`normkit tune` turned its kernel off: {verdict['outcome']}"
    return "`normkit tune` did not find its kernel faster at this size"


def advice(device: torch.device) -> str:
    """For a report on a model that is off the CPU."""
    if device.type != "cuda" and not is_interpreted(device):
        return f"On the {device.type} device, torch's operators run."
    if not known[device].verdicts:
        return (
            "No kernel has been checked on this GPU, so torch's operators run. `normkit tune` turns on the faster ones."
        )
    return "On this GPU, the kernels run only for the kinds and sizes of call that `normkit tune` found faster."
