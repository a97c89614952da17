"""Folders of images, as they are really laid out and saved."""

import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import normkit
from normkit.lab.compare import data
from normkit.lab.compare.folders import list_images
from normkit.lab.compare.report import Comparison
from normkit.lab.compare.results import Run


def write_images(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(zlib.crc32(folder.name.encode()))
    for index in range(count):
        Image.fromarray(random.integers(0, 255, (8, 8), np.uint8)).save(folder / f"{index}.png")


def laid_out(root, folders):
    """ "a/*:3" stands for a/cat and a/dog with three images each."""
    for entry in folders.split(","):
        path, count = entry.strip().split(":")
        for name in ("cat", "dog"):
            write_images(root / path.replace("*", name), int(count))
    return root


@pytest.mark.parametrize(
    "folders, train, test, mentioned",
    [
        ("training_set/*:3, test_set/*:2", 3, 2, "'training_set' for training"),
        ("TrainingData/*:2, ValidationData/*:3", 2, 3, "'ValidationData' for testing"),
        ("archive/seg_train/seg_train/*:3, archive/seg_test/seg_test/*:2, archive/seg_pred/seg_pred:1", 3, 2, "pred"),
        ("train/*:4, val/*:3, test/*:2", 4, 2, "('val')"),
        ("train/*:4, valid/*:3, test:2", 4, 3, "('test')"),
        ("train/*/images:4, val/images:3", 4, 0, "a fifth"),
        ("train2017/*:3, train_augmented/*:5, val2017/*:2", 3, 2, "('train_augmented')"),
        ("lernen/*:3, test/*:2", 3, 2, "'lernen' for training"),
        ("train/*:3, prueba/*:2", 3, 2, "'prueba' for testing"),
        ("train/*:3, augmented/*:9", 3, 0, "('augmented')"),
        ("train/*:3, samples:1", 3, 0, "('samples')"),
        ("train/*:3, test/Cat:2, test/DOG:2", 3, 2, "'test'"),
        ("*/train:3, */test:2", 3, 2, "its own folders"),
        ("pets/images/*:3, pets:1", 3, 0, "in no class ('pets/0.png')"),
        ("*:3, fox:0", 3, 0, "without images ('fox')"),
        ("*/images:3, cat/@eaDir:2", 3, 0, "hidden ('cat/@eaDir')"),
        ("*/*-2024:1, */*-2025:2", 3, 0, ""),
    ],
)
def test_splits_and_classes_are_found(tmp_path, folders, train, test, mentioned):
    listing = list_images(laid_out(tmp_path, folders))
    counts = [{name: len(files) for name, files in split.items()} for split in (listing.train, listing.test)]
    assert counts == [{"cat": train, "dog": train}, {"cat": test, "dog": test} if test else {}]
    assert mentioned in " ".join(listing.notes)


def test_a_class_may_be_called_train(tmp_path):
    assert list(list_images(laid_out(tmp_path, "train:2, car:2, test_tube:2")).train) == ["car", "test_tube", "train"]


@pytest.mark.parametrize("folders", ["a/*:3, b/*:2", "train/*:3, car/red:1, car/blue:1", "train:3, test:2"])
def test_an_ambiguous_layout_is_not_guessed(tmp_path, folders):
    with pytest.raises(normkit.ArgumentError, match="--layout classes"):
        data.load(laid_out(tmp_path, folders))
    assert data.load(tmp_path, layout="classes").classes == 2


def test_of_unnamed_splits_the_largest_trains(tmp_path):
    loaded = data.load(laid_out(tmp_path, "a/*:2, b/*:3"), layout="splits")
    assert (len(loaded.train_labels), len(loaded.test_labels)) == (6, 4)


def test_strays_and_plots_change_nothing_and_are_named(tmp_path):
    clean = data.load(laid_out(tmp_path, "*:3"))
    (tmp_path / "cat/phone.heic").touch()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    for folder in ("plots", "earlier", "normkit-compare"):
        (tmp_path / folder).mkdir()
    for name in ("a.png", "b.jpg"):
        Comparison({}, [Run("none", 8, 0.1, 1.0, 0, 0.1, 0.1, 1)]).plot(tmp_path / "plots" / name)
    shutil.copy(Path(__file__).with_name("results_format_1.json"), tmp_path / "earlier/results.json")
    for folder in ("earlier", "normkit-compare"):
        shutil.copy(tmp_path / "cat/0.png", tmp_path / folder / "errors.png")
    loaded = data.load(tmp_path)
    assert loaded.digest() == clean.digest() and not clean.notes
    assert all(name in loaded.notes[0] for name in ("phone.heic", "loop", "a.png", "b.jpg", "errors.png"))


# The classes differ in brightness alone, which a scale for each image or each split would lose.
LEVELS = (
    np.random.default_rng(0).integers(0, 60, (2, 2, 2, 32, 32)) + np.array([[0, 150], [20, 190]])[..., None, None, None]
)


def loaded_from(root, save):
    for split, label, index in np.ndindex(LEVELS.shape[:3]):
        folder = root / ("train", "test")[split] / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        save(folder / str(index), LEVELS[split, label, index])
    return data.load(root)


def pillow(pixels, suffix=".tif", **options):
    return lambda path, a: Image.fromarray(pixels(a)).save(path.with_suffix(suffix), **options)


def tiff(pixels, **options):
    return lambda path, a: tifffile.imwrite(path.with_suffix(".tiff"), pixels(a), **options)


def png(pixels):
    return lambda path, a: path.with_suffix(".png").write_bytes(imagecodecs.png_encode(pixels(a).astype("u2")))


def by_class(dark, light):
    return lambda path, a: (dark, light)[int(path.parent.name)](path, a)


EIGHT_BIT = pillow(lambda a: a.astype("u1"), ".png")
KINDS = {
    "float counts": pillow(lambda a: (a * 10 + 300).astype("f4")),
    "float decibels": pillow(lambda a: (a / 10 - 30).astype("f4"), compression="tiff_lzw"),
    "tiny floats": tiff(lambda a: a * 1e-40),
    "signed": tiff(lambda a: (a * 4 - 1000).astype("i2"), byteorder=">"),
    "signed bytes": tiff(lambda a: (a - 128).astype("i1")),
    "across 2**31": tiff(lambda a: (a + 2**31 - 100).astype("u4")),
    "white is zero": tiff(lambda a: (300 - a).astype("u2"), photometric="miniswhite"),
    "turned": tiff(lambda a: np.rot90(a).astype("u2"), extratags=[(274, "H", 1, 6)]),
    "float colour": tiff(lambda a: np.dstack([a / 7] * 3).astype("f4"), photometric="rgb"),
    "planar colour": tiff(lambda a: np.stack([a] * 3).astype("u2"), photometric="rgb", planarconfig="separate"),
    "dim PNG": png(lambda a: a),
    "dim PGM": pillow(lambda a: a.astype("u2"), ".pgm"),
    "dim colour PNG": png(lambda a: np.dstack([a] * 3)),
    "dim and opaque": png(lambda a: np.dstack([a, a, a, a * 0 + 65535])),
    "white on alpha": pillow(lambda a: np.dstack([a * 0 + 255] * 3 + [a]).astype("u1")),
    "black on alpha": pillow(lambda a: np.dstack([a * 0, 255 - a]).astype("u1"), ".png"),
    "16-bit white on alpha": png(lambda a: np.dstack([a * 0 + 65535, a * 257])),
    "16-bit black on alpha": png(lambda a: np.dstack([a * 0, 65535 - a * 257])),
    "empty alpha": pillow(lambda a: np.dstack([a, a, a, a * 0]).astype("u1"), ".png"),
    "8-bit and 16-bit": by_class(EIGHT_BIT, png(lambda a: a * 257)),
    "8-bit and float": by_class(pillow(lambda a: (a / 255).astype("f4")), EIGHT_BIT),
}


@pytest.mark.parametrize("kind", KINDS)
def test_images_keep_their_signal_on_one_scale(tmp_path, kind):
    loaded, standardized = loaded_from(tmp_path, KINDS[kind]), (LEVELS - LEVELS[0].mean()) / LEVELS[0].std(ddof=1)
    expected = torch.tensor(standardized[1]).reshape(4, 1, 32, 32).expand(4, 3, 32, 32)
    torch.testing.assert_close(loaded.test_images, expected.float())


def test_white_and_black_glyphs_both_show(tmp_path):
    black, white = (pillow(lambda a, ink=ink: np.dstack([a * 0 + ink, a % 2 * 255]).astype("u1")) for ink in (0, 255))
    loaded = loaded_from(tmp_path, by_class(black, white))
    assert loaded.train_images.std((1, 2, 3)).min() > 0.5 and "laid on grey" in loaded.notes[-1]


@pytest.mark.parametrize(
    "save, cause",
    [
        (tiff(lambda a: np.where(a == 7, np.nan, a)), "missing or infinite"),
        (tiff(lambda a: np.where(a == 7, np.finfo("f4").min, a).astype("f4")), "missing or infinite"),
        (tiff(lambda a: np.dstack([a] * 5), photometric="minisblack", planarconfig="contig"), "5 channels"),
        (by_class(EIGHT_BIT, KINDS["signed"]), "share no scale"),
    ],
)
def test_what_has_no_faithful_reading_is_named(tmp_path, save, cause):
    with pytest.raises(normkit.ArgumentError, match=rf"\.tiff.*{cause}"):
        loaded_from(tmp_path, save)


@pytest.mark.parametrize(
    "save, note",
    [
        (tiff(lambda a: np.stack([a, a]).astype("u2"), photometric="minisblack"), "Only the first frame"),
        (tiff(lambda a: np.where(np.eye(32), 1e12, a)), "Most images look the same"),
    ],
)
def test_what_was_lost_is_said(tmp_path, save, note):
    assert note in loaded_from(tmp_path, save).notes[-1]


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = (laid_out(tmp_path, "*:3") / "cat/0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "dog/huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(normkit.ArgumentError, match=r"huge\.png.*the limit is 150,000,000"):
        data.load(tmp_path)
