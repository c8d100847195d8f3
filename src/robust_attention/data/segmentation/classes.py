"""What the values of a mask stand for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from robust_attention.errors import UserError, some_of
from robust_attention.files import read_text

IGNORED_IN_BYTES = 255  # in decoded labels, as mmsegmentation's augmentation expects

_LIST_NAMES = ("class_names.txt", "classes.txt", "labels.txt")
_IGNORE = "__ignore__"  # labelme's first line, which stands for the value 255
_NUMBERED = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
_LARGEST_VALUE = 2**16 - 1


class UnknownClasses(UserError):
    pass


@dataclass(frozen=True, eq=False)
class MaskClasses:
    names: Mapping[int, str]  # by their value in a mask, in the order of the model's outputs
    ignored: int | None  # the value of pixels that are neither learnt nor scored
    is_ade20k: bool = False

    @classmethod
    def given(cls, classes: Sequence[Any] | Mapping[Any, Any] | str | Path, ignored: int | None) -> Self:
        """From `data.classes`: a name for each value from 0, names by value, or a file of either."""
        where = "data.classes"
        if isinstance(classes, str | Path):
            where, (classes, has_ignore) = str(classes), _read_class_list(Path(classes).expanduser())
            if has_ignore and ignored is None:
                ignored = IGNORED_IN_BYTES
        if isinstance(classes, Sequence):
            classes = dict(enumerate(classes))
        if not isinstance(classes, Mapping) or not all(str(value).isdecimal() for value in classes):
            raise UserError(f"{where} must name each value of the masks; write [background,car] or {{0:sky,255:car}}.")
        names = {int(value): str(classes[value]) for value in sorted(classes, key=int) if int(value) != ignored}
        if not 2 <= len(names) <= IGNORED_IN_BYTES or max(*names, ignored or 0) > _LARGEST_VALUE:
            raise UserError(f"{where} has {len(names):,} class(es); give 2 to 255, with values of at most 16 bits.")
        if twice := sorted({name for name in names.values() if list(names.values()).count(name) > 1}):
            raise UserError(f"{where} has {some_of(twice)} twice; give each class a name of its own.")
        return cls(names, ignored)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.names.values())

    def settings(self) -> dict[str, Any]:
        """For a run's hash and a score's protocol. ADE20K's classes add nothing."""
        if self.is_ade20k:
            return {}
        return {"classes": [f"{value}:{name}" for value, name in self.names.items()], "ignore_label": self.ignored}

    def labels(self, mask: np.ndarray) -> np.ndarray:
        """uint8, with each class's place among `classes`, and 255 where a pixel is ignored."""
        return self._places[mask.astype(np.intp)]

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.full(max(*self.names, self.ignored or 0) + 1, IGNORED_IN_BYTES, np.uint8)
        places[list(self.names)] = range(len(self.names))
        return places

    def require_known(self, mask: np.ndarray, name: str) -> None:
        if mask.dtype.kind == "f":
            raise UserError(f"{name} holds floats; save each mask as a PNG of whole numbers.")
        known = np.isin(mask, [*self.names, *([] if self.ignored is None else [self.ignored])])
        if known.all():
            return
        value = int(mask[~known].max())
        if self.is_ade20k:
            raise UserError(
                f"{name} has the label {value}; give masks as ADEChallengeData2016 has them, with 0 for unlabelled "
                "and 1 to 150 for the classes, or name your own classes with data.classes."
            )
        raise UserError(
            f"{name} has the label {value}, and the classes are {some_of(self.settings()['classes'], 6)}. Name every "
            f"value in data.classes, the background too, or leave those pixels out with data.ignore_label={value}."
        )


def find_class_list(root: Path) -> Path | None:
    found = [
        file for folder in (root, root / "annotations") for name in _LIST_NAMES if (file := folder / name).is_file()
    ]
    if len({read_text(file) for file in found}) > 1:
        raise UserError(f"{root} has several lists of classes; choose one, as with data.classes={found[0]}.")
    return found[0] if found else None


def _read_class_list(file: Path) -> tuple[list[str] | dict[int, str], bool]:
    """Also whether it has labelme's line for ignored pixels."""
    if not file.is_file():
        raise UserError(f"There is no file {file}; data.classes takes a file, ade20k, or a list such as [sky,car].")
    lines = [line.strip() for line in read_text(file).splitlines() if line.strip() and not line.startswith("#")]
    names = [line for line in lines if line != _IGNORE]
    numbered = {int(found[1]): found[2] for line in names if (found := _NUMBERED.fullmatch(line))}
    return numbered if len(numbered) == len(names) else names, _IGNORE in lines
