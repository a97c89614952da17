"""The parent's side of `worker.py`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from normkit.ops.kinds import Kind

PATIENCE = 60.0  # seconds for one call with its compilation, after which its kernel counts as hung


class Child:
    def __init__(self, device: torch.device) -> None:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # so that it runs the same normkit and torch
        settings = {"PYTHONPATH": paths, "TRITON_INTERPRET": "1" if device.type == "cpu" else "0"}
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "normkit.tuning.worker", str(device), str(PATIENCE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=os.environ | settings,
            start_new_session=True,  # or Ctrl-C would end it too, and pass for a kernel's crash
        )
        self.is_usable = True

    def failure_to_start(self) -> str | None:
        """Waits until it is ready. What is printed before then, as by a start-up file, is skipped."""
        if "{}\n" in iter(self._process.stdout.readline, ""):
            return None
        ending = self._ending()
        return (self._last_words().strip().splitlines() or [ending["detail"]])[-1]

    def send(self, task: str, kind: Kind, sizes: Sequence[int]) -> None:
        with contextlib.suppress(OSError):  # it has died, as its reply will show
            print(json.dumps({"task": task, "kind": kind, "sizes": sizes}), file=self._process.stdin, flush=True)

    def reply(self) -> dict[str, Any]:
        line = self._process.stdout.readline()
        reply = json.loads(line) if line.endswith("\n") else self._ending()
        self.is_usable = reply["outcome"] not in ("crashed", "hung")
        return reply

    def _last_words(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def _ending(self) -> dict[str, Any]:
        status = self._process.wait()
        if "Timeout (" in self._last_words():  # as the watchdog says
            return {"outcome": "hung", "detail": f"one call took over {PATIENCE:g} s"}
        return {"outcome": "crashed", "detail": signal.strsignal(-status) if status < 0 else f"exit status {status}"}

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()


class Children:
    """Several check at once, since compiling takes most of the time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._started = device, list[Child]()
        self.most = 1
        if device.type == "cuda":  # each needs a core, and room for a context and the largest timing
            room = torch.cuda.get_device_properties(device).total_memory // (5 * 2**30)
            self.most = max(1, min(16, os.cpu_count() or 1, room))

    def ready(self, count: int) -> list[Child]:
        """At most so many, and at least one."""
        for child in [child for child in self._started if not child.is_usable]:
            self._drop(child)
        new = [Child(self._device) for _ in range(min(count, self.most) - len(self._started))]
        self._started += new
        for child in new:
            if (failure := child.failure_to_start()) is not None:  # a GPU may admit only one process
                self._drop(child)
                self.most = len(self._started)
                if not self._started:
                    raise OSError(f"cannot start a process on {self._device}: {failure}")
        return self._started[:count]

    def _drop(self, child: Child) -> None:
        self._started.remove(child)
        child.close()

    def close(self) -> None:
        for child in list(self._started):
            self._drop(child)
