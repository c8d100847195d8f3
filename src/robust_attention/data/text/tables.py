"""Finds a split's file, and reads its rows: TSV, CSV, JSON Lines, parquet, fastText's form, or a set on the Hub."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from robust_attention.data.hub import HUB_PREFIX, DatasetSplits
from robust_attention.data.text.words import split_lines
from robust_attention.errors import GETTING_THE_DATA, UserError, first_line, some_of
from robust_attention.files import read_text, visible_files

_FILE = re.compile(r"(?P<stem>.*?)\.(?P<kind>(tsv|csv|jsonl|json|txt)(?=(\.gz)?$)|parquet$)(\.gz)?", re.IGNORECASE)
_FASTTEXT = "__label__"
Row = tuple[str, Mapping[str, Any]]  # where it stands, and its fields
IsHeader = Callable[[list[str]], bool]

_SEPARATORS = "\t,;|"
_EXCELS_SEPARATOR = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_MOST_TITLE_LINES = 20
TOTAL = re.compile(r"(grand )?(totals?|sum|count|average|mean)( rows| count)?:? ?[\d.,]*", re.IGNORECASE)
# How pandas and Excel write a field of a TSV: in quotes if it has a quote, or for Excel a comma or a semicolon.
_WRITTEN_FIELD = re.compile(r'[^"]*|"(?=.*[",;].*")([^"]|"")*"')


def open_split(
    root: str, names: Sequence[str], key: str, is_header: IsHeader
) -> tuple[str, Iterator[Row], dict[str, list[str]]]:
    """Its name for messages, its rows, and the names of the labels in each column that has some.

    Args:
        is_header: says whether the fields of a table's line name the columns that are needed.
    """
    if HUB_PREFIX.match(root):
        splits = DatasetSplits(root)
        split = splits.find(sorted(names, key="validation".__ne__), key)
        dataset = splits.open(split)
        return splits.origin(split), numbered(dataset, "row"), _label_names(dataset.features)
    files = _find_files(Path(root), names, key)
    if files[0].suffix.lower() != ".parquet":
        return str(files[0]), _read_rows(files[0], is_header), {}
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.concat_tables(pyarrow.parquet.ParquetFile(file).read() for file in files)
    except pyarrow.ArrowException as error:
        raise UserError(f"{files[0]} cannot be read ({first_line(error)}); fetch it again.") from error
    features = datasets.Features.from_arrow_schema(table.schema)
    return str(files[0]), numbered(table.to_pylist(), "row"), _label_names(features)


def _label_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    return {column: list(kind.names) for column, kind in features.items() if hasattr(kind, "names")}


def numbered(rows: Any, unit: str) -> Iterator[Row]:
    return ((f"{unit} {number:,}", row) for number, row in enumerate(rows, 1))


def _find_files(root: Path, names: Sequence[str], key: str) -> list[Path]:
    """The file whose name is the split's, or else has it as a word. Only parquet comes in several shards."""
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise UserError(
            f"There is no folder {root}; set data.root to the splits' folder, or to hf:<name>. {GETTING_THE_DATA}"
        )
    stems = {
        file: found["stem"].lower() for file in sorted(visible_files(root)) if (found := _FILE.fullmatch(file.name))
    }
    for pattern in ("{}", r"(.*[^a-z])?{}([^a-z].*)?"):
        for name in names:
            files = [
                file for file, stem in stems.items() if re.fullmatch(pattern.format(re.escape(name.lower())), stem)
            ]
            files = [file for file in files if len(file.parts) == min(len(one.parts) for one in files)]
            if files:
                return _one_split(files, root, key)
    raise UserError(
        f"{root} has no split '{names[0]}' (a .tsv, .csv, .jsonl, .parquet or .txt file with that in its name); "
        f"add it, or name another with data.{key}."
    )


def _one_split(files: list[Path], root: Path, key: str) -> list[Path]:
    shards = [re.fullmatch(r"(.*)-\d+-of-(\d+).*\.parquet", str(file)) for file in files]
    if shards[0] is not None and all(shard and shard.groups() == shards[0].groups() for shard in shards):
        if len(files) != (total := int(shards[0][2])):
            raise UserError(f"Of the {total} shards of {shards[0][1]}, {len(files)} are there; fetch all.")
    elif len(files) > 1:
        listed = some_of([str(file.relative_to(root)) for file in files])
        raise UserError(
            f"{root} has several files of one split ({listed}); set data.{key} to the name of one, without its "
            "suffix, or keep one in data.root."
        )
    return files


def _read_rows(file: Path, is_header: IsHeader) -> Iterator[Row]:
    found, text = _FILE.fullmatch(file.name), read_text(file)
    if found is None:
        raise UserError(f"{file} has no suffix that says what it is; end it in .tsv, .csv, .jsonl, .parquet or .txt.")
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8.
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8.")
    kind = found["kind"].lower()
    if text.lstrip().startswith(_FASTTEXT):
        return _fasttext_rows(file, text)
    return _json_rows(file, text) if kind.startswith("json") else _table_rows(file, text, is_header)


def _filled_lines(text: str) -> Iterator[tuple[str, str]]:
    return ((f"line {number:,}", line.strip()) for number, line in enumerate(split_lines(text), 1) if line.strip())


def _fasttext_rows(file: Path, text: str) -> Iterator[Row]:
    for place, line in _filled_lines(text):
        label, sentence, *_ = [*line.split(maxsplit=1), ""]
        if not label.startswith(_FASTTEXT) or sentence.startswith(_FASTTEXT) or re.search("[,;]", label):
            raise UserError(f"In {file}, {place} must start with one {_FASTTEXT}<name> and a space; mend it.")
        yield place, {"label": label.removeprefix(_FASTTEXT), "text": sentence}


def _json_rows(file: Path, text: str) -> Iterator[Row]:
    for place, line in _filled_lines(text):
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"In {file}, {place} is no JSON ({first_line(error)}); give an object on each line."
            ) from error


def _table_rows(file: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    lines = list(split_lines(text))
    start, separator = _find_header(lines, is_header)
    lines = lines[start:]
    if separator != "\t" or _is_quoted(lines):
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        fix = f"put a text with {'a tab' if separator == chr(9) else repr(separator)} into quotes"
    else:
        reader = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        fix = "keep tabs and line breaks out of the texts, or save it as CSV"
    limit = csv.field_size_limit(max(len(text), 1))
    try:
        rows = [(start + reader.line_num, fields) for fields in reader if any(map(str.strip, fields))]
    except csv.Error as error:
        raise UserError(f"In {file}, line {start + reader.line_num:,} cannot be read ({error}); mend it.") from error
    finally:
        csv.field_size_limit(limit)
    header = [name.strip() for name in rows[0][1]] if rows else []
    for number, fields in rows[1:]:
        if [name.strip() for name in fields] == header:  # Files that were joined repeat it.
            continue
        if len(fields) == 1 and TOTAL.fullmatch(fields[0].strip()):
            fields += [""] * (len(header) - 1)
        if any(map(str.strip, fields[len(header) :])) or any(header[len(fields) :]):
            counts = f"{len(fields)} field(s), and the header {len(header)}"
            raise UserError(f"In {file}, line {number:,} has {counts}; {fix}.")
        yield f"line {number:,}", dict(zip(header, fields, strict=False))


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The first line that names the columns, and the separator with which it does. What is above it is a title."""
    filled = [(place, line) for place, line in enumerate(lines[:_MOST_TITLE_LINES]) if line.strip()] or [(0, "")]
    separators = _SEPARATORS
    if len(filled) > 1 and (named := _EXCELS_SEPARATOR.fullmatch(filled[0][1])):
        filled, separators = filled[1:], named[1]
    for (place, line), separator in product(filled, separators):
        with suppress(csv.Error):
            if is_header(
                [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            ):
                return place, separator
    # Its columns will be refused by name.
    place, line = next((one for one in filled if set(one[1]) & set(separators)), filled[0])
    return place, max(separators, key=line.count)


def _is_quoted(lines: list[str]) -> bool:
    """Whether a TSV's quotes are a writer's. In GLUE's files they are part of the text, and follow no such rule."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    if not rows or any(name.startswith('"') for name in rows[0]):
        return bool(rows)
    if all(len(row) == len(rows[0]) for row in rows):
        return all(_WRITTEN_FIELD.fullmatch(field) for row in rows for field in row)
    try:  # A text may have a tab or a line break within its quotes.
        return all(len(row) == len(rows[0]) for row in csv.reader(lines, delimiter="\t", strict=True) if row)
    except csv.Error:
        return False
