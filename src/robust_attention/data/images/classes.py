"""The one rule by which a data set's classes are identified as WordNet ids, whatever its layout.

The first of these that covers every class decides: the names are WordNet ids; they are ImageNet's 1,000 English
names; each file's name holds its class's id; they are the numbers 0 to 999. Only the last is a guess.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any

import numpy as np
from timm.data import ImageNetInfo

from robust_attention.data.images.dataset import LabelledImages, Naming
from robust_attention.data.images.sources import ImageSource

WORDNET_ID = re.compile(r"n\d{8}")
_IMAGENET_FILE = re.compile(r"(^|/)(n\d{8}_\d+|ILSVRC2012_(val|test)_\d{8}|val_\d+\.JPEG$)")
# A bird and a machine share one name, so a copy must rename one of them.
_CRANES_ON_THE_HUB = {"crane": "n02012849", "crane2": "n03126707"}
_CRANES_BY_KIND = {"crane bird": "n02012849", "crane": "n03126707"}
_GUESS = "The classes are only numbered, from 0 to 999, and are taken as ImageNet's in sorted WordNet order."


@cache
def imagenet_classes(subset: str = "") -> tuple[str, ...]:
    """Sorted, which is the order of the labels. `subset` is "", "a", "r" or "o"."""
    if subset == "o":
        # From Hendrycks et al., "Natural Adversarial Examples", hendrycks/natural-adv-examples.
        file = files("robust_attention.data") / "imagenet_o_synsets.txt"
    else:
        file = files("timm.data") / "_info" / (f"imagenet_{subset}_synsets.txt" if subset else "imagenet_synsets.txt")
    return tuple(sorted(file.read_text().split()))


def identified(
    images: LabelledImages, other_split: Callable[[], LabelledImages | None] = lambda: None
) -> LabelledImages:
    """The same images, with their `naming`. Where their own files give no ids away, the other split's may."""
    if images.naming is not None:
        return images

    def ids_from_files() -> Mapping[str, str]:
        if ids := _ids_of(images):
            return ids
        other = other_split()
        return {} if other is None else _ids_of(other)

    return replace(images, naming=_naming(images.classes, ids_from_files))


def from_label_column(
    source: ImageSource,
    labels: np.ndarray,
    label_names: Sequence[str] | None,
    training_ids: Callable[[], Mapping[Any, str]],
) -> LabelledImages:
    """Labels a source from a column of numbers or texts, as parquet files and shards have.

    Classes that the numbers stand for are named by their ids at once, and so sorted by them.

    Args:
        label_names: the name of each number, if the data set has them.
        training_ids: gives `ids_in_file_names` of the training split.
    """
    values, places = np.unique(labels, return_inverse=True)
    values = values.tolist()
    names = own = [label_names[value] if label_names else str(value) for value in values]
    if label_names and _are_imagenets_in_order(label_names):
        names = [imagenet_classes()[value] for value in values]
    elif not all(map(WORDNET_ID.fullmatch, names)):
        ids = ids_in_file_names(source.file_names(), labels.tolist()) or training_ids()
        if ids.keys() >= set(values):
            names = [ids[value] for value in values]
    naming = _naming(names, dict)
    if naming.guess and not label_names and labels.dtype.kind in "iu":
        names, naming = [naming.ids[name] for name in names], Naming(guess=naming.guess)
    elif (label_names and not _are_imagenets_in_order(label_names)) or labels.dtype.kind not in "iub":
        naming = naming._replace(names={new: old for new, old in zip(names, own, strict=True) if new != old})
    return LabelledImages.of(source, np.array(names)[places], naming)


def is_imagenet(source: ImageSource) -> bool:
    """Whether the files are named as ImageNet's and Tiny ImageNet's are. Anyone may name a folder by a WordNet id."""
    names = iter(source.file_names())
    return all(_IMAGENET_FILE.search(name) for name in chain([next(names, "")], names))


def ids_in_file_names(file_names: Iterable[str], labels: Iterable[Any]) -> dict[Any, str]:
    """Each label's WordNet id, if every file name holds one and they pair off."""
    ids: dict[Any, str] = {}
    for name, label in zip(file_names, labels, strict=False):
        found = WORDNET_ID.search(name)
        if not found or ids.setdefault(label, found[0]) != found[0]:
            return {}
    return ids if len(set(ids.values())) == len(ids) else {}


def _ids_of(images: LabelledImages) -> dict[str, str]:
    return ids_in_file_names(images.source.file_names(), (images.classes[label] for label in images.labels))


def _naming(names: Sequence[str], ids_from_files: Callable[[], Mapping[str, str]]) -> Naming:
    if all(map(WORDNET_ID.fullmatch, names)):
        return Naming()
    count = len(imagenet_classes())
    if len(names) == count:
        known = _english_names() | (_CRANES_ON_THE_HUB if "crane2" in names else _CRANES_BY_KIND)
        english = {name: known.get(_plain(name), "") for name in names}
        if set(english.values()) == set(imagenet_classes()):
            return Naming(english)
    if (ids := ids_from_files()).keys() >= set(names):
        return Naming(ids)
    if all(map(str.isdecimal, names)) and sorted(map(int, names)) == list(range(count)):
        return Naming({name: imagenet_classes()[int(name)] for name in names}, _GUESS)
    return Naming()


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().lower()


@cache
def _english_names() -> dict[str, str]:
    """Whole descriptions such as "tench, Tinca tinca", and their first words where no other class has the same."""
    info = ImageNetInfo()
    described = list(zip(map(_plain, info.label_descriptions()), info.label_names(), strict=True))
    first_words = Counter(text.split(",")[0] for text, _ in described)
    short = {text.split(",")[0]: wnid for text, wnid in described if first_words[text.split(",")[0]] == 1}
    return short | dict(described)


def _are_imagenets_in_order(names: Sequence[str]) -> bool:
    """Copies word a few of the English names differently."""
    known = ImageNetInfo().label_descriptions()
    same = sum(a.split(",")[0].lower() == b.split(",")[0].lower() for a, b in zip(names, known, strict=False))
    return len(names) == len(known) and same > len(known) / 2
