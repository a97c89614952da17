"""Which parts of normkit are off in this process, and why. An upgrade may cost speed, but never a training run."""

import os
import warnings

from normkit import private
from normkit.errors import FallbackWarning
from normkit.private import constant_when_compiled

_CONSEQUENCES = {
    "cpu": "to torch's operators on the CPU",
    "triton": "from Triton to torch's operators",
    "shortcuts": "to its longer way through Python",
    "rules": "to running pooling rules in torch's operators",
    "replay": "to refusing stateful norms inside checkpoints",
    "accelerate": "to the model's own norms",
    "compile": "to compiling without fusing",
    "save_memory": "to keeping all that autograd saves",
}

causes: dict[str, str | None] = {}  # for each part that has been asked for; None while it works
if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("0", ""):  # the user's choice, and so no cause for a warning
    causes["cpu"] = causes["shortcuts"] = "NUMBA_DISABLE_JIT is set"

_reported: set[str] = set()  # the private names that a warning has named


def describe(error: BaseException) -> str:
    """One line. A compiler's message may fill a page."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if type(error) is LookupError else f"{type(error).__name__}: {first_line[:300]}"


def _warn(consequence: str, cause: str) -> None:
    message = f"normkit falls back {consequence}, with the same results. {cause}. `normkit info` tells more."
    warnings.warn(message, FallbackWarning, stacklevel=2)


def turn_off(part: str, error: BaseException) -> None:
    """For the rest of the process. Each cause gets one warning, however many parts it stops."""
    if causes.get(part) is None:
        if (cause := describe(error)) not in causes.values() and not any(name in cause for name in _reported):
            _warn(_CONSEQUENCES[part], f"The cause: {cause}")
        causes[part] = cause


@constant_when_compiled
def why_off(part: str) -> str | None:
    """None if the part works. The first question looks up the private names that it needs."""
    if part not in causes:
        try:
            private.require(part)
        except LookupError as error:
            turn_off(part, error)
    return causes.setdefault(part, None)


@constant_when_compiled
def warn_of_stand_ins() -> None:
    """Of those that no warning has named yet."""
    said = " ".join(filter(None, causes.values()))
    names = [name.replace(":", ".") for name in private.stood_in_for]
    if new := [name for name in names if name not in _reported and name not in said]:
        _warn("to slower code", f"This release of torch has no {', '.join(new)}")
        _reported.update(new)
