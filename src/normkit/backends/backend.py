"""What a backend declares, and how one with kernels gives way when they cannot be built."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from normkit import fallback, private
from normkit.backends.cache import cache
from normkit.errors import BackendError, FallbackWarning
from normkit.spec.families import FAMILIES, RECORDED, ROWWISE, RULE, Family
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad

Launcher = Callable[[Options, Operands, NeedsGrad], Results | None]


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


forced = _Forced()  # by `normkit.backend`


def decline(*_: object) -> None:
    """A launcher that serves nothing."""


class _Launchers(dict[Family, Launcher]):
    """Each is made when it is first needed."""

    def __init__(self, make: Callable[[Family, bool], Launcher], is_backward: bool) -> None:
        self.make, self.is_backward = make, is_backward

    def __missing__(self, family: Family) -> Launcher:
        return self.setdefault(family, self.make(family, self.is_backward))


class Backend:
    """It names the families, operands and options that it implements, with spaces between them.

    It gets no call with another operand, or with another option that is not at its default.
    """

    implementation: Literal["kernel", "torch", "formula"] = "formula"

    def __init__(self, name: str, *, families: str = "", operands: str = "", options: str = "") -> None:
        self.name = name
        self.forward, self.backward = (_Launchers(self.make_launcher, is_backward) for is_backward in (False, True))
        implemented = {*operands.split(), *options.split()}
        self._lacks = {
            family.name: sorted({*[row.name for row in family.inputs], *[f.name for f in family.fields]} - implemented)
            for family in (*FAMILIES, RULE, RECORDED)
            if family.name in families.split()
        }

    def make_launcher(self, family: Family, is_backward: bool) -> Launcher:
        return decline

    def why_unavailable(self) -> str | None:
        return None

    def why_unsupported(self, family: Family, options: Any, operands: Operands) -> str | None:
        if family.name not in self._lacks:
            return f"the {self.name} backend has no {family.name} kernel"
        for name in self._lacks[family.name]:
            is_set = name in options._fields and getattr(options, name) != options._field_defaults.get(name)
            if is_set or operands.get(name) is not None:
                return f"the {self.name} backend does not implement {name}"
        return None

    def __repr__(self) -> str:
        return self.name


class KernelBackend(Backend):
    """`module` has a `make_launcher(family, is_backward)`. Importing it may need the backend's compiler."""

    implementation = "kernel"

    def __init__(self, name: str, module: str, **declared: str) -> None:
        super().__init__(name, **declared)
        self._module = module
        _kernel_backends[name] = self

    def make_launcher(self, family: Family, is_backward: bool) -> Launcher:
        if fallback.causes.get(self.name) is None and family.name in self._lacks:
            with self.building():
                private.require(self.name)
                launcher = importlib.import_module(self._module).make_launcher(family, is_backward)
                if not self._lacks[family.name]:
                    return launcher
                return lambda *call: None if self.why_unsupported(family, *call[:2]) else launcher(*call)
        return decline

    def why_unavailable(self) -> str | None:
        """The first question loads what all of its kernels need."""
        return _why_unavailable(self.name)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """An error inside ends the block and turns the backend off, or becomes `BackendError` if it was forced."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError, BackendError, FallbackWarning):
            raise
        except Exception as error:  # a compiler beside another release of its own dependencies may raise anything
            if forced.name == self.name:
                cause = fallback.describe(error)
                raise BackendError(f"the {self.name} backend cannot build its kernels: {cause}") from error
            fallback.turn_off(self.name, error)
            if self.name == "cpu":  # the same compiler builds them
                fallback.turn_off("shortcuts", error)
            self.forward.clear()
            self.backward.clear()
            cache.clear()


_kernel_backends: dict[str, KernelBackend] = {}


@private.constant_when_compiled
def _why_unavailable(name: str) -> str | None:
    """By name, so that Dynamo can take the answer for a constant."""
    _kernel_backends[name].forward[ROWWISE]
    return fallback.causes.get(name)
