"""Compiled code on disk. The cache only ever saves time: what cannot be read is made again, and need not be written."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

from normkit import release

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _folders() -> list[Path]:
    """All are read, and the first that allows it is written."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "normkit")]
    # Beside the package, so that it goes into an image with it. Not inside, where pip would leave an importable folder.
    return [release.PACKAGE.parent / ".normkit-cache", platformdirs.user_cache_path("normkit") / "kernels"]


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(path.name, contents) else None


def _write(path: Path, contents: bytes) -> bool:
    """Other processes see all of the file or none."""
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(path.name, contents) + contents)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """`name` must cover everything that the contents depend on."""
    paths = [folder / f"{name}.nbc" for folder in _folders()]
    for path in paths:
        if (contents := _read(path)) is not None:
            return contents
    contents = make()
    any(_write(path, contents) for path in paths)
    return contents
