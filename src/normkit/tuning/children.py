"""The parent's side of `worker.py`."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from normkit.backends.triton.kinds import Kind

PATIENCE = 60.0  # seconds for one call with its compilation, after which its kernel counts as hung
REPLY_MARK = "normkit replies: "  # a start-up file may print too

Reply = dict[str, Any]


class TimeIsUp(Exception):
    pass


def room_for_children(free_bytes: int) -> int:
    """Each needs a core, and 5 GiB of the GPU for its context and the formula."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(16, cores, free_bytes // (5 * 2**30)))


class Child:
    """It puts each of its replies on a queue: first that it is ready, and last how it ended."""

    def __init__(self, device: torch.device, replies: "queue.SimpleQueue[tuple[Child, Reply]]") -> None:
        settings = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # so that it runs the same normkit and torch
            "TRITON_INTERPRET": "1" if device.type == "cpu" else "0",
            "TRITON_STORE_BINARY_ONLY": "1",  # the other stages would double the cache of thousands of variants
        }
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "normkit.tuning.worker", str(device), str(PATIENCE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            errors="replace",
            env=os.environ | settings,
            start_new_session=True,  # or Ctrl-C would end it too, and pass for a kernel's crash
        )
        self.is_ready, self._replies = False, replies
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self._process.stdout:
            if REPLY_MARK in line and line.endswith("\n"):
                self._replies.put((self, json.loads(line.partition(REPLY_MARK)[2])))
        self._replies.put((self, self._ending()))

    def send(self, task: str, kind: Kind, sizes: Sequence[int]) -> None:
        with contextlib.suppress(OSError):  # it has died, as its reply will show
            print(json.dumps({"task": task, "kind": kind, "sizes": sizes}), file=self._process.stdin, flush=True)

    def _last_words(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def _ending(self) -> Reply:
        status = self._process.wait()
        if "Timeout (" in self._last_words():  # as the watchdog says
            return {"outcome": "hung", "detail": f"one call took over {PATIENCE:g} s"}
        return {"outcome": "crashed", "detail": signal.strsignal(-status) if status < 0 else f"exit status {status}"}

    def why_not_ready(self, ending: Reply) -> str:
        """The first error that it names: a C compiler's comes before Python's, and CUDA's before its advice."""
        lines = [line for line in self._last_words().splitlines() if line[:1].strip()]
        errors = [line for line in lines if "error: " in line.lower()]
        return (errors or lines[-1:] * (ending["outcome"] != "hung") or [ending["detail"]])[0]

    def close(self) -> None:
        self._process.kill()
        self._listener.join()
        for file in self._process.stdin, self._process.stdout, self._errors:
            with contextlib.suppress(OSError):
                file.close()


class Children:
    """Each wait for them raises `TimeIsUp` at the deadline."""

    def __init__(self, device: torch.device, sizes: Sequence[int], deadline: float) -> None:
        self._device, self._sizes, self._deadline = device, sizes, deadline
        self._started: list[Child] = []
        self._replies: queue.SimpleQueue[tuple[Child, Reply]] = queue.SimpleQueue()
        self._most = 0

    def most(self) -> int:
        """How many may work at once. The first one tells how much of the GPU is free, so that this process need not
        open it."""
        if self._most == 0:
            self._started.append(Child(self._device, self._replies))
            self._most = room_for_children(self._next_reply()[1]["free"])
        return self._most

    def ask(self, task: str, kinds: Sequence[Kind]) -> dict[Kind, Reply]:
        """Each child takes the next kind when it is free. On return, all of them rest."""
        waiting, busy, found = list(kinds), dict[Child, Kind](), {}
        while waiting or busy or not all(child.is_ready for child in self._started):
            while len(self._started) < min(self.most(), len(waiting) + len(busy)):
                self._started.append(Child(self._device, self._replies))
            for child in self._started:
                if waiting and child.is_ready and child not in busy:
                    busy[child] = waiting.pop(0)
                    child.send(task, busy[child], self._sizes)
            child, reply = self._next_reply()
            if child in busy:
                found[busy.pop(child)] = reply
        return found

    def _next_reply(self) -> tuple[Child, Reply]:
        try:
            child, reply = self._replies.get(timeout=max(0, self._deadline - time.monotonic()))
        except queue.Empty:
            raise TimeIsUp from None
        if reply["outcome"] == "ready":
            child.is_ready = True
        elif reply["outcome"] in ("crashed", "hung") and child in self._started:
            if not child.is_ready:  # a GPU may admit only one process
                self._most = len(self._started) - 1
                if self._most == 0:
                    raise OSError(f"cannot start Triton in a process on {self._device}: {child.why_not_ready(reply)}")
            self._started.remove(child)
            child.close()
        return child, reply

    def close(self) -> None:
        for child in self._started:
            child.close()
