"""Labelled sentences or pairs: the `data.*` options, the columns, and how the labels meet a model's classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from robust_attention.caching import once
from robust_attention.data.hub import VALIDATION_NAMES
from robust_attention.data.sampling import choose_holdout, require_one_validation
from robust_attention.data.text.tables import TOTAL, Row, open_split
from robust_attention.errors import UserError, some_of
from robust_attention.hashing import digest
from robust_attention.options import Count, Name, OneOrMore, Options, ShareBelowOne, as_list
from robust_attention.runs.identity import hashes_of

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
# SNLI's, R's, and those of databases and spreadsheets. "none" may well be a class.
_NO_LABEL = re.compile(r"|-|\?|\\N|NA|(?i:n/a|<na>|null|#n/a|#[a-z/0]+[!?])")


@dataclass(frozen=True)
class LabelledTexts:
    origin: str
    texts: list[tuple[str, ...]]  # each a sentence, or a pair
    labels: list[str]  # as they are written
    names: Sequence[str] = ()  # of the labels 0, 1, …, if the data gives some
    left_out: Sequence[str] = ()  # the places of the rows that have no label

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.texts, self.labels])

    def hashes(self) -> np.ndarray:
        """Of each sample's text."""
        return hashes_of("\0".join(sample).encode(errors="surrogatepass") for sample in self.texts)

    @property
    def remark(self) -> str | None:
        if not self.left_out:
            return None
        count, places = len(self.left_out), some_of(list(self.left_out))
        return f"Left out of {Path(self.origin).name}, as they have no label: {count:,} row(s) ({places})."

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
        wanted = {_folded(str(name)): row for row, name in enumerate(classes if given is None else given)}
        found = sorted(set(self.labels))
        named = [self.names[int(label)] for label in found] if self.names else found
        for spelling in (named, found):
            if all(_folded(name) in wanted for name in spelling):
                rows = {label: wanted[_folded(name)] for label, name in zip(found, spelling, strict=True)}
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
class TextData(Options):
    """The `data.*` options."""

    key_prefix = "data"

    root: Name | None = None
    train_split: Name = "train"
    val_split: Name | None = None
    text_columns: OneOrMore[Name] | None = None
    label_column: Name | None = None
    labels: Annotated[Sequence[Any] | None, "a list of two labels or more, such as [neg,pos]"] = None
    max_tokens: Count | None = None
    holdout: ShareBelowOne = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_validation(self.holdout, self.val_split)
        if self.text_columns is not None and len(as_list(self.text_columns)) not in (1, 2):
            raise UserError("data.text_columns takes one column, or two for a pair; write it as [premise,hypothesis].")
        if self.labels is not None:
            require_labels("data.labels", self.labels)

    @property
    def split_title(self) -> str:
        if self.holdout:
            return "holdout"
        if self.root is not None and Path(self.root).is_file():
            return Path(self.root).name
        return "validation" if self.val_split in (None, *_VALIDATION_NAMES) else str(self.val_split)

    def train(self) -> LabelledTexts:
        return self._part_of_train(held_out=False) if self.holdout else self._whole_train()

    def validation(self) -> LabelledTexts:
        if self.holdout:
            return self._part_of_train(held_out=True)
        return self._split(_VALIDATION_NAMES if self.val_split is None else [str(self.val_split)], "val_split")

    def _part_of_train(self, held_out: bool) -> LabelledTexts:
        whole = self._whole_train()
        rows = np.flatnonzero(choose_holdout(whole.labels, self.holdout) == held_out)
        texts, labels = [whole.texts[row] for row in rows], [whole.labels[row] for row in rows]
        return replace(whole, texts=texts, labels=labels, left_out=() if held_out else whole.left_out)

    def _whole_train(self) -> LabelledTexts:
        if self.root is not None and Path(self.root).is_file():
            raise UserError(f"{self.root} is one file, and training needs two splits; set data.root to their folder.")
        return self._split([str(self.train_split)], "train_split")

    def _split(self, names: Sequence[str], key: str) -> LabelledTexts:
        if self.root is None:
            raise UserError("data.root is not set; give the folder of the splits, such as SST-2's, or hf:<name>.")
        columns = None if self.text_columns is None else list(map(str, as_list(self.text_columns)))

        def read() -> LabelledTexts:
            origin, rows, label_names = open_split(str(self.root), names, key, is_header)
            return from_rows(origin, rows, label_names, columns, self.label_column, self.labels)

        def is_header(fields: list[str]) -> bool:
            labels = _LABEL_COLUMNS if self.label_column is None else [str(self.label_column).casefold()]
            return any(name.casefold() in labels for name in fields) and _find_text_columns(fields, columns) is not None

        return once((self.root, tuple(names), repr(columns), self.label_column, repr(self.labels)), read)


def require_labels(key: str, labels: object) -> None:
    if isinstance(labels, str) or not isinstance(labels, Sequence) or len(labels) < 2:
        raise UserError(f"{key} is {labels!r}; give a list of two labels or more, such as [neg,pos].")
    if len({_folded(str(label)) for label in labels}) < len(labels):
        raise UserError(f"{key} has a label twice; give one for each of the model's classes.")


def from_rows(
    origin: str,
    rows: Iterator[Row],
    label_names: Mapping[str, Sequence[str]],
    text_columns: Sequence[str] | None = None,
    label_column: Name | None = None,
    given_labels: Sequence[Any] | None = None,
) -> LabelledTexts:
    """Rows without a label are left out, as are totals at the end."""
    listed = list(rows)
    for place, row in listed:
        if not isinstance(row, Mapping):
            raise UserError(f"In {origin}, {place} is no object; give one with a text and a label.")
    if not listed:
        raise UserError(f"{origin} has no samples; give a split with some.")
    *sentence_columns, label_key = _choose_columns(origin, list(listed[0][1]), text_columns, label_column)
    totals = _totals([row for _, row in listed], sentence_columns, label_key)
    labels = [
        "" if at in totals else _spell_label(row.get(label_key), f"In {origin}, {place}")
        for at, (place, row) in enumerate(listed)
    ]
    names = label_names.get(label_key, ())
    spellings = _class_spellings(origin, labels, names, given_labels)
    texts, kept, left_out = [], [], []
    for (place, row), label in zip(listed, labels, strict=True):
        sentences = [row.get(column) for column in sentence_columns]
        if label not in spellings:
            left_out.append(place)
        elif all(isinstance(sentence, str) for sentence in sentences):
            texts.append(tuple(str(sentence).strip() for sentence in sentences))
            kept.append(spellings[label])
        else:
            raise UserError(f"In {origin}, {place} has no text in {' and '.join(sentence_columns)}; mend it.")
    if not texts:
        raise _unlabelled(origin)
    for column, sentences_in_it in zip(sentence_columns, zip(*texts, strict=True), strict=True):
        if not any(sentences_in_it):
            raise UserError(f"In {origin}, the column {column} is empty; name the text's with data.text_columns.")
    if names and (unknown := sorted(set(kept) - set(map(str, range(len(names)))))):
        raise UserError(f"{origin} has the label {some_of(unknown)}; give the numbers 0 to {len(names) - 1}.")
    words = [label for label in kept if not re.fullmatch(r"-?\d+", label)]
    if given_labels is None and 0 < len(words) < len(kept) / 4:
        raise UserError(
            f"The labels of {origin} are numbers, but for {some_of(sorted(set(words)))}; mend those, "
            "or list all the classes in data.labels."
        )
    return LabelledTexts(origin, texts, kept, names, left_out)


def _folded(label: str) -> str:
    """Equal for labels that differ only in case, in Unicode's forms of a letter, or by a full stop."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _totals(rows: Sequence[Mapping[str, Any]], text_columns: Sequence[str], label_column: str) -> set[int]:
    """The places of a spreadsheet's sums: last rows with a word such as "Total", and a very last one without text."""
    found = set()
    for at in reversed(range(len(rows))):
        cells = {key: "" if value is None else str(value).strip() for key, value in rows[at].items()}
        label, texts = cells.pop(label_column, ""), " ".join(cells.get(key, "?") for key in text_columns).strip()
        is_named = any(map(TOTAL.fullmatch, cells.values()))
        is_named |= bool(TOTAL.fullmatch(label)) and not any(map(str.isalpha, texts))  # A class may be "average".
        if is_named or (not texts and at == len(rows) - 1):
            found.add(at)
        elif not _NO_LABEL.fullmatch(label):
            break
    return found


def _class_spellings(
    origin: str, labels: Sequence[str], names: Sequence[str], given: Sequence[Any] | None
) -> dict[str, str]:
    """The class of each label that stands for one. Of several spellings, the commonest names it."""
    wanted = set() if given is None else set(map(str, given))
    counts = Counter(label for label in labels if label in wanted or not _NO_LABEL.fullmatch(label))
    # The Hub marks a missing label as -1. On a scale such as -1, 0, 1 it means negative.
    is_scale = any(re.fullmatch(r"-\d+", label) for label in counts.keys() - {"-1"}) or (
        len(counts) > 1 and counts.keys() <= {"-1", "0", "1"}
    )
    if (
        not names
        and not wanted
        and counts.keys() == {"-1", "0", "1"}
        and 10 * counts["-1"] < min(counts["0"], counts["1"])
    ):
        raise UserError(
            f"{origin} has the label -1 in only {counts['-1']:,} row(s), so it may be a class or a missing label; "
            "give data.labels=[-1,0,1] to keep those rows, or data.labels=[0,1] to leave them out."
        )
    if names or ("-1" not in wanted if wanted else not is_scale):
        del counts["-1"]
    commonest: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        commonest.setdefault(_folded(label), label)
    return {label: commonest[_folded(label)] for label in counts}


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


def _find_text_columns(columns: list[str], text_columns: Sequence[str] | None) -> Sequence[str] | None:
    choices = _TEXT_COLUMNS if text_columns is None else [[name.casefold() for name in text_columns]]
    return next((choice for choice in choices if set(choice) <= {name.casefold() for name in columns}), None)


def _choose_columns(
    origin: str, columns: list[str], text_columns: Sequence[str] | None, label_column: Name | None
) -> list[str]:
    """Those of the text, and then that of the label. Their case does not matter."""
    known, listed = {name.casefold(): name for name in columns}, some_of([name[:30] for name in columns], 6)
    texts = _find_text_columns(columns, text_columns)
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
