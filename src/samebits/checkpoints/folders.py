"""Finds what there is to compare in two folders or files, and pairs it.

Files are paired by path. But the weights of a model are one thing, in however many shards of whichever format.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import re
from collections import defaultdict
from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field, replace
from pathlib import Path

from samebits.analysis.ignoring import Ignored
from samebits.checkpoints import distributed, readers
from samebits.checkpoints.entries import Entries
from samebits.errors import SamebitsError
from samebits.recording.sbr.shapes import printable
from samebits.training import directory

_WEIGHTS = re.compile(r".*\.safetensors|.*(model(\.\w+)?|\d+-of-\d+(\.\w+)?)\.bin")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
#: The parts of a name that tell only the format and the shard.
_LAYOUT = re.compile(r"pytorch_|[-_.]\d+-of-\d+|\.(safetensors|bin|index|json)\b")
_SIZES = ("total_size", "total_parameters")


@dataclass
class Item:
    """A file, the files of a model, or those of a distributed checkpoint."""

    files: list[Path] = field(default_factory=list)
    #: The path below the argument, of the first file or of the folder. Empty for the argument itself.
    name: str = ""
    is_model: bool = False
    is_distributed: bool = False

    @property
    def path(self) -> Path:
        """What a message calls it."""
        return self.files[0].parent if self.is_distributed or self.files[1:] else self.files[0]

    def read(self) -> Entries | None:
        """None if there are only bytes to compare. Raises SamebitsError."""
        if self.is_distributed:
            return distributed.read_folder(self.path)
        return _model(self.files) if self.is_model else readers.read_file(self.path)

    def has_bytes_of(self, other: Item) -> bool:
        """Whether the files of the two are equal, one by one."""
        with contextlib.suppress(OSError, ValueError):
            pairs = zip(self.files, other.files, strict=True)
            return all(_are_equal(ours, theirs) for ours, theirs in pairs)
        return False


def _are_equal(a: Path, b: Path) -> bool:
    if a.is_file() and b.is_file():
        return filecmp.cmp(a, b, shallow=False)
    return not (a.exists() or b.exists()) and a.readlink() == b.readlink()  # Links to nothing.


@dataclass
class Pair:
    """One side is None if it lacks the item."""

    a: Item | None
    b: Item | None
    name: str
    #: What the names of its entries begin with.
    prefix: str


def pairs(a: Path, b: Path, ignored: Ignored, passed_over: list[str]) -> Iterator[Pair]:
    """Every file of either is in one pair, unless it is ignored, or is named in `passed_over`."""
    sides = [list(_argument(path, ignored, passed_over)) for path in (a, b)]
    for path, others in ((a, sides[1]), (b, sides[0])):
        if path.is_file() and all(each.name for each in others):
            for item in others:
                if item.name == path.name and not item.is_model:  # A file, and a folder that has one of its name.
                    item.name = ""
    models: dict[str, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
    files: dict[str, list[Item | None]] = defaultdict(lambda: [None, None])
    for side, items in enumerate(sides):
        has_argument = any(not item.name for item in items)
        for item in items:
            if not item.name or (item.is_model and ("/" in item.name or not has_argument)):
                models[item.name.rpartition("/")[0]][side].append(item)
            else:
                files[item.name][side] = item
    for folder, (ours, theirs) in models.items():
        yield from _model_pairs(f"{folder}/" if folder else "", ours, theirs)
    for name, (one, other) in files.items():
        yield Pair(one, other, name, f"{name}: ")


def _model_pairs(prefix: str, a: list[Item], b: list[Item]) -> Iterator[Pair]:
    """Of the models in one folder."""
    ours, theirs = ({_stem(item.name): item for item in side} for side in (a, b))
    found: list[tuple[Item | None, Item | None]] = [(ours.pop(s), theirs.pop(s)) for s in list(ours) if s in theirs]
    rest = [*ours.values(), *theirs.values()]
    # Shards may have any names. But one file in the place of one other is a file that only one side has.
    if ours and theirs and (len(rest) > 2 or any(not item.name or item.files[1:] for item in rest)):
        found.append((_joined(list(ours.values())), _joined(list(theirs.values()))))
    else:
        found += [*((item, None) for item in ours.values()), *((None, item) for item in theirs.values())]
    for one, other in found:
        name = next((item.name for item in (one, other) if item and item.name), "")
        yield Pair(one, other, name, f"{name}: " if found[1:] and name else prefix)


def _stem(name: str) -> str:
    return _LAYOUT.sub("", name.rpartition("/")[2])


def _joined(items: list[Item]) -> Item:
    return Item([file for item in items for file in item.files], items[0].name, True) if items[1:] else items[0]


def _argument(path: Path, ignored: Ignored, passed_over: list[str]) -> Iterator[Item]:
    if not path.exists():
        raise SamebitsError(f"there is no file {path}")
    if not path.is_dir():
        yield Item([path])
        return
    with readers.reading(path):
        numbered = [
            each for each in directory.newest_first(path) if each / directory.SUMS in distributed.own_files(each)
        ]
        if distributed.own_files(path):
            numbered = []
    if numbered:  # The folder that was given to `save_checkpoint` stands for its newest.
        passed_over += [printable(f"{each}, which is not the newest checkpoint") for each in numbered[1:]]
        newest, *beside = _folder(numbered[0], f"{numbered[0].name}/", ignored, [], [])
        yield from (replace(newest, name=""), *beside)
    yield from _folder(path, "", ignored, [], numbered)


def _folder(folder: Path, prefix: str, ignored: Ignored, above: list[Path], taken: list[Path]) -> Iterator[Item]:
    above = [*above, folder.resolve()]
    try:
        paths, own = sorted(folder.iterdir()), distributed.own_files(folder)
    except OSError:  # It is reported when it is read.
        yield Item([folder], prefix.removesuffix("/"))
        return
    if own:
        yield Item(own, prefix.removesuffix("/"), is_distributed=True)
    models: dict[str, Item] = {}
    # Of a model that lies here in both formats, the safetensors come first.
    for path in sorted(set(paths) - {*own, *taken}, key=lambda each: (".safetensors" not in each.name, each)):
        name = prefix + path.name
        if ignored.has_file(name):
            continue
        if path.is_dir() and not any(each.is_relative_to(path.resolve()) for each in above):
            yield from _folder(path, f"{name}/", ignored, above, [])
        elif _is_part_of_a_model(path):
            models.setdefault(_stem(name), Item([], name, is_model=True)).files.append(path)
        else:
            yield Item([path], name)
    for model in models.values():
        if all(_INDEX.fullmatch(file.name) for file in model.files):
            yield from (Item([file], prefix + file.name) for file in model.files)
        else:
            yield model


def _is_part_of_a_model(path: Path) -> bool:
    if _INDEX.fullmatch(path.name) or path.suffix == ".safetensors":
        return True
    with contextlib.suppress(SamebitsError):
        return bool(_WEIGHTS.fullmatch(path.name)) and readers.kind_of(path) in readers.OF_TENSORS
    return False


def _model(files: list[Path]) -> Entries:
    whole = Entries()
    names_in: dict[str, KeysView[str]] = {}
    for file in (file for file in files if not _INDEX.fullmatch(file.name)):
        if (shard := readers.read_file(file)) is None:
            raise SamebitsError(f"cannot read {file}: it is not the file of tensors that its name suggests")
        for name, read in shard.values.items():
            if name not in whole.values:
                whole.values[name] = read
            elif not (name.startswith("(metadata).") and whole.values[name]() == read()):
                whole.values[f"{file.name}: {name}"] = read
        names_in[file.name] = shard.values.keys()
        whole.containers |= shard.containers
        whole.drops_tied |= shard.drops_tied
    for file in (file for file in files if _INDEX.fullmatch(file.name)):
        _take_index(file, names_in, whole)
    return whole


def _take_index(path: Path, names_in: dict[str, KeysView[str]], whole: Entries) -> None:
    """Which shard has which tensor is no part of the model, as long as it is true."""
    with readers.reading(path):
        index = json.loads(path.read_bytes())
        shards = index.pop("weight_map")
        for name, shard in shards.items():
            if name not in names_in.get(shard, ()):
                raise SamebitsError(f"{path} expects {name} in {shard}, which is missing, ignored or lacks it")
        for shard in set(shards.values()):
            if unlisted := [name for name in names_in[shard] if name not in shards and "(metadata)." not in name]:
                raise SamebitsError(f"{path} does not list {unlisted[0]}, which is in {shard}")
        for name, value in (index.pop("metadata", {}) | index).items():
            if name not in _SIZES and str(value) not in shards:  # The second names a tensor that is tied.
                whole.add(f"(index).{name}", value)
