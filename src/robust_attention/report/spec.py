"""What a table asks for: read from a table file, or generated for the plain report. `docs/report.md` has the keys."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval
from pydantic import StringConstraints

from robust_attention.errors import UserError
from robust_attention.options import Name, OneOrMore, Options, as_list, require_choice, require_known
from robust_attention.report.experiments import USUAL_BASELINES, Experiment, Score, TaskResults

Where = dict[str, str]  # each key's value, as it was typed
Words = Annotated[str, "text, in quotes"]
# It goes into the LaTeX as it is.
LatexKey = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_:./+-]*$"), "only letters, digits and : . - _"]

Decimals = Annotated[int, Interval(ge=0, le=9)]
UNITS = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}

_NOT_IN_A_FILE = ("experiment_id", "protocol_hash", "quoted_rows", "task", "baseline_is_guess")


@dataclass(frozen=True, kw_only=True)
class _AnyRow(Options):
    name: Words
    latex: Words = ""  # takes the name's place in LaTeX, as it is
    cite: LatexKey = ""
    group: Words = ""  # a heading over neighbouring rows
    rule: bool = False  # above it


@dataclass(frozen=True, kw_only=True)
class RowSpec(_AnyRow):
    where: Where
    experiment_id: str = ""  # a generated row names its experiment, and needs no `where`


@dataclass(frozen=True, kw_only=True)
class QuotedRowSpec(_AnyRow):
    quoted: Words  # the source
    values: dict[str, tuple[float, float | None]]  # by the column's title: the figure, and any ± after it


@dataclass(frozen=True, kw_only=True)
class ColumnSpec(Options):
    """It shows the score of a `suite`, a `cost`, or the `mean` of other columns."""

    name: Words
    suite: Words = ""
    metric: Words = ""  # by default the suite's main one
    corruption: OneOrMore[str] | None = None
    severity: OneOrMore[float] | None = None
    cost: Literal["parameters", "macs", "samples_per_second", "peak_memory"] | None = None
    mean: Annotated[list[Name] | None, "a list of other columns' names"] = None
    where: Where = field(default_factory=dict)
    decimals: Decimals | None = None
    latex: Words = ""
    group: Words = ""  # a heading
    group_latex: Words = ""
    protocol_hash: str = ""  # a generated column names its score, and needs no `where`

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.suite, self.cost, self.mean))) != 1:
            raise UserError(f"The column '{self.title}' needs one of `suite`, `cost` and `mean`; give just one.")
        of_a_suite = {"metric": self.metric, "corruption": self.corruption, "severity": self.severity}
        for key, value in (of_a_suite | {"where": self.mean and self.where}).items():
            if value and not self.suite:
                raise UserError(f"The column '{self.title}' has no `suite`, so `{key}` would do nothing; remove it.")

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name

    @property
    def part(self) -> tuple[list[str], list[float]] | None:
        """The corruptions and the severities that it is narrowed to, if any."""
        if self.corruption is None and self.severity is None:
            return None
        corruptions, severities = ([] if one is None else as_list(one) for one in (self.corruption, self.severity))
        return corruptions, severities


@dataclass(frozen=True, kw_only=True)
class TableSpec(Options):
    rows: list[RowSpec]
    columns: list[ColumnSpec]
    caption: Words = ""
    caption_latex: Words = ""
    label: LatexKey = ""
    where: Where = field(default_factory=dict)
    spread: Literal["ci95", "std", "none"] = "ci95"
    decimals: Decimals = 2
    emphasis: Literal["significant", "rank", "none"] = "significant"
    baseline: Words = ""  # a row's name
    differences: Literal["table", "cell"] = "table"  # from the baseline: in a second table, or after each mean
    bare: bool = False  # whether the LaTeX is only a `tabular`
    other_rows: bool = False
    skip_missing: bool = False
    exact: bool = False  # whether a setting that no `where` names must be the task's default
    notes: bool = True
    wide: bool | None = None  # whether it spans both columns of a page; None: if it has to
    quoted_rows: list[QuotedRowSpec] = field(default_factory=list)  # a file has them among its `rows`
    task: str = ""  # of a generated table
    baseline_is_guess: bool = False  # whether another row of a generated table had as good a claim

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.baseline:
            require_choice("baseline", self.baseline, [row.name for row in self.rows])

    @property
    def is_plain(self) -> bool:
        """Whether it was generated for the plain report."""
        return bool(self.task)

    @classmethod
    def from_dict(cls, content: Any) -> Self:
        """From the content of a table file."""
        if content is None:
            raise UserError("The table is empty; give it the keys rows and columns.")
        given = _read_keys(cls, "The table", content)
        if given.get("differences") == "cell" and not given.get("baseline"):
            raise UserError("`differences` needs a row to differ from; name it as `baseline`.")
        columns = [
            ColumnSpec(**_read_keys(ColumnSpec, f"The column {_name(entry)}", entry))
            for entry in _entries(given, "columns")
        ]
        columns = [_with_titles_of_parts(column, columns) for column in columns]
        rows, quoted_rows = [], []
        for entry in _entries(given, "rows"):
            if isinstance(entry, Mapping) and ("quoted" in entry or "values" in entry):
                quoted_rows.append(_read_quoted_row(entry, columns))
            else:
                rows.append(RowSpec(**_read_keys(RowSpec, f"The row {_name(entry)}", entry)))
        _require_distinct("columns", [column.title for column in columns])
        _require_distinct("rows", [row.name for row in rows])
        if not rows:
            raise UserError("Every row is quoted; add one with `where`, for runs of your own.")
        given.update(rows=rows, quoted_rows=quoted_rows, columns=columns)
        return cls(**given)


def _read_keys(kind: type[Options], owner: str, entry: Any) -> dict[str, Any]:
    """The arguments for `kind`, which checks their values. Each text is put on one line, and `where` is parsed."""
    declared = {one.name: one for one in fields(kind) if one.name not in _NOT_IN_A_FILE}
    needed = [key for key, one in declared.items() if one.default is MISSING and one.default_factory is MISSING]
    if not isinstance(entry, Mapping):
        raise UserError(f"{owner} is {entry!r}; give it the keys {' and '.join(needed)}.")
    for key, value in entry.items():
        if key not in declared and value is None:  # YAML has ended a text at its comma.
            raise UserError(f"{owner} has a stray '{key}'; inside {{ }}, put quotes round a text that has a comma.")
    require_known(owner, entry, declared)
    for key in needed:
        if entry.get(key) is None:
            raise UserError(f"{owner} has no `{key}`; add it.")
    given = dict(entry)
    for key, value in entry.items():
        if key == "where":
            given[key] = _read_where(value)
        elif declared[key].type in (Words, LatexKey) and not isinstance(value, Mapping | list):
            given[key] = _one_line(value)
    return given


def _one_line(value: Any) -> str:
    return "" if value is None else " ".join(str(value).split())


def _read_where(text: Any) -> Where:
    if isinstance(text, Mapping | list):
        raise UserError(f"`where` is {text}; write it as words, such as `where: attention=rpc seed=0`.")
    where: Where = {}
    for word in re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|\S)+", _one_line(text)):
        key, _, value = word.partition("=")
        if not key or not value:
            raise UserError(f"`where` has '{word}'; write key=value words, such as attention=rpc.")
        if key == "seed" and (ends := re.fullmatch(r"range\((?:(\d+), ?)?(\d{1,4})\)", value)):
            value = ",".join(map(str, range(int(ends[1] or 0), int(ends[2]))))
        if where.setdefault(key, value) != value:
            raise UserError(f"`where` has {key} twice; keep one.")
    return where


def _read_quoted_row(entry: Mapping[str, Any], columns: Sequence[ColumnSpec]) -> QuotedRowSpec:
    owner = f"The row {_name(entry)}"
    given = _read_keys(QuotedRowSpec, f"{owner}, which is quoted,", entry)
    if not isinstance(given["values"], Mapping) or not given["quoted"]:
        raise UserError(f"{owner} needs a source and values by column, as in `values: {{{columns[0].name}: 71.49}}`.")
    values = {}
    for name, value in given["values"].items():
        values[_find_column(f"{owner} has a value for", name, columns).title] = _read_figure(owner, name, value)
    given["values"] = values
    return QuotedRowSpec(**given)


def _read_figure(owner: str, name: str, value: Any) -> tuple[float, float | None]:
    numbers = []
    for text in re.split(r"±|\+/?-", str(value).replace("−", "-"), maxsplit=1):
        text, scale = text.strip(), UNITS.get(text.strip()[-1:])
        try:
            numbers.append(float(text) if scale is None else float(text[:-1]) * scale)
        except ValueError:
            numbers.append(math.nan)
    if not all(map(math.isfinite, numbers)):
        raise UserError(
            f"{owner} has {value!r} for '{name}'; give a number such as 71.49, 71.49 ± 0.2 or 5.7M, or leave it out."
        )
    return numbers[0], numbers[1] if len(numbers) > 1 else None


def _find_column(owner: str, name: Any, columns: Sequence[ColumnSpec]) -> ColumnSpec:
    fitting = [column for column in columns if str(name) in (column.title, column.name)]
    if len(fitting) != 1:
        titles = ", ".join(f"'{column.title}'" for column in columns)
        raise UserError(f"{owner} '{name}', which is not one column; choose from {titles}.")
    return fitting[0]


def _with_titles_of_parts(column: ColumnSpec, columns: Sequence[ColumnSpec]) -> ColumnSpec:
    """A mean may name a column of its own group without that group."""
    if not column.mean:
        return column
    scores, titles = [one for one in columns if one.suite], []
    for name in map(str, column.mean):
        own = [one for one in scores if (one.group, one.name) == (column.group, name)]
        titles.append(_find_column(f"The column '{column.title}' is a mean of", name, own or scores).title)
    return replace(column, mean=titles)


def _entries(given: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(given[key], list) or not given[key]:
        raise UserError(f"`{key}` is no list; start each of its lines with `- `.")
    return given[key]


def _require_distinct(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two {what} are named '{name}'; rename one.")


def _name(entry: Any) -> str:
    return f"'{entry['name']}'" if isinstance(entry, Mapping) and "name" in entry else str(entry)


def plain_specs(tasks: Sequence[TaskResults], baseline: str | None, metrics: Sequence[str] | None) -> list[TableSpec]:
    """A table for each task, with a row for each experiment and a column for each score.

    Args:
        baseline: a row's label, a run's folder, a variant, or `key=value` words.
        metrics: those that get a column; by default each score's headline ones.
    """
    chosen = [None if baseline is None else _find_baseline(task, baseline) for task in tasks]
    if baseline is not None and not any(chosen):
        labels = "; ".join(one.label for task in tasks for one in task.experiments)
        raise UserError(f"No row fits the baseline '{baseline}'; the rows are {labels}.")
    known = sorted({name for task in tasks for score in task.scores for name in score.metrics})
    for name in metrics or ():
        if name not in known:
            raise UserError(f"No score has the metric '{name}'; choose from {', '.join(known)}.")
    specs = []
    for task, experiment in zip(tasks, chosen, strict=True):
        baselines = [experiment] if experiment else _usual_baselines(task)
        spec = TableSpec(
            task=task.name,
            rows=[RowSpec(name=one.label, where={}, experiment_id=one.id) for one in task.experiments],
            columns=[plain_column(score, name) for score in task.scores for name in _shown_metrics(score, metrics)],
            baseline=baselines[0].label,
            baseline_is_guess=len(baselines) > 1,
        )
        specs.append(spec)
    return specs


def plain_column(score: Score, metric: str) -> ColumnSpec:
    arrow = " ↓" if score.metrics[metric].lower_is_better else ""
    return ColumnSpec(
        group=f"{score.title}, partial" if score.example["partial"] else score.title,
        name=score.metrics[metric].title + arrow,
        suite=score.suite,
        metric=metric,
        protocol_hash=score.protocol_hash,
    )


def _shown_metrics(score: Score, wanted: Sequence[str] | None) -> list[str]:
    if wanted:
        return [name for name in score.metrics if name in wanted]
    return [name for name, metric in score.metrics.items() if metric.headline] or [score.example["main_metric"]]


def _usual_baselines(task: TaskResults) -> list[Experiment]:
    """The default baseline, and then the experiments that have as good a claim."""
    experiments = task.experiments
    usual = [one for name in USUAL_BASELINES for one in experiments if one.variant == name]
    # A swap to softmax leaves a published model as it is.
    published = [one for one in experiments if one.is_published and one.attention in ([], ["softmax"])]
    first = (usual or published or experiments)[0]
    unchanged = [one for one in experiments if not (one.weights or one.is_swap or one.is_edited)]
    return [first, *(one for one in unchanged if one is not first and one.variant == first.variant)]


def _find_baseline(task: TaskResults, wanted: str) -> Experiment | None:
    fitting = [one for one in task.experiments if one.label == wanted]
    if not fitting:
        place = Path(wanted).expanduser().resolve()
        fitting = [
            one
            for one in task.experiments
            if not one.weights
            if all(_fits(one, word) for word in wanted.split()) or any(r.path.is_relative_to(place) for r in one.runs)
        ]
    fitting = [one for one in fitting if not one.is_swap] or fitting
    if len(fitting) > 1:
        labels = "; ".join(one.label for one in fitting)
        raise UserError(f"The baseline '{wanted}' fits several rows ({labels}); give one of those labels.")
    return fitting[0] if fitting else None


def _fits(experiment: Experiment, word: str) -> bool:
    key, equals, value = word.partition("=")
    if key == "attention":
        return value == experiment.variant
    if f"attention.{key}" in experiment.facts:  # A label names a variant's options without that prefix.
        key = f"attention.{key}"
    return word in experiment.label.split() or (bool(equals) and experiment.has(key, value))
