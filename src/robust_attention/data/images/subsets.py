"""Subsets of an image set. They depend on the data alone, never on a run's seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.sampling import fixed_order
from robust_attention.errors import UserError, some_of
from robust_attention.files import read_text
from robust_attention.options import Name


def split_off(images: LabelledImages, share: float, purpose: str) -> tuple[LabelledImages, LabelledImages]:
    """That share of each class, but at least one image, and the rest."""
    chosen = np.zeros(len(images), dtype=bool)
    by_class = np.split(np.argsort(images.labels, kind="stable"), np.cumsum(np.bincount(images.labels)))
    for name, members in zip(images.classes, by_class, strict=False):
        count = max(1, round(share * len(members)))
        chosen[members[fixed_order(len(members), purpose, name)[:count]]] = True
    return images.take(chosen), images.take(~chosen)


def choose_classes(
    wanted: int | str | Sequence[Name], available: Sequence[str], aliases: Mapping[str, str] | None = None
) -> list[str]:
    """`wanted` is a number of classes, a file with one on each line, or a list. It may use the keys of `aliases`."""
    if isinstance(wanted, int):
        if wanted > len(available):
            raise UserError(f"data.classes is {wanted}, but the data has {len(available)}; ask for fewer.")
        return sorted(available[index] for index in fixed_order(len(available), "classes")[:wanted])
    known = set(available)
    names = _read_class_list(Path(wanted).expanduser(), known) if isinstance(wanted, str) else map(str, wanted)
    chosen = sorted({(aliases or {}).get(name, name) for name in names})
    if unknown := [name for name in chosen if name not in known]:
        raise UserError(
            f"data.classes names {some_of(unknown)}, which the data lacks; its classes are {some_of(list(available))}."
        )
    if not chosen:
        raise UserError("data.classes names no class; list some, or leave it out.")
    return chosen


def _read_class_list(file: Path, known: set[str]) -> list[str]:
    """A description may follow the name, as in `LOC_synset_mapping.txt`."""
    if not file.is_file():
        raise UserError(f"There is no file {file}; data.classes takes a file, a number or a list such as [a,b].")
    lines = (line.strip() for line in read_text(file).splitlines())
    return [line if line in known else line.split()[0] for line in lines if line and not line.startswith("#")]
