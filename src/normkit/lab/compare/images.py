"""Reading a folder of class folders."""

from pathlib import Path
from typing import Any

import numpy as np

from normkit.errors import ArgumentError
from normkit.extras import require

SIDE = 32  # images are cropped to a square and resized to this


def visible(folder: Path) -> list[Path]:
    """Without what operating systems and archivers leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _files_below(folder: Path) -> list[Path]:
    return [file for path in visible(folder) for file in (_files_below(path) if path.is_dir() else [path])]


def _read(path: Path) -> Any:
    images, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        with images.open(path) as opened:
            image = operations.exif_transpose(opened)
    except (OSError, ValueError, images.DecompressionBombError) as error:
        raise ArgumentError(f"cannot read the image {path}: {error}") from error
    if image.mode.startswith(("I", "F")):  # a plain conversion would clip these at 255
        values = np.asarray(image, np.float64)
        full = 65535 if image.mode.startswith("I") else 1 if values.max() <= 1 else 255
        image = images.fromarray((values * 255 / full).round().clip(0, 255).astype(np.uint8))
    on_white = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(operations.fit(on_white.convert("RGB"), (SIDE, SIDE))).transpose(2, 0, 1)


def read_classes(folder: Path) -> tuple[Any, Any]:
    """The images, (N, 3, SIDE, SIDE), and their class names. Files with other extensions are left out."""
    images = require("PIL.Image")
    photographic = {"BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP", "AVIF"}
    extensions = {extension for extension, name in images.registered_extensions().items() if name in photographic}
    classes = [path for path in visible(folder) if path.is_dir()]
    files = [
        (file, owner.name) for owner in classes for file in _files_below(owner) if file.suffix.lower() in extensions
    ]
    if not files:
        raise ArgumentError(f"{folder} must hold one folder of images for each class, but no image was found in any")
    return np.stack([_read(file) for file, _ in files]), np.array([name for _, name in files])
