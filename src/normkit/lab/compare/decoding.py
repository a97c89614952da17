"""One image file as a small square, with its values as they were stored."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab import limits

SIDE = 32  # images are cropped to a square and resized to this
EIGHT_BIT = "8-bit"

_FORMATS = ("BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP", "AVIF")
_ORIENTATION = 0x0112  # the tag, in TIFF and EXIF
_WHITE_IS_ZERO, _GREY_OR_RGB = 0, (0, 1, 2)  # TIFF's photometric interpretations


class Picture(NamedTuple):
    colour: np.ndarray  # (3, SIDE, SIDE), already multiplied by the opacity
    clear: np.ndarray | None  # (SIDE, SIDE): how much of a background shows through, out of 255
    kind: str  # "8-bit", "integer" or "float"


@functools.cache
def formats() -> dict[str, str]:
    """For each extension that is read, the name of its format."""
    return {suffix: name for suffix, name in require("PIL.Image").registered_extensions().items() if name in _FORMATS}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A page of tifffile for a TIFF of more than 8 bits, most kinds of which Pillow cuts down or cannot read."""
    images, tiffs = require("PIL.Image"), require("tifffile")
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            is_tiff = file.read(2) in (b"II", b"MM")
            file.seek(0)
            page = tiffs.TiffFile(file).pages.first if is_tiff else None
            if page is not None and page.dtype not in (np.uint8, np.bool_) and page.photometric in _GREY_OR_RGB:
                yield page
            else:
                yield images.open(file, formats=list(dict.fromkeys(formats().values())))
    except images.DecompressionBombError as error:
        raise ArgumentError(f"too many pixels in {path}: the limit is {limits.PHOTO_PIXELS:,}") from error
    except (ArgumentError, ImportError):
        raise
    except Exception as error:  # each decoder has its own errors
        cause = "it is damaged, or no image" if isinstance(error, images.UnidentifiedImageError) else error
        raise ArgumentError(f"cannot read the image {path}: {cause}") from error


def check_header(path: Path) -> bool:
    """Refuses what is too large or no image. Returns whether the file has several frames."""
    with _opened(path) as image:
        pixels = image.width * image.height if _is_pillows(image) else image.size // min(image.samplesperpixel, 4)
        limits.at_most(f"pixels in {path}", pixels, limits.PHOTO_PIXELS)
        if _is_pillows(image):
            return image.format != "MPO" and getattr(
                image, "is_animated", False
            )  # a camera's further frames are previews
        return image.parent.pages.is_multipage


def _is_pillows(image: Any) -> bool:
    return isinstance(image, require("PIL.Image").Image)


def decode(path: Path) -> Picture:
    with _opened(path) as image:
        if not _is_pillows(image):
            return _from_tiff(image)
        # Pillow keeps only the high byte of 16-bit colour. A PNG's 25th byte is its depth.
        if image.format == "PNG" and (content := path.read_bytes())[24] == 16:
            values = np.atleast_3d(require("imagecodecs").png_decode(content))
            return _from_values(values, values.shape[2] in (2, 4), image.getexif().get(_ORIENTATION, 1))
        if image.mode.startswith(("I", "F")):
            return _from_values(np.atleast_3d(image), False, image.getexif().get(_ORIENTATION, 1))
        return _from_eight_bits(require("PIL.ImageOps").exif_transpose(image).convert("RGBA"))


def _small(image: Any) -> np.ndarray:
    return np.asarray(require("PIL.ImageOps").fit(image, (SIDE, SIDE)))


def _from_eight_bits(image: Any) -> Picture:
    least, most = image.getchannel("A").getextrema()
    if least == 255 or most == 0:  # some programs write an alpha channel and leave it empty
        return Picture(_small(image.convert("RGB")).transpose(2, 0, 1), None, EIGHT_BIT)
    images = require("PIL.Image")
    on_white = _small(images.alpha_composite(images.new("RGBA", image.size, "white"), image).convert("RGB"))
    clear = 255 - _small(image.getchannel("A")).astype(np.float32)
    return Picture(on_white.transpose(2, 0, 1) - clear, clear, EIGHT_BIT)


def _from_tiff(page: Any) -> Picture:
    kinds = require("tifffile").EXTRASAMPLE
    values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -2)  # the channels are in one of two places
    values = values.reshape(*values.shape[:2], -1)
    if page.photometric == _WHITE_IS_ZERO:
        values = -values if values.dtype.kind == "f" else ~values
    has_alpha = any(extra in (kinds.ASSOCALPHA, kinds.UNASSALPHA) for extra in page.extrasamples[-1:])
    return _from_values(values, has_alpha, int(page.tags.valueof(_ORIENTATION, 1)))


def _from_values(values: np.ndarray, has_alpha: bool, orientation: int) -> Picture:
    """`values` is (H, W, channels)."""
    planes, is_float = list(values.transpose(2, 0, 1)), values.dtype.kind == "f"
    alpha = planes.pop() if has_alpha else None
    if len(planes) not in (1, 3) or values.dtype.kind not in "iuf":
        raise ValueError(f"it has {len(planes)} channels of {values.dtype}; put such data in an .npz")
    if is_float and not (np.abs(values) < np.float64(3.4e38)).all():  # float32's limit marks missing data too
        raise ValueError("it has missing or infinite values; fill them in")
    clear = None
    if alpha is not None and alpha.any():
        opacity = (alpha / (max(alpha.max(), 1) if is_float else np.iinfo(values.dtype).max)).clip(0, 1)
        planes = [plane * opacity for plane in planes]
        clear = 255 * (1 - _small_plane(opacity, orientation)) if opacity.min() < 1 else None
    colour = np.stack([_small_plane(plane, orientation) for plane in planes])
    return Picture(np.broadcast_to(colour, (3, SIDE, SIDE)), clear, "float" if is_float else "integer")


def _small_plane(plane: np.ndarray, orientation: int) -> np.ndarray:
    # Pillow resizes in float32, which loses a small signal on a large offset.
    low, span = float(plane.min()), float(plane.max()) - float(plane.min())
    image = require("PIL.Image").fromarray(((plane - np.float64(low)) / (span or 1)).astype(np.float32))
    image.getexif()[_ORIENTATION] = orientation
    return _small(require("PIL.ImageOps").exif_transpose(image)).clip(0, 1).astype(np.float64) * span + low
