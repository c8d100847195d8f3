"""What a table file asks for. `docs/report.md` has the keys."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from robust_attention.errors import UserError
from robust_attention.options import require_choice, require_flag, require_integer, require_known

Where = dict[str, str]  # each key's value, as it was typed


@dataclass(frozen=True)
class RowSpec:
    name: str
    where: Where = field(default_factory=dict)
    quoted: str | None = None  # the source of `values`
    values: dict[int, float] = field(default_factory=dict)  # by the column's place
    cite: str = ""  # a BibTeX key


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    suite: str
    metric: str | None = None
    where: Where = field(default_factory=dict)
    group: str = ""

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


@dataclass(frozen=True)
class TableSpec:
    rows: list[RowSpec]
    columns: list[ColumnSpec]
    caption: str = ""
    label: str = ""
    where: Where = field(default_factory=dict)
    spread: str = "ci95"
    decimals: int = 2
    baseline: str | None = None  # a row's name; if given, the differences from it are a second table
    other_rows: bool = False
    skip_missing: bool = False
    exact: bool = False  # whether a setting that no `where` names must be the task's default
    notes: bool = True
    wide: bool | None = None  # whether it spans both columns of a page; None: if it has to

    def without(self, part: RowSpec | ColumnSpec) -> Self:
        if isinstance(part, RowSpec):
            rows = [row for row in self.rows if row != part]
            return replace(self, rows=rows, baseline=None if part.name == self.baseline else self.baseline)
        gone = self.columns.index(part)
        rows = [
            replace(row, values={at - (at > gone): value for at, value in row.values.items() if at != gone})
            for row in self.rows
        ]
        return replace(self, rows=rows, columns=[column for column in self.columns if column != part])

    @classmethod
    def from_dict(cls, content: Any) -> Self:
        if content is None:
            raise UserError("The table is empty; give it the keys rows and columns.")
        _require_keys("The table", content, tuple(one.name for one in fields(cls)), ("rows", "columns"))
        columns = [_column(entry) for entry in _entries(content, "columns")]
        rows = [_row(entry, columns) for entry in _entries(content, "rows")]
        _require_distinct("columns", [column.title for column in columns])
        _require_distinct("rows", [row.name for row in rows if row.quoted is None])
        measured = [row.name for row in rows if row.quoted is None]
        label, baseline = _latex_key(content, "label"), _text(content, "baseline") or None
        if not measured:
            raise UserError("Every row is quoted; add one with `where`, for runs of your own.")
        decimals = require_integer("decimals", content.get("decimals", 2), minimum=0)
        if decimals > 9:
            raise UserError(f"decimals is {decimals}; give at most 9.")
        return cls(
            rows,
            columns,
            caption=_text(content, "caption"),
            label=label,
            where=_where(content),
            spread=require_choice("spread", content.get("spread", "ci95"), ("ci95", "std", "none")),
            decimals=decimals,
            baseline=baseline and require_choice("baseline", baseline, measured),
            other_rows=require_flag("other_rows", content.get("other_rows", False)),
            skip_missing=require_flag("skip_missing", content.get("skip_missing", False)),
            exact=require_flag("exact", content.get("exact", False)),
            notes=require_flag("notes", content.get("notes", True)),
            wide=require_flag("wide", content["wide"]) if "wide" in content else None,
        )


def _entries(content: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(content[key], list) or not content[key]:
        raise UserError(f"`{key}` is no list; start each of its lines with `- `.")
    return content[key]


def _require_keys(owner: str, entry: Any, known: tuple[str, ...], needed: tuple[str, ...]) -> None:
    if not isinstance(entry, Mapping):
        raise UserError(f"{owner} is {entry!r}; give it the keys {' and '.join(needed)}.")
    for key, value in entry.items():
        if key not in known and value is None:  # YAML has ended a text at its comma.
            raise UserError(f"{owner} has a stray '{key}'; inside {{ }}, put quotes round a text that has a comma.")
    require_known(owner, entry, known)
    for key in needed:
        if entry.get(key) is None:
            raise UserError(f"{owner} has no `{key}`; add it.")


def _require_distinct(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {what} are named '{name}'; rename one.")


def _text(entry: Mapping[str, Any], key: str) -> str:
    value = entry.get(key)
    if isinstance(value, Mapping | list):
        raise UserError(f"`{key}` is {value}, and should be text; put it in quotes.")
    return "" if value is None else " ".join(str(value).split())


def _latex_key(entry: Mapping[str, Any], key: str) -> str:
    """It goes into the LaTeX as it is."""
    text = _text(entry, key)
    if not re.fullmatch(r"[\w:./+-]*", text, re.ASCII):
        raise UserError(f"`{key}` is '{text}'; use letters, digits and : . - _ in it.")
    return text


def _where(entry: Mapping[str, Any]) -> Where:
    if isinstance(entry.get("where"), Mapping | list):
        raise UserError(f"`where` is {entry['where']}; write it as words, such as `where: attention=rpc seed=0`.")
    where: Where = {}
    for word in re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|\S)+", _text(entry, "where")):
        key, _, value = word.partition("=")
        if not key or not value:
            raise UserError(f"`where` has '{word}'; write key=value words, such as attention=rpc.")
        if key == "seed" and (ends := re.fullmatch(r"range\((?:(\d+), ?)?(\d{1,4})\)", value)):
            value = ",".join(map(str, range(int(ends[1] or 0), int(ends[2]))))
        if where.setdefault(key, value) != value:
            raise UserError(f"`where` has {key} twice; keep one.")
    return where


def _column(entry: Any) -> ColumnSpec:
    _require_keys(f"The column {_name(entry)}", entry, ("name", "suite", "metric", "where", "group"), ("name", "suite"))
    name, suite, metric, group = (_text(entry, key) for key in ("name", "suite", "metric", "group"))
    return ColumnSpec(name, suite, metric or None, _where(entry), group)


def _row(entry: Any, columns: list[ColumnSpec]) -> RowSpec:
    owner = f"The row {_name(entry)}"
    if not isinstance(entry, Mapping) or not entry.keys() & {"quoted", "values"}:
        _require_keys(owner, entry, ("name", "where", "cite", "quoted", "values"), ("name", "where"))
        return RowSpec(_text(entry, "name"), _where(entry), cite=_latex_key(entry, "cite"))
    _require_keys(
        f"{owner}, which is quoted,", entry, ("name", "quoted", "values", "cite"), ("name", "quoted", "values")
    )
    if not isinstance(entry["values"], Mapping) or not _text(entry, "quoted"):
        raise UserError(f"{owner} needs a source and values by column, as in `values: {{{columns[0].name}: 71.49}}`.")
    values = {}
    for name, value in entry["values"].items():
        places = [place for place, column in enumerate(columns) if str(name) in (column.title, column.name)]
        if len(places) != 1:
            titles = ", ".join(f"'{column.title}'" for column in columns)
            raise UserError(f"{owner} has a value for '{name}', which is not one column; choose from {titles}.")
        values[places[0]] = _number(owner, name, value)
    return RowSpec(_text(entry, "name"), quoted=_text(entry, "quoted"), values=values, cite=_latex_key(entry, "cite"))


def _number(owner: str, column: str, value: Any) -> float:
    try:
        number = float(str(value).replace("−", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{owner} has {value!r} for '{column}'; give a number such as 71.49, or leave it out.")
    return number


def _name(entry: Any) -> str:
    return f"'{entry['name']}'" if isinstance(entry, Mapping) and "name" in entry else str(entry)
