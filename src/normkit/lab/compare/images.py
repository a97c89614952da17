"""A set of image files on one scale and one background, so that what tells them apart is kept."""

from pathlib import Path

import numpy as np

from normkit.errors import ArgumentError
from normkit.lab import limits
from normkit.lab.compare.decoding import EIGHT_BIT, SIDE, Picture, check_header, decode
from normkit.lab.names import listed

# From black at 0 to white at 1. The first is used unless it hides an image.
_BACKGROUNDS = {"white": 1.0, "black": 0.0, "grey": 0.5, "dark grey": 0.25, "light grey": 0.75}
_LEAST_CONTRAST = 0.1


def read_images(files: list[Path]) -> tuple[np.ndarray, list[str]]:
    """The images, (N, 3, SIDE, SIDE), and notes on how they were read."""
    limits.at_most("images", len(files), limits.DATA_VALUES // (3 * SIDE * SIDE))
    stacks = [file.name for file in files if check_header(file)]  # a bad file is named before the slow part
    notes = [f"Only the first frame was read of {listed(stacks, 3)}"] if stacks else []
    pictures = [decode(file) for file in files]
    kinds = {picture.kind for picture in pictures}
    if len(kinds) > 1:
        pictures, note = _on_one_scale(pictures, files)
        notes.append(note)
    if any(picture.clear is not None for picture in pictures):
        pictures, note = _on_one_background(pictures, (0, 255) if EIGHT_BIT in kinds else _colour_range(pictures))
        notes.append(note)
    return np.stack([picture.colour for picture in pictures]), notes


def _white_of(kind: str, pictures: list[Picture]) -> int | None:
    """The usual value of white that holds all the images of a kind, if there is one."""
    if kind == EIGHT_BIT:
        return 255
    colours = np.stack([picture.colour for picture in pictures if picture.kind == kind])
    whites = (1, 255, 65535) if kind == "float" else (255, 65535)
    low, high = colours.min(), colours.max()
    # Processing often leaves floats a little outside their range.
    return next((white for white in whites if max(-low, high - white) <= 0.01 * min(white, 255)), None)


def _on_one_scale(pictures: list[Picture], files: list[Path]) -> tuple[list[Picture], str]:
    examples = {picture.kind: file for picture, file in zip(pictures, files, strict=True)}
    whites = {kind: white for kind in examples if (white := _white_of(kind, pictures)) is not None}
    if unbounded := [kind for kind in examples if kind not in whites]:
        if EIGHT_BIT not in examples:
            return pictures, "Integer and float images are mixed, and were taken to be in the same unit"
        raise ArgumentError(
            f"{examples[EIGHT_BIT]} is 8-bit, but {unbounded[0]} images such as {examples[unbounded[0]]} have values "
            "outside 0 to 65535, so they share no scale; save them all in one format"
        )
    scaled = [picture._replace(colour=picture.colour * (255 / whites[picture.kind])) for picture in pictures]
    taken = ", ".join(f"{white} in {kind} images" for kind, white in whites.items())
    return scaled, f"The images differ in depth; white was taken to be {taken}"


def _colour_range(pictures: list[Picture]) -> tuple[float, float]:
    low = min(0.0, *(float(picture.colour.min()) for picture in pictures))
    return low, max(float(picture.colour.max()) for picture in pictures) or low + 1


def _on_one_background(pictures: list[Picture], span: tuple[float, float]) -> tuple[list[Picture], str]:
    low, high = span
    transparent = [(picture.colour, picture.clear / 255) for picture in pictures if picture.clear is not None]

    def contrast(name: str) -> float:
        """That of the faintest image: how far its visible part is from the background, on average."""
        level = low + _BACKGROUNDS[name] * (high - low)
        distances = (
            np.abs(colour - level * (1 - clear)).max(0).sum() / (1 - clear).sum()
            for colour, clear in transparent
            if clear.min() < 1
        )
        return min(distances, default=np.inf) / (high - low)

    name = "white" if contrast("white") >= _LEAST_CONTRAST else max(_BACKGROUNDS, key=contrast)
    level = (low + _BACKGROUNDS[name] * (high - low)) / 255
    laid = [
        picture if picture.clear is None else picture._replace(colour=picture.colour + level * picture.clear)
        for picture in pictures
    ]
    return laid, f"Transparent images, {len(transparent)} of them, were laid on {name}"
