"""Which files of a folder are the training and test images of which class."""

import dataclasses
from collections import Counter
from pathlib import Path

from normkit.errors import ArgumentError
from normkit.lab.compare.decoding import formats
from normkit.lab.compare.results import is_own_plot
from normkit.lab.names import listed, words

LAYOUTS = ("classes", "splits")

# What splits are called, in the order of preference. A validation set serves only where there is no test set.
TRAINING = ("train", "training", "trainval")
TESTING = ("test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout")
_FILLERS = {"set", "data", "dataset", "images", "imgs", "split"}
_NO_CLASS = _FILLERS | {"unknown", "unlabeled", "unlabelled", "samples", "examples", "pred", "predict", *TESTING}
_MORE_TRAINING = ("aug", "augmented", "all", "extra", "raw", "original", "backup", "copy")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")

Classes = dict[str, list[Path]]


@dataclasses.dataclass(eq=False)
class _Folder:
    """Only what leads to images."""

    path: Path
    loose: list[Path]
    children: list["_Folder"]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def child_names(self) -> set[str]:
        return {child.name.casefold() for child in self.children}

    def images(self) -> list[Path]:
        return sorted([*self.loose, *(image for child in self.children for image in child.images())])

    def unwrapped(self) -> "_Folder":
        """Archives often unpack into a folder that holds one folder."""
        return self.children[0].unwrapped() if len(self.children) == 1 and self.children[0].children else self

    def classes(self) -> Classes:
        return {child.name: child.images() for child in self.children}


@dataclasses.dataclass
class Listing:
    train: Classes
    test: Classes
    notes: list[str]


def list_images(path: Path, layout: str | None = None) -> Listing:
    """`layout` says whether the folders at the top are "classes" or "splits". Without it, that is worked out."""
    skipped: list[tuple[str, Path]] = []
    root = _scan(path, skipped, set())
    top = root.unwrapped()
    if not top.children:
        found = f"only {_summary(skipped, path)}" if skipped and not top.loose else "no such folder"
        raise ArgumentError(f"{path} must hold one folder of images for each class, but it has {found}")
    train, test, reading = _read_layout(top, layout)
    spelling = {name.casefold(): name for name in train}
    test = {name if name in train else spelling.get(name.casefold(), name): files for name, files in test.items()}

    used = {file for classes in (train, test) for files in classes.values() for file in files}
    unused = _unused(root, used)
    notes = [reading] if reading else []
    notes += [f"Ignored {_summary(unused + skipped, path)}"] if unused or skipped else []
    return Listing(train, test, notes)


def _scan(path: Path, skipped: list[tuple[str, Path]], enclosing: set[Path]) -> _Folder:
    folder, enclosing = _Folder(path, [], []), enclosing | {path.resolve()}
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            skipped.append(("hidden", entry))
        elif not entry.is_dir():
            if entry.suffix.lower() not in formats():
                skipped.append(("of other types", entry))
            elif entry.is_file() and is_own_plot(entry):
                skipped.append(("plotted by compare", entry))
            else:
                folder.loose.append(entry)
        elif entry.resolve() in enclosing:
            skipped.append(("linking to an enclosing folder", entry))
        elif (child := _scan(entry, skipped, enclosing)).loose or child.children:
            folder.children.append(child)
        else:
            skipped.append(("without images", entry))
    return folder


def _unused(folder: _Folder, used: set[Path]) -> list[tuple[str, Path]]:
    if used.isdisjoint(folder.images()):
        return [("neither a class nor a split in use", folder.path)]
    stray = [("in no class", file) for file in folder.loose if file not in used]
    return [*stray, *(entry for child in folder.children for entry in _unused(child, used))]


def _summary(entries: list[tuple[str, Path]], root: Path) -> str:
    parts = []
    for reason, count in Counter(reason for reason, _ in entries).items():
        names = [path.relative_to(root).as_posix() for why, path in entries if why == reason]
        parts.append(f"{count} {reason} ({listed(names, 5)})")
    return f"files and folders: {'; '.join(parts)}"


def _words(folder: _Folder) -> list[str]:
    found = (word.removesuffix("dataset").removesuffix("set").removesuffix("data") for word in words(folder.name))
    return [word for word in found if word and word not in _FILLERS]


def _named(folders: list[_Folder], names: tuple[str, ...]) -> list[_Folder]:
    """The folders with one of the `names` among their words. "train" comes before "train_augmented"."""
    ranked = [
        (names.index(word), len(_words(folder)), index)
        for index, folder in enumerate(folders)
        for word in _words(folder)
        if word in names
    ]
    return [folders[index] for index in dict.fromkeys(index for *_, index in sorted(ranked))]


def _share_classes(folder: _Folder, other: _Folder) -> bool:
    return folder is not other and len(folder.unwrapped().child_names & other.unwrapped().child_names) >= 2


def _is_no_class(folder: _Folder) -> bool:
    return bool(words(folder.name)) and _NO_CLASS.issuperset(words(folder.name))


def _is_labelled(split: _Folder) -> bool:
    """A competition's test images lie loose, or in one folder that is no class."""
    classes = split.unwrapped().children
    return len(classes) > 1 or any(each.name != split.name and not _is_no_class(each) for each in classes)


def _read_layout(top: _Folder, layout: str | None) -> tuple[Classes, Classes, str | None]:
    """The training and test images, and how they were found if that was more than one folder for each class."""
    folders = top.children
    if layout == "classes":
        return top.classes(), {}, None
    if all(map(_holds_own_splits, folders)):
        train, test = (
            {folder.name: _named(folder.children, names)[0].images() for folder in folders}
            for names in (TRAINING, TESTING)
        )
        return train, test, "Each class has its own folders for training and testing"
    if (training := _training_split(folders, layout)) is not None:
        testing = _test_split(folders, training, layout)
        test, tested = (testing.unwrapped().classes(), repr(testing.name)) if testing else ({}, "a fifth of it")
        return training.unwrapped().classes(), test, f"Took {training.name!r} for training and {tested} for testing"
    if doubt := _doubt(folders, layout):
        raise ArgumentError(f"in {top.path}, {listed([folder.name for folder in folders], 4)} {doubt}")
    return top.classes(), {}, None


def _holds_own_splits(folder: _Folder) -> bool:
    is_split = _named(folder.children, TRAINING) and _named(folder.children, TESTING)
    return bool(is_split) and not any(map(_is_labelled, folder.children))


def _testing(folders: list[_Folder]) -> list[_Folder]:
    return [folder for folder in _named(folders, TESTING) if not _named([folder], TRAINING)]


def _largest_first(folders: list[_Folder]) -> list[_Folder]:
    return sorted(filter(_is_labelled, folders), key=lambda folder: -len(folder.images()))


def _training_split(folders: list[_Folder], layout: str | None) -> _Folder | None:
    labelled, testing = _largest_first(folders), _testing(folders)
    for folder in _named(labelled, TRAINING):
        # A name alone proves little, since trains are also things to photograph.
        is_alone = all(other is folder or _is_no_class(other) for other in folders)
        if layout or testing or is_alone or any(_share_classes(folder, other) for other in folders):
            return folder
    rest = (folder for folder in labelled if folder not in testing)
    return next((folder for folder in rest if layout or any(_share_classes(folder, test) for test in testing)), None)


def _test_split(folders: list[_Folder], training: _Folder, layout: str | None) -> _Folder | None:
    if named := list(filter(_is_labelled, _testing(folders))):
        return named[0]
    others = [folder for folder in _largest_first(folders) if folder is not training and not _named([folder], TRAINING)]
    alike = [folder for folder in others if _share_classes(training, folder) and not _named([folder], _MORE_TRAINING)]
    return alike[0] if alike and (layout or len(alike) == 1) else None  # of several, it would be a guess


def _doubt(folders: list[_Folder], layout: str | None) -> str | None:
    """Why folders in which no training split was found cannot simply be taken for the classes."""
    if layout or all(_named([folder], TRAINING + TESTING) for folder in folders):
        return (
            "seem to be splits, but none is a training set with one folder of images for each class; "
            "if they are the classes, give --layout classes"
        )
    counts = Counter(name for folder in folders for name in folder.unwrapped().child_names)
    alike = [folder for folder in folders if sum(counts[name] > 1 for name in folder.unwrapped().child_names) >= 2]
    has_plain_training = any(len(_words(folder)) == 1 for folder in _named(_largest_first(folders), TRAINING))
    if 2 * len(alike) > len(folders) or has_plain_training:
        return "may be splits, each with a folder for each class, or classes: give --layout splits or --layout classes"
    return None
