"""The version, and a digest of the source for the caches that must not outlive it."""

import hashlib
from pathlib import Path

VERSION = "0.2.0"
PACKAGE = Path(__file__).parent


def digest(*folders: str) -> str:
    """Changes with the version, and with any edit in these folders of the package."""
    paths = [path for folder in folders for path in sorted((PACKAGE / folder).rglob("*.py"))]
    return hashlib.sha256(b"".join([VERSION.encode(), *map(Path.read_bytes, paths)])).hexdigest()[:16]
