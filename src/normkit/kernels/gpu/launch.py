"""Launching a kernel on the device of its tensors."""

from typing import Any

import torch
import triton

from normkit.errors import BackendError
from normkit.kernels.gpu.tuning import ELEMENTS_PER_WARP, MOST_WARPS

_INTERPRETED_PROCESSORS = 1


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        elif device.type == "cpu" and triton.knobs.runtime.interpret:
            self.processors = _INTERPRETED_PROCESSORS
        else:
            raise BackendError(
                f"the triton backend cannot serve tensors on {device}; on the CPU it needs TRITON_INTERPRET=1"
            )

    def launch(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        """The grid has one axis, because the others end at 65,535."""
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                kernel[programs,](*args, **constants)
        else:
            kernel[programs,](*args, **constants)


def warps_for(elements: int) -> int:
    return max(1, min(MOST_WARPS, elements // ELEMENTS_PER_WARP))


def power_of_two(count: int, most: int) -> int:
    """The least power of two that covers `count`, up to `most`."""
    return min(most, 1 << max(0, count - 1).bit_length())
