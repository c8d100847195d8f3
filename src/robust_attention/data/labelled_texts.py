"""Labelled sentences or pairs: the `data.*` options, the columns, and how the labels meet a model's classes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from robust_attention.core.caching import once
from robust_attention.core.validation import as_list, require_integer
from robust_attention.data.hub import VALIDATION_NAMES
from robust_attention.data.text_tables import Row, open_split
from robust_attention.errors import UserError, some_of
from robust_attention.hashing import digest

_VALIDATION_NAMES = ("dev", *VALIDATION_NAMES)
_TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    *((name,) for name in ("sentence", "text", "review", "content")),
)
_LABEL_COLUMNS = ("label", "gold_label", "labels", "is_duplicate", "sentiment", "class", "category", "target")
_NO_LABEL = ("", "-1", "-")


@dataclass(frozen=True)
class LabelledTexts:
    origin: str
    texts: list[tuple[str, ...]]  # each a sentence, or a pair
    labels: list[str]  # as they are written
    names: Sequence[str] = ()  # of the labels 0, 1, …, if the data gives some

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.texts, self.labels])

    @property
    def classes(self) -> list[str]:
        """For a model that is trained on it."""
        found = set(self.labels)
        are_numbers = all(re.fullmatch(r"-?\d+", label) for label in found)
        return list(self.names) or sorted(found, key=int if are_numbers else None)

    def rows_in(self, classes: Sequence[str], given: Sequence[Any] | None, key: str) -> tuple[list[int], str | None]:
        """Each sample's place among a model's classes, and a sentence on it if that rests on their order.

        Args:
            given: the data's label for each class, from the option `key`.
        """
        if given is not None and len(given) != len(classes):
            raise UserError(f"{key} must give one label for each of the model's classes ({some_of(list(classes), 6)}).")
        wanted = {str(name).casefold(): row for row, name in enumerate(classes if given is None else given)}
        found = sorted(set(self.labels))
        named = [self.names[int(label)] for label in found] if self.names else found
        for spelling in (named, found):
            if all(name.casefold() in wanted for name in spelling):
                rows = {label: wanted[name.casefold()] for label, name in zip(found, spelling, strict=True)}
                return [rows[label] for label in self.labels], None
        are_places = set(found) <= set(map(str, range(len(classes)))) and not self.names
        if given is None and are_places and not any(name.isdecimal() for name in classes):
            order = some_of([f"{row} is {name}" for row, name in enumerate(classes)], 6)
            return list(map(int, self.labels)), f"The labels are taken for the model's outputs in their order: {order}."
        raise UserError(
            f"The labels of {self.origin} ({some_of(named, 6)}) are not the model's "
            f"({some_of(list(map(str, given or classes)), 6)}); give {key}=[...] with the data's label for each of "
            "the model's classes, or data of the model's task."
        )


@dataclass(frozen=True, kw_only=True)
class TextData:
    """The `data.*` options."""

    root: str | None = None
    train_split: str = "train"
    val_split: str | None = None
    text_columns: Sequence[str] | str | None = None
    label_column: str | None = None
    labels: Sequence[Any] | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            require_integer("data.max_tokens", self.max_tokens)
        if self.text_columns is not None and len(as_list(self.text_columns)) not in (1, 2):
            raise UserError("data.text_columns takes one column, or two for a pair; write it as [premise,hypothesis].")
        if self.labels is not None:
            require_labels("data.labels", self.labels)

    @property
    def split_title(self) -> str:
        if self.root is not None and Path(self.root).is_file():
            return Path(self.root).name
        return "validation" if self.val_split in (None, *_VALIDATION_NAMES) else str(self.val_split)

    def train(self) -> LabelledTexts:
        if self.root is not None and Path(self.root).is_file():
            raise UserError(f"{self.root} is one file, and training needs two splits; set data.root to their folder.")
        return self._split([str(self.train_split)], "train_split")

    def validation(self) -> LabelledTexts:
        return self._split(_VALIDATION_NAMES if self.val_split is None else [str(self.val_split)], "val_split")

    def _split(self, names: Sequence[str], key: str) -> LabelledTexts:
        if self.root is None:
            raise UserError("data.root is not set; give the folder of the splits, such as SST-2's, or hf:<name>.")
        columns = None if self.text_columns is None else list(map(str, as_list(self.text_columns)))

        def read() -> LabelledTexts:
            origin, rows, label_names = open_split(str(self.root), names, key)
            return from_rows(origin, rows, label_names, columns, self.label_column)

        return once((self.root, tuple(names), repr(columns), self.label_column), read)


def require_labels(key: str, labels: object) -> None:
    if isinstance(labels, str) or not isinstance(labels, Sequence) or len(labels) < 2:
        raise UserError(f"{key} is {labels!r}; give a list of two labels or more, such as [neg,pos].")
    if len({str(label).casefold() for label in labels}) < len(labels):
        raise UserError(f"{key} has a label twice; give one for each of the model's classes.")


def from_rows(
    origin: str,
    rows: Iterator[Row],
    label_names: Mapping[str, Sequence[str]],
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
) -> LabelledTexts:
    texts, labels, unlabelled = [], [], []
    columns: Sequence[str] = ()
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise UserError(f"In {origin}, {place} is no object; give one with a text and a label.")
        if not columns:
            columns = _choose_columns(origin, list(row), text_columns, label_column)
        *sentences, label = (row.get(column) for column in columns)
        if not all(isinstance(sentence, str) for sentence in sentences):
            raise UserError(f"In {origin}, {place} has no text in {' and '.join(columns[:-1])}; mend it.")
        texts.append(tuple(str(sentence).strip() for sentence in sentences))
        labels.append(_spell_label(label, f"In {origin}, {place}"))
        if labels[-1] in _NO_LABEL:
            unlabelled.append(place)
    if not texts:
        raise UserError(f"{origin} has no samples; give a split with some.")
    for column, sentences_in_it in zip(columns, zip(*texts, strict=True), strict=False):
        if not any(sentences_in_it):
            raise UserError(f"In {origin}, the column {column} is empty; name the text's with data.text_columns.")
    names = label_names.get(columns[-1], ())
    if len(unlabelled) == len(texts):
        raise _unlabelled(origin)
    if names and (unknown := sorted(set(labels) - {*map(str, range(len(names))), *_NO_LABEL})):
        raise UserError(f"{origin} has the label {some_of(unknown)}; give the numbers 0 to {len(names) - 1}.")
    is_polarity = not names and set(labels) in ({"-1", "1"}, {"-1", "0", "1"})  # There, -1 means negative.
    if unlabelled and not is_polarity:
        raise UserError(f"In {origin}, there is no label in {some_of(unlabelled)}; label or remove those samples.")
    return LabelledTexts(origin, texts, labels, names)


def _unlabelled(origin: str) -> UserError:
    return UserError(
        f"{origin} has no labels, as a benchmark's test split often has none; choose a labelled split with "
        "data.val_split, or name the labels' column with data.label_column."
    )


def _spell_label(label: object, where: str) -> str:
    """A spreadsheet or a data frame may have turned 1 into 1.0, and a missing label into NaN."""
    text = "" if label is None else str(label).strip()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        if not isinstance(label, list | dict):
            return text
        number = math.inf
    if math.isnan(number):
        return ""
    if not number.is_integer():
        raise UserError(f"{where} has the label {text}; give each sample one class, as a name or a whole number.")
    return str(int(number))


def _choose_columns(
    origin: str, columns: list[str], text_columns: Sequence[str] | None, label_column: str | None
) -> list[str]:
    """Those of the text, and then that of the label. Their case does not matter."""
    known, listed = {name.casefold(): name for name in columns}, some_of([name[:30] for name in columns], 6)
    choices = _TEXT_COLUMNS if text_columns is None else [[name.casefold() for name in text_columns]]
    texts = next((choice for choice in choices if known.keys() >= set(choice)), None)
    if texts is None:
        wanted = "sentence, text or the like" if text_columns is None else " and ".join(text_columns)
        raise UserError(
            f"The columns of {origin} ({listed}) do not include {wanted}; name the text's with data.text_columns. "
            "A table needs a header line."
        )
    if label_column is not None and str(label_column).casefold() not in known:
        raise UserError(f"{origin} has no column {label_column}; set data.label_column to one of {listed}.")
    labels = _LABEL_COLUMNS if label_column is None else [str(label_column).casefold()]
    label = next((name for name in labels if name in known), None)
    if label is None:
        raise _unlabelled(origin)
    return [known[name] for name in (*texts, label)]
