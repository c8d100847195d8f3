"""The `data.*` options of a text task, and the lines of its splits."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from robust_attention import limits
from robust_attention.caching import once
from robust_attention.data.hub import (
    HUB_PREFIX,
    VALIDATION_NAMES,
    DatasetSplits,
    dataset_stamp,
    find_shards,
    pick_column,
)
from robust_attention.data.text.words import LinePart, split_lines
from robust_attention.errors import GETTING_THE_DATA, UserError
from robust_attention.options import Name, Options

_HUB_CONFIGS = dict.fromkeys(("Salesforce/wikitext", "wikitext"), "wikitext-103-v1")
_FILE_NAMES = ("wiki.{}.tokens", "{}.txt", "wiki.{}.raw")
_ROWS_AT_ONCE = 10_000


class Text(Protocol):
    @property
    def name(self) -> str: ...

    def lines(self) -> Iterator[str]: ...

    def stamp(self) -> str:
        """Changes when the text does."""


@dataclass(frozen=True)
class _TextFile:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def lines(self) -> Iterator[str]:
        """A very long line comes in parts, each but the last a `LinePart`."""
        rest, in_line = "", False  # the word that the last part cut through
        try:
            with self.path.open(encoding="utf-8-sig") as stream:
                while part := stream.readline(limits.WORD_CHARACTERS):
                    if "\0" in part:  # UTF-16 without a byte-order mark is valid UTF-8.
                        raise UnicodeError
                    line, in_line = rest + part, len(part) == limits.WORD_CHARACTERS and not part.endswith("\n")
                    rest = line.rsplit(maxsplit=1)[-1] if in_line and not line[-1].isspace() else ""
                    if len(rest) >= limits.WORD_CHARACTERS:
                        raise UserError(
                            f"{self.path} has a word of over {len(part):,} characters; put spaces between words."
                        )
                    yield LinePart(line.removesuffix(rest)) if in_line else line
        except UnicodeError as error:
            raise UserError(f"{self.path} is not UTF-8 text; save it as UTF-8.") from error
        if in_line:
            yield rest

    def stamp(self) -> str:
        def read() -> str:
            with self.path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        return once(self, read)


@dataclass(frozen=True)
class _Rows:
    dataset: Any
    name: str

    def lines(self) -> Iterator[str]:
        """A row is a line, with or without its end. An empty row is a blank line, and counts."""
        column = pick_column(self.dataset, ["text"], self.name)
        try:
            for batch in self.dataset.select_columns(column).iter(_ROWS_AT_ONCE):
                for row in batch[column]:
                    if not isinstance(row, str):
                        raise UserError(f"A row of {self.name} holds {row!r}; store a blank line as an empty text.")
                    yield from split_lines(row.removeprefix("\ufeff") or "\n")
        except UnicodeError as error:
            raise UserError(f"A row of {self.name} is not UTF-8 text; store it as UTF-8.") from error

    def stamp(self) -> str:
        return dataset_stamp(self.dataset)


@dataclass(frozen=True, kw_only=True)
class Corpus(Options):
    key_prefix = "data"

    root: Name | None = None
    train_split: Name = "train"
    val_split: Name | None = None
    test_split: Name = "test"

    def train(self) -> Text:
        return self._split([self.train_split], "train_split")

    def validation(self) -> Text:
        return self._split(VALIDATION_NAMES[::-1] if self.val_split is None else [self.val_split], "val_split")

    def test(self) -> Text:
        others = VALIDATION_NAMES if self.test_split == "validation" else ()
        return self._split([self.test_split, *others], "test_split")

    def _split(self, spellings: Sequence[Name], key: str) -> Text:
        if self.root is None:
            raise UserError(
                f"data.root is not set; give the text's folder, or set DATA_ROOT to its parent. {GETTING_THE_DATA}"
            )
        root, names = self.root, [str(name) for name in spellings]
        if not HUB_PREFIX.match(root):
            folder = Path(root).expanduser()
            if not folder.is_dir():
                raise UserError(
                    f"There is no folder {folder}; set data.root to the splits' folder, or to hf:<name>. "
                    f"{GETTING_THE_DATA}"
                )
            files = [place / form.format(name) for place in _places(folder) for name in names for form in _FILE_NAMES]
            if file := next((file for file in files if file.is_file()), None):
                return _TextFile(file)
            if not find_shards(folder):
                raise UserError(
                    f"{folder} has no split '{names[0]}' ({files[0].name}, {files[1].name} or parquet files); "
                    f"add it, or name another with data.{key}."
                )
            root = str(folder)
        splits = DatasetSplits(root, _HUB_CONFIGS)
        split = splits.find(names, key)
        return _Rows(splits.open(split), splits.origin(split))


def _places(folder: Path) -> list[Path]:
    """The archive unpacks into a folder of its own."""
    return [folder, folder / "wikitext-103"]
