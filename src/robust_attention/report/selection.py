"""Finds the runs and the scores that a table file's rows and columns stand for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple

from robust_attention.errors import UserError, some_of
from robust_attention.report.defaults import GROUPS, IMPLIED, is_same, task_defaults
from robust_attention.report.experiments import Comparison, Row, Score
from robust_attention.report.labels import differing_keys, is_hash
from robust_attention.report.spec import ColumnSpec, RowSpec, TableSpec, Where
from robust_attention.report.table import Column, Seeds
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

# A score that has one of these is another kind of score, so a column must ask for it.
_MUST_BE_NAMED = ("source",)
_SHORTCUTS = ("subset", "samples", "autocast", "tf32", "model_seed")
_ALWAYS_KNOWN = ("seed", "swap", "trained", "checkpoint", "code", "scored_code", "swap_code", "data.digest", *GROUPS)
_NOT_OF_A_RECIPE = (
    "init_from.run",
    "init_from.attention",
    "task",
    "trainer.precision",
    "data.classes",
    "code",
    "scored_code",
    "swap_code",
    "data.digest",
)


class Missing(UserError):
    """The runs have nothing for a row or a column."""

    def __init__(self, part: RowSpec | ColumnSpec, message: str) -> None:
        super().__init__(message)
        self.part = part


class Chosen(NamedTuple):
    """One column of the table."""

    score: Score
    rows: list[Row | None]
    column: Column


@dataclass(frozen=True)
class Selection:
    spec: TableSpec
    comparisons: Sequence[Comparison]

    def rows(self) -> list[RowSpec]:
        """The measured rows. With `other_rows`, one more for each attention that they leave out."""
        named = [row for row in self.spec.rows if row.quoted is None]
        if not self.spec.other_rows:
            return named
        taken = {_attention_where(row) for column in self.columns(named) for row in column.rows if row}
        others = []
        for words in sorted({_attention_where(row) for row in self.all_rows()} - taken - {()}):
            where = dict(words)
            options = (f"{key.removeprefix('attention.')}={value}" for key, value in words if "." in key)
            name = " ".join([*([where["trained"], "→"] if "trained" in where else []), where["attention"], *options])
            is_taken = any(row.name == name for row in named)
            others.append(RowSpec(f"{name} (other runs)" if is_taken else name, where))
        found = [self._column(column, named + others) for column in self.spec.columns]
        return named + [
            row
            for at, row in enumerate(others, len(named))
            if any(one.column.values(at) or one.column.lost_seeds(at) for one in found)
        ]

    def columns(self, rows: Sequence[RowSpec]) -> list[Chosen]:
        if not self.spec.skip_missing:
            self._require_known_keys()
        for row in rows:
            where = self.spec.where | row.where
            if not any(not self._misfits(one, where) for one in self.all_rows()):
                nearest = min(self.all_rows(), key=lambda one: len(self._misfits(one, where)))
                words = [f"{key}={spell(nearest.facts.get(key))}" for key in self._misfits(nearest, where)]
                raise Missing(
                    row,
                    f"No run fits the row '{row.name}' ({_spell(where)}); mend its `where`, or remove it. "
                    f"The nearest run has {some_of(words, 8)}. "
                    f"The runs are: {some_of([one.label for one in self.all_rows()], 20)}.",
                )
        chosen = [self._column(column, rows) for column in self.spec.columns]
        for place, row in enumerate(rows):
            if not any(one.column.values(place) or one.column.lost_seeds(place) for one in chosen):
                raise Missing(
                    row,
                    f"The row '{row.name}' has no score in any column; score its runs with eval, or name in its "
                    "`where` each setting that another `where` names and that it has changed.",
                )
        return chosen

    def all_rows(self) -> list[Row]:
        return [row for one in self.comparisons for row in (*one.rows, *one.lost_rows)]

    def _scores(self, column: ColumnSpec) -> list[tuple[Comparison, Score]]:
        found = [(one, score) for one in self.comparisons for score in one.scores if score.key[0] == column.suite]
        if not found:
            suites = sorted({score.key[0] for one in self.comparisons for score in one.scores})
            raise Missing(
                column,
                f"No run has the suite {column.suite} of the column '{column.title}'; score it with eval, "
                f"or choose from {', '.join(suites)}.",
            )
        return found

    def _split_where(self, column: ColumnSpec) -> tuple[Where, Where]:
        """What a column's `where` says of the runs, and what it says of the suite's options."""
        options = {key for _, score in self._scores(column) for key in _options(score)} | set(_MUST_BE_NAMED)
        of_runs, of_suite = {}, {}
        for key, value in column.where.items():
            name = key.removeprefix(f"suites.{column.suite}.")
            if name != key or (name in options and name != "seed"):
                of_suite[name] = value
            else:
                of_runs[key] = value
        return of_runs, of_suite

    @cached_property
    def _named_keys(self) -> set[str]:
        wheres = [self.spec.where, *(row.where for row in self.spec.rows)]
        return {key for where in wheres + [self._split_where(one)[0] for one in self.spec.columns] for key in where}

    def _require_known_keys(self) -> None:
        known = {key for row in self.all_rows() for key in row.facts} | set(_ALWAYS_KNOWN)
        for key in sorted(self._named_keys - known):
            if any(key in _options(score) for one in self.comparisons for score in one.scores):
                raise UserError(f"{key} is an option of a suite; move it to the `where` of that suite's column.")
            close = sorted(one for one in known if one.endswith(f".{key}")) or get_close_matches(key, known)
            hint = f"; did you mean {' or '.join(close)}?" if close else "; `--format seeds` lists the settings."
            raise UserError(f"`where` has {key}, which is no setting of these runs{hint}")

    def _column(self, column: ColumnSpec, rows: Sequence[RowSpec]) -> Chosen:
        of_runs, of_suite = self._split_where(column)
        scores = [pair for pair in self._scores(column) if column.metric is None or column.metric in pair[1].metrics]
        if not scores:
            metrics = sorted({name for _, score in self._scores(column) for name in score.metrics})
            raise Missing(
                column, f"The column '{column.title}' has metric: {column.metric}; choose from {', '.join(metrics)}."
            )
        wheres = [_joined(self.spec.where | row.where, of_runs) for row in rows]
        candidates = [row for one in dict.fromkeys(one for one, _ in scores) for row in (*one.rows, *one.lost_rows)]
        found = [
            _only(self._fitting(candidates, where), spec, column) for where, spec in zip(wheres, rows, strict=True)
        ]
        present = [score for _, score in scores if any(row and row.scores.get(score.key) for row in found)]
        edited = [row for row in candidates if "scored_code" in row.settings]
        if not present and (row := next((row for row in edited for _, one in scores if row.scores.get(one.key)), None)):
            raise Missing(
                column,
                f"The column '{column.title}' has only scores that edited code made; score it with the code of "
                f"training, or add scored_code={row.settings['scored_code']} to its `where`.",
            )
        score = _choose_score(present, of_suite, column)
        metric = column.metric or score.example["main_metric"]
        seeds = [_seeds(row, score, where) for row, where in zip(found, wheres, strict=True)]
        lost = [
            {seed: state for seed, state in row.lost.items() if _has_seed(where, seed)}
            if row and where is not None
            else {}
            for row, where in zip(found, wheres, strict=True)
        ]
        return Chosen(score, found, Column(column.title, metric, score.metrics[metric], seeds, lost))

    def _fitting(self, candidates: Sequence[Row], where: Where | None) -> list[Row]:
        if where is None:
            return []
        # A run on dirty data must not stand in for a missing one on clean data, nor EMA weights for the last.
        unnamed = (self._named_keys | {"weights", "scored_code"}) - where.keys()
        if "trained" in where or "swap" in where:
            unnamed -= {"trained", "swap"}
        fitting = [
            row
            for row in candidates
            if not self._misfits(row, where) and not any(_is_changed(row, key) for key in unnamed)
        ]
        if self.spec.other_rows and "attention" in where:  # Each further option or swap gets a row of its own.
            said = where.keys() | ({"trained"} if "swap" in where else set())
            fitting = [row for row in fitting if said >= dict(_attention_where(row)).keys()]
        return [row for row in fitting if row.scores] or fitting

    def _misfits(self, row: Row, where: Where) -> list[str]:
        """The keys in which a row is not what `where` asks for."""
        misfits = [key for key, value in where.items() if key != "seed" and not row.has(key, value)]
        if not any(_has_seed(where, seed) for seed in (*(run.results["seed"] for run in row.runs), *row.lost)):
            misfits.append("seed")
        if self.spec.exact:
            named = where.keys() | (self._named_keys & IMPLIED.keys())
            misfits += [key for key in _not_default(row) if key not in named and key.partition(".")[0] not in named]
        return misfits

    def warnings(self, rows: Sequence[RowSpec], chosen: Sequence[Chosen]) -> Iterator[str]:
        """What sets the chosen runs apart, and the table file does not say."""
        named = self._named_keys
        for one in chosen:
            pairs = enumerate(zip(rows, one.rows, strict=True))
            found = [(spec, row) for place, (spec, row) in pairs if row and one.column.values(place)]
            trained = [(spec, row) for spec, row in found if "pretrained" not in row.settings]
            for spec, row in trained[1:]:
                first, first_row = trained[0]
                if keys := differing_keys([_recipe(first_row, named), _recipe(row, named)]):
                    names = f"'{spec.name}' and '{first.name}'"
                    yield f"{names} also differ in {some_of(keys)}, so they may not be comparable."
            for spec, row in found:
                keys = [f"attention.{word.partition('=')[0]}" for word in row.attention[1:]]
                is_unsaid_swap = _is_changed(row, "swap") and not named & {"swap", "trained"}
                if (is_unsaid_swap and "trained" not in spec.where) or set(keys) - named - spec.where.keys():
                    yield f"'{spec.name}' shows {row.label}, which its `where` does not say in full."


def _attention_where(row: Row) -> tuple[tuple[str, str], ...]:
    """The `where` that names a row's attention."""
    if not row.attention:
        return ()
    trained = [("trained", row.facts["trained"])] if _is_changed(row, "swap") else []
    options = (word.partition("=") for word in row.attention[1:])
    return (*trained, ("attention", row.attention[0]), *((f"attention.{key}", value) for key, _, value in options))


def _recipe(row: Row, named: set[str]) -> dict[str, str]:
    """Its settings, without the attention and those that the table names."""
    # Each variant may have a parent of its own, and a group's choice sets all of the group's keys.
    free = (
        "attention.",
        "swap.",
        "init_from.run",
        "init_from.attention",
        "code",
        "scored_code",
        "swap_code",
        *(f"{key}." for key in named),
    )
    return {
        key: spell(value)
        for key, value in flatten(row.settings).items()
        if key not in named and not key.startswith(free) and (key == "data.fingerprint" or not is_hash(key))
        if not is_same(value, IMPLIED.get(key))
    }


def _not_default(row: Row) -> list[str]:
    """The settings that are not its task's defaults. The attention, and what follows from the data, are left out."""
    if "pretrained" in row.settings:
        return []
    own, defaults = flatten(row.settings), task_defaults(row.facts["task"])
    turned_off = [key for key in defaults if key.startswith(("augment.", "trainer.max_", "trainer.gradient_"))]
    return [
        key
        for key in dict.fromkeys([*own, *turned_off])
        if not key.startswith(("attention.", "swap.")) and not is_hash(key) and key not in _NOT_OF_A_RECIPE
        if not is_same(own.get(key), defaults.get(key))
    ]


def _only(fitting: Sequence[Row], spec: RowSpec, column: ColumnSpec) -> Row | None:
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    keys: list[str] = []  # as few as tell them apart, and hashes only where nothing else does
    for key in sorted(differing_keys([row.facts for row in fitting]), key=_how_obscure):
        if len({_words(row, [*keys, key]) for row in fitting}) > len({_words(row, keys) for row in fitting}):
            keys.append(key)
    choices = [f"{_words(row, keys)} ({len(row.one_run_per_seed())} seed(s))" for row in fitting]
    choices.sort()
    raise UserError(
        f"The row '{spec.name}' fits several experiments in the column '{column.title}'; "
        f"add one of these to its `where`: {some_of(choices, 8)}."
    )


def _how_obscure(key: str) -> tuple[bool, bool]:
    return is_hash(key) or key == "steps", key.endswith(".name") or key.startswith(("trained.", "swap."))


def _words(row: Row, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={spell(row.facts.get(key))}" for key in keys)


def _joined(where: Where, other: Where) -> Where | None:
    """None where a row and a column ask for different runs."""
    return where | other if all(is_same(where[key], other[key]) for key in where.keys() & other.keys()) else None


def _has_seed(where: Where, seed: int | None) -> bool:
    return "seed" not in where or str(seed) in re.split(r"[\[\], ]", where["seed"])


def _seeds(row: Row | None, score: Score, where: Where | None) -> Seeds:
    if row is None or where is None:
        return {}
    return {seed: record for seed, record in row.scores.get(score.key, {}).items() if _has_seed(where, seed)}


def _is_changed(row: Row, key: str) -> bool:
    """Whether a setting is switched on."""
    if key == "scored_code":
        return key in row.settings
    if key == "weights":
        return bool(row.weights)
    if key in ("swap", "trained"):
        return row.is_swap and "pretrained" not in row.settings
    if key.startswith("attention."):
        return any(word.partition("=")[0] == key.removeprefix("attention.") for word in row.attention[1:])
    return key in IMPLIED and not is_same(row.facts[key], IMPLIED[key])


def _options(score: Score) -> dict[str, object]:
    """A score's protocol, under the names of its suite's options."""
    protocol = score.example["protocol"]
    options = flatten(protocol) | {"samples": protocol.get("subset", {}).get("samples")} | protocol.get("plugin", {})
    return options | ({"protocol": protocol["space"]} if "space" in protocol else {})


def _choose_score(scores: Sequence[Score], where: Where, column: ColumnSpec) -> Score:
    """Unless `where` asks for a sample limit or a lower precision, the score without one is meant."""
    wanted = dict.fromkeys(_MUST_BE_NAMED, "null") | where
    fitting = {
        score.key: score
        for score in scores
        if all(is_same(_options(score).get(key), value) for key, value in wanted.items())
    }
    options = {
        key: {name: one for name, one in _options(score).items() if one is not None} for key, score in fitting.items()
    }
    plainest = [
        fitting[key] for key, own in options.items() if not any(_extends(own, other) for other in options.values())
    ]
    if len(plainest) == 1:
        return plainest[0]
    if not scores:
        raise Missing(
            column, f"No row has a score in the column '{column.title}'; score them with eval, or mend its `where`."
        )
    listed = sorted(plainest, key=lambda score: score.example["requested"], reverse=True) or scores
    keys = differing_keys([_options(score) for score in listed]) or list(where) or list(_MUST_BE_NAMED)
    key = next((key for key in keys if not is_hash(key)), keys[0])
    value = _options(listed[0]).get(key)
    example = f"{key}={spell_budget(value) if key == 'eps' and isinstance(value, float) else spell(value)}"
    titles = some_of([score.title for score in listed], 6)
    if plainest:
        raise UserError(
            f"Several scores fit the column '{column.title}' ({titles}); "
            f"choose one in its `where`. The one that was scored last has {example}."
        )
    advice = f"mend its `where`, as in {example}" if value is not None else f"leave {key} out of its `where`"
    raise Missing(
        column, f"No score fits the column '{column.title}'; there are {titles}. Score it with eval, or {advice}."
    )


def _extends(options: dict[str, object], other: dict[str, object]) -> bool:
    """Whether it is the other's protocol with only shortcuts added. A limit also changes the hash of the data."""
    added = options.keys() - other.keys()
    if not added or not all(key.partition(".")[0] in _SHORTCUTS for key in added):
        return False
    return all(options.get(key) == other[key] for key in other if key != "data")


def _spell(where: Where) -> str:
    return " ".join(f"{key}={value}" for key, value in where.items())
