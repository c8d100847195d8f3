"""Finds the experiments and the scores that a table's rows and columns stand for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import TypeVar

from robust_attention.errors import UserError, some_of
from robust_attention.report.columns import (
    MEASURED_COSTS,
    Column,
    Missing,
    can_fill,
    cost_column,
    has_seed,
    mean_column,
    seeds_in,
    why_no_score,
)
from robust_attention.report.defaults import GROUPS, IMPLIED, is_same, task_defaults
from robust_attention.report.experiments import Experiment, Score, TaskResults
from robust_attention.report.labels import differing_keys, is_hash
from robust_attention.report.spec import ColumnSpec, RowSpec, TableSpec, Where
from robust_attention.report.tunings import is_tuned
from robust_attention.runs.schemas import Tuning
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

Part = TypeVar("Part")
Found = TypeVar("Found")

# A score that has one of these is another kind of score, so a column must ask for it.
_MUST_BE_NAMED = ("source",)
_SHORTCUTS = ("subset", "samples", "autocast", "tf32", "model_seed")
_CODE_KEYS = ("code", "scored_code", "swap_code")
_PARENT_KEYS = ("init_from.run", "init_from.attention")
_ALWAYS_KNOWN = ("seed", "tuned", "swap", "trained", "checkpoint", "data.digest", *_CODE_KEYS, *GROUPS)
_NOT_OF_A_RECIPE = ("task", "trainer.precision", "data.classes", "data.digest", *_PARENT_KEYS, *_CODE_KEYS)


@dataclass(frozen=True)
class Selection:
    spec: TableSpec  # without the rows and columns that were skipped, and with those of `other_rows`
    columns: list[Column]
    tasks: Sequence[TaskResults] = ()  # what there was to choose from
    skipped: Sequence[str] = ()  # a sentence on each row and column that was skipped
    warnings: Sequence[str] = ()  # what sets the rows apart, and the table file does not say

    @property
    def experiments(self) -> list[Experiment]:
        return [one for task in self.tasks for one in task.all_experiments]


class Selector:
    """Checks a specification's columns and rows against the runs, and then fills each column."""

    def __init__(self, spec: TableSpec, tasks: Sequence[TaskResults]) -> None:
        self.spec = spec
        self.tasks = [task for task in tasks if not spec.task or task.name == spec.task]
        self.experiments = [one for task in self.tasks for one in task.all_experiments]
        self.skipped: list[str] = []
        self.named_keys: set[str] = set()  # the settings that some `where` names

    def select(self) -> Selection:
        spec = self.spec
        asked = self._find_each([column for column in spec.columns if not column.mean], self._with_suite)
        self.named_keys = self._keys_named_by(spec.rows, asked)
        if not spec.skip_missing:
            self._require_known_keys()
        named = self._find_each(spec.rows, self._with_runs)
        self.named_keys = self._keys_named_by(named, asked)  # A row that was skipped rules out no runs.
        rows, columns = named, self._find_each(asked, lambda column: self._column(column, named))
        if spec.other_rows:
            rows = named + self._other_rows(named, columns)
            columns = [self._column(column.spec, rows) for column in columns]

        places = self._find_each(range(len(named)), lambda place: _with_scores(place, rows, columns))
        baseline = spec.baseline if spec.baseline in [rows[place].name for place in places] else ""
        places += [place for place in range(len(named), len(rows)) if _has_scores(place, columns)]
        rows = [rows[place] for place in places]
        columns = [replace(column, seeds=[column.seeds[place] for place in places]) for column in columns]
        warnings = [] if spec.is_plain else list(self._warnings(rows, columns))  # A label says all that differs.
        if any(column.mean for column in spec.columns):
            by_title = {one.title: one for one in columns}
            left = [column for column in spec.columns if column.mean or column.title in by_title]
            columns = self._find_each(left, lambda one: mean_column(one, by_title) if one.mean else by_title[one.title])
        found = replace(spec, rows=rows, columns=[column.spec for column in columns], baseline=baseline)
        return Selection(found, columns, self.tasks, self.skipped, warnings)

    def _find_each(self, parts: Sequence[Part], find: Callable[[Part], Found]) -> list[Found]:
        """With `skip_missing`, leaves out the rows or columns that are missing, unless all of them are."""
        found: list[Found] = []
        for number, part in enumerate(parts, 1):
            try:
                found.append(find(part))
            except Missing as error:
                if not self.spec.skip_missing or (number == len(parts) and not found):
                    raise
                self.skipped.append(str(error).partition(";")[0] + ".")
        return found

    def _with_suite(self, column: ColumnSpec) -> ColumnSpec:
        suites = sorted({score.suite for task in self.tasks for score in task.scores})
        if column.suite and column.suite not in suites:
            raise Missing(
                f"No run has the suite {column.suite} of the column '{column.title}'; score it with eval, "
                f"or choose from {', '.join(suites)}."
            )
        return column

    def _keys_named_by(self, rows: Sequence[RowSpec], columns: Sequence[ColumnSpec]) -> set[str]:
        wheres = [self.spec.where, *(row.where for row in rows), *(self._split_where(one)[0] for one in columns)]
        return {key for where in wheres for key in where}

    def _split_where(self, column: ColumnSpec) -> tuple[Where, Where]:
        """What a column's `where` says of the runs, and what it says of the suite's options."""
        options = {key for score in self._scores(column.suite) for key in _options(score)} | set(_MUST_BE_NAMED)
        of_runs, of_suite = {}, {}
        for key, value in column.where.items():
            name = key.removeprefix(f"suites.{column.suite}.")
            if name != key or (name in options and name != "seed"):
                of_suite[name] = value
            else:
                of_runs[key] = value
        return of_runs, of_suite

    def _scores(self, suite: str) -> list[Score]:
        return [score for task in self.tasks for score in task.scores if score.suite == suite]

    def _require_known_keys(self) -> None:
        known = {key for one in self.experiments for key in one.facts} | set(_ALWAYS_KNOWN)
        for key in sorted(self.named_keys - known):
            if any(key in _options(score) for task in self.tasks for score in task.scores):
                raise UserError(f"{key} is an option of a suite; move it to the `where` of that suite's column.")
            close = sorted(one for one in known if one.endswith(f".{key}")) or get_close_matches(key, known)
            hint = f"; did you mean {' or '.join(close)}?" if close else "; `--format seeds` lists the settings."
            raise UserError(f"`where` has {key}, which is no setting of these runs{hint}")

    def _with_runs(self, row: RowSpec) -> RowSpec:
        where = self.spec.where | row.where
        if all(self._misfits(one, where) for one in self.experiments):
            nearest = min(self.experiments, key=lambda one: len(self._misfits(one, where)))
            wanted = " ".join(f"{key}={value}" for key, value in where.items())
            raise Missing(
                f"No run fits the row '{row.name}' ({wanted}); mend its `where`, or remove it. "
                f"The nearest run has {some_of(_words(nearest, self._misfits(nearest, where)), 8)}. "
                f"The runs are: {some_of([one.label for one in self.experiments], 20)}."
            )
        return row

    def _misfits(self, experiment: Experiment, where: Where) -> list[str]:
        """The keys in which an experiment is not what `where` asks for."""
        misfits = [key for key, value in where.items() if key != "seed" and not experiment.has(key, value)]
        seeds = [*(run.results["seed"] for run in experiment.runs), *experiment.lost]
        if not any(has_seed(where, seed) for seed in seeds):
            misfits.append("seed")
        if self.spec.exact:
            named = where.keys() | (self.named_keys & IMPLIED.keys())
            misfits += [key for key in _not_default(experiment) if not named & {key, key.partition(".")[0]}]
        return misfits

    def _other_rows(self, named: Sequence[RowSpec], columns: Sequence[Column]) -> list[RowSpec]:
        """A row for each attention that the named rows leave out."""
        places = [place for place in range(len(named)) if _has_scores(place, columns)]
        shown = [one for column in columns for place in places if (one := column.seeds[place].experiment)]
        others = []
        for words in sorted(set(map(_attention_where, self.experiments)) - set(map(_attention_where, shown)) - {()}):
            where = dict(words)
            name = f"{where['trained']} → {where['attention']}" if "trained" in where else where["attention"]
            name += "".join(f" {key.removeprefix('attention.')}={value}" for key, value in words if "." in key)
            if any(row.name == name for row in named):
                name += " (other runs)"
            others.append(RowSpec(name=name, where=where))
        return others

    def _column(self, column: ColumnSpec, rows: Sequence[RowSpec]) -> Column:
        if column.cost:
            return cost_column(column, self._experiments(column, rows))
        scores = [score for score in self._scores(column.suite) if can_fill(score, column)]
        if not scores:
            raise Missing(why_no_score(column, self._scores(column.suite)))
        found = self._experiments(column, rows)
        present = [score for score in scores if any(one and one.records(score) for one, _ in found)]
        if not present:
            edited = [one for one in self.experiments if one.is_edited and any(map(one.records, scores))]
            if edited:
                raise Missing(
                    f"The column '{column.title}' has only scores that edited code made; score it with the code of "
                    f"training, or add scored_code={edited[0].settings['scored_code']} to its `where`."
                )
            raise Missing(
                f"No row has a score in the column '{column.title}'; score them with eval, or mend its `where`."
            )
        score = present[0] if column.protocol_hash else _choose_score(present, self._split_where(column)[1], column)
        metric = column.metric or score.example["main_metric"]
        return Column(column, score, metric, [seeds_in(one, where, score, metric, column) for one, where in found])

    def _experiments(self, column: ColumnSpec, rows: Sequence[RowSpec]) -> list[tuple[Experiment | None, Where]]:
        """Each row's experiment in that column, and all that was asked of it."""
        tasks = [task for task in self.tasks if column.cost or any(can_fill(one, column) for one in task.scores)]
        candidates = [one for task in tasks for one in task.all_experiments]
        of_runs, found = self._split_where(column)[0], []
        for row in rows:
            where = self.spec.where | row.where
            if row.experiment_id:
                fitting = [one for one in candidates if one.id == row.experiment_id]
            elif all(is_same(where[key], of_runs[key]) for key in where.keys() & of_runs.keys()):
                where |= of_runs
                fitting = self._fitting(candidates, where)
            else:  # The row and the column ask for different runs.
                fitting = []
            if len(fitting) > 1:
                raise UserError(
                    f"The row '{row.name}' fits several experiments in the column '{column.title}'; "
                    f"add one of these to its `where`: {some_of(_choices(fitting), 8)}."
                )
            found.append((fitting[0] if fitting else None, where))
        return found

    def _fitting(self, candidates: Sequence[Experiment], where: Where) -> list[Experiment]:
        # A run on dirty data must not stand in for a missing one on clean data, nor EMA weights for the last.
        unnamed = (self.named_keys | {"weights", "scored_code"}) - where.keys()
        if "trained" in where or "swap" in where:
            unnamed -= {"trained", "swap"}
        fitting = [
            one
            for one in candidates
            if not self._misfits(one, where) and not any(_is_changed(one, key) for key in unnamed)
        ]
        if self.spec.other_rows and "attention" in where:  # Each further option or swap gets a row of its own.
            said = where.keys() | ({"trained"} if "swap" in where else set())
            fitting = [one for one in fitting if said >= dict(_attention_where(one)).keys()]
        return [one for one in fitting if one.scores] or fitting

    def _warnings(self, rows: Sequence[RowSpec], columns: Sequence[Column]) -> Iterator[str]:
        named = self.named_keys
        for column in columns:
            pairs = zip(rows, column.seeds, strict=True)
            shown = [(row, seeds.experiment) for row, seeds in pairs if seeds.experiment and seeds.values]
            tunings = [tuning for _, one in shown for tuning in one.tunings]
            recipes = [(row.name, _recipe(one, named, tunings)) for row, one in shown if not one.is_published]
            if column.spec.cost in MEASURED_COSTS and len({one.cost()["hardware"] for _, one in shown}) > 1:
                yield f"The rows of '{column.title}' were trained on different hardware, so they are not comparable."
            for name, recipe in recipes[1:]:
                first, first_recipe = recipes[0]
                if keys := differing_keys([first_recipe, recipe]):
                    yield f"'{name}' and '{first}' also differ in {some_of(keys)}, so they may not be comparable."
            for row, one in shown:
                is_unsaid_swap = _is_changed(one, "swap") and not named & {"swap", "trained"}
                unsaid_options = _changed_options(one).keys() - named - row.where.keys()
                if (is_unsaid_swap and "trained" not in row.where) or unsaid_options:
                    yield f"'{row.name}' shows {one.label}, which its `where` does not say in full."


def _has_scores(place: int, columns: Sequence[Column]) -> bool:
    return any(column.seeds[place].values or column.seeds[place].lost for column in columns)


def _with_scores(place: int, rows: Sequence[RowSpec], columns: Sequence[Column]) -> int:
    if not _has_scores(place, columns) and not rows[place].experiment_id:
        raise Missing(
            f"The row '{rows[place].name}' has no score in any column; score its runs with eval, or name in its "
            "`where` each setting that another `where` names and that it has changed."
        )
    return place


def _is_changed(experiment: Experiment, key: str) -> bool:
    """Whether a setting is switched on."""
    if key == "scored_code":
        return experiment.is_edited
    if key == "weights":
        return bool(experiment.weights)
    if key in ("swap", "trained"):
        return experiment.is_swap and not experiment.is_published
    if key.startswith("attention."):
        return key in _changed_options(experiment)
    return key in IMPLIED and not is_same(experiment.facts[key], IMPLIED[key])


def _changed_options(experiment: Experiment) -> Where:
    """Those of its variant that are not the defaults."""
    options = (word.partition("=") for word in experiment.attention[1:])
    return {f"attention.{key}": value for key, _, value in options}


def _attention_where(experiment: Experiment) -> tuple[tuple[str, str], ...]:
    """The `where` that names an experiment's attention."""
    if not experiment.attention:
        return ()
    trained = [("trained", experiment.facts["trained"])] if _is_changed(experiment, "swap") else []
    return *trained, ("attention", experiment.attention[0]), *_changed_options(experiment).items()


def _recipe(experiment: Experiment, named: set[str], tunings: Sequence[Tuning]) -> dict[str, str]:
    """Its settings, without the attention, those that the table names, and those that were tuned."""
    # Each variant may have a parent of its own, and a group's choice sets all of the group's keys.
    free = ("attention.", "swap.", *_PARENT_KEYS, *_CODE_KEYS, *(f"{key}." for key in named))
    return {
        key: spell(value)
        for key, value in flatten(experiment.settings).items()
        if key not in named and not key.startswith(free) and (key == "data.fingerprint" or not is_hash(key))
        if not is_same(value, IMPLIED.get(key)) and not is_tuned(key, tunings)
    }


def _not_default(experiment: Experiment) -> list[str]:
    """The settings that are not its task's defaults. The attention, and what follows from the data, are left out."""
    if experiment.is_published:
        return []
    own, defaults = flatten(experiment.settings), task_defaults(experiment.facts["task"])
    turned_off = [key for key in defaults if key.startswith(("augment.", "trainer.max_", "trainer.gradient_"))]
    return [
        key
        for key in dict.fromkeys([*own, *turned_off])
        if not key.startswith(("attention.", "swap.")) and not is_hash(key) and key not in _NOT_OF_A_RECIPE
        if not is_same(own.get(key), defaults.get(key)) and not is_tuned(key, experiment.tunings)
    ]


def _choices(experiments: Sequence[Experiment]) -> list[str]:
    """For each, as few `key=value` words as tell them apart. Hashes serve only where nothing else does."""

    def obscurity(key: str) -> tuple[bool, bool]:
        return is_hash(key) or key == "steps", key.endswith(".name") or key.startswith(("trained.", "swap."))

    def texts(keys: Sequence[str]) -> list[str]:
        return [" ".join(_words(one, keys)) for one in experiments]

    keys: list[str] = []
    for key in sorted(differing_keys([one.facts for one in experiments]), key=obscurity):
        if len(set(texts([*keys, key]))) > len(set(texts(keys))):
            keys.append(key)
    pairs = zip(texts(keys), experiments, strict=True)
    return sorted(f"{text} ({len(one.one_run_per_seed())} seed(s))" for text, one in pairs)


def _words(experiment: Experiment, keys: Sequence[str]) -> list[str]:
    return [f"{key}={spell(experiment.facts.get(key))}" for key in keys]


def _options(score: Score) -> dict[str, object]:
    """A score's protocol, under the names of its suite's options."""
    protocol = score.example["protocol"]
    options = flatten(protocol) | {"samples": protocol.get("subset", {}).get("samples")} | protocol.get("plugin", {})
    if score.suite == "pgd":
        options.setdefault("early_stop", False)
    if score.suite == "cascade":
        options["eps"] = protocol["threat"]["budget"]
    return options | ({"protocol": protocol["space"]} if "space" in protocol else {})


def _choose_score(scores: Sequence[Score], where: Where, column: ColumnSpec) -> Score:
    """The score that fits `where`. Unless that asks for a sample limit or a lower precision, the full one is meant."""
    wanted = dict.fromkeys(_MUST_BE_NAMED, "null") | where
    fitting = {
        score.key: score
        for score in scores
        if all(is_same(_options(score).get(key), value) for key, value in wanted.items())
    }.values()
    full = [score for score in fitting if not any(_is_shortcut_of(score, other) for other in fitting)]
    if len(full) == 1:
        return full[0]
    listed = sorted(full, key=lambda score: score.example["requested"], reverse=True) or scores
    keys = differing_keys([_options(score) for score in listed]) or list(where) or list(_MUST_BE_NAMED)
    key = next((key for key in keys if not is_hash(key)), keys[0])
    value = _options(listed[0]).get(key)
    example = f"{key}={spell_budget(value) if key == 'eps' and isinstance(value, float) else spell(value)}"
    titles = some_of([score.title for score in listed], 6)
    if full:
        raise UserError(
            f"Several scores fit the column '{column.title}' ({titles}); "
            f"choose one in its `where`. The one that was scored last has {example}."
        )
    advice = f"mend its `where`, as in {example}" if value is not None else f"leave {key} out of its `where`"
    raise Missing(f"No score fits the column '{column.title}'; there are {titles}. Score it with eval, or {advice}.")


def _is_shortcut_of(score: Score, other: Score) -> bool:
    """Whether it is the other's protocol with only shortcuts added. A limit also changes the hash of the data."""
    own, theirs = ({key: value for key, value in _options(one).items() if value is not None} for one in (score, other))
    added = own.keys() - theirs.keys()
    if not added or not all(key.partition(".")[0] in _SHORTCUTS for key in added):
        return False
    return all(own.get(key) == theirs[key] for key in theirs if key != "data")
