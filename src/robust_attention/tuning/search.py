"""Runs the trials round by round, and then the final runs.

It keeps no state of its own. The same command draws the same trials again, and finds their scores in their folders.
"""

import csv
import io
import logging
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robust_attention.caching import reading_data_once
from robust_attention.config.composing import compose
from robust_attention.config.overrides import quoted
from robust_attention.config.sweep_files import Line
from robust_attention.data.hub import split_name
from robust_attention.errors import UserError, explain
from robust_attention.files import read_text, write_text
from robust_attention.jobs.config import TrainConfig, with_command
from robust_attention.jobs.planning import plan
from robust_attention.jobs.train import check_options
from robust_attention.launch.run import Composed, with_group
from robust_attention.launch.sweep import launch
from robust_attention.printing import aligned
from robust_attention.report.writers import csv_text
from robust_attention.runs.commands import Command, readable_commands, trials_file
from robust_attention.runs.folder import RunFolder, find_runs, unless_damaged
from robust_attention.runs.schemas import Tuning
from robust_attention.runs.settings import settings_hash
from robust_attention.tuning.spaces import RANDOM_TRIALS, TrialValues, draw
from robust_attention.tuning.spec import TuningSpec, VariantSpec

log = logging.getLogger(__name__)

_HOLDOUT = 0.1
_AT_AN_EDGE = (
    "%s: the best %s, %s, is at the %s edge of its range, so a better one may lie beyond. "
    "Widen the range for every variant that has it, and run this again."
)


@dataclass
class _TuningTrial:
    values: TrialValues
    folder: Path | None = None
    score: float | None = None  # None if it has diverged


@dataclass
class _VariantSearch:
    """One variant's."""

    variant: VariantSpec
    budget: int
    trials: list[_TuningTrial] = field(default_factory=list)
    earlier: int = 0  # its trials in the same folder that had other ranges, settings or code


class Tuner:
    def __init__(self, spec: TuningSpec, line: Sequence[str], flags: Sequence[str]) -> None:
        """`line` is the whole command, and `flags` has any `--config-dir`."""
        self.spec, self.line, self.flags = spec, line, flags
        self.searches = [_VariantSearch(one, int(min(spec.trials, one.size))) for one in spec.variants]
        first = self._one_job(spec.for_trials(spec.variants[0]))
        self.root, self.seed = Path(str(first.config["runs_root"])).expanduser(), first.config["seed"]
        self.task, self.data = first.config["task"], first.config["data"]
        self.holdout = self.data.get("holdout")  # None for a task with a validation and a test split
        config = TrainConfig.from_dict(first.config)
        module, adversarial = check_options(config)[0].module_class, config.task_config.adversarial
        self.metric = module.monitored if adversarial is None else adversarial.monitor
        self.sign = 1 if module.lower_is_better else -1

    def run(self) -> None:
        self._check()
        while pending := [(search, trial) for search in self.searches for trial in self._draw_round(search)]:
            if not self._run_trials(pending):
                log.info("The trials have not ended. When they have, the same command goes on.")
                return
            self._write_trials()
        self._count_earlier_trials()
        best = [self._best(search) for search in self.searches]
        summary = self._summary(best)
        log.info("\n%s\n", summary)
        for search, trial in zip(self.searches, best, strict=True):
            for key, edge in _edges(search, trial).items():
                log.warning(_AT_AN_EDGE, search.variant.name, key, trial.values[key], edge)
        jobs = [job for search, trial in zip(self.searches, best, strict=True) for job in self._final(search, trial)]
        failure = launch("train", _merged(jobs)).failure
        log.info("\n%s\n\nTo compare the final runs:\n  %s", summary, self._report_command())
        if failure is not None:
            raise failure

    def _compose(self, line: Line, **of_command: Any) -> list[Composed]:
        jobs = compose("train", ["-m", *self.flags, *line.values()])
        configs = (with_command(job.config, "train", self.line, job.overrides, **of_command) for job in jobs)
        return [job._replace(config=config) for job, config in zip(jobs, configs, strict=True)]

    def _one_job(self, line: Line, **of_command: Any) -> Composed:
        jobs = self._compose(line, **of_command)
        if len(jobs) > 1:
            swept = next((one for one in jobs[0].overrides if one not in jobs[-1].overrides), "=").partition("=")[0]
            raise UserError(f"{swept or 'A key'} has several values in the trials; move it to `search` or `final`.")
        return jobs[0]

    def _trial(self, variant: VariantSpec, values: TrialValues) -> Composed:
        own = {"runs_root": _as_value(self.root / "trials"), **values}
        line = self.spec.for_trials(variant)
        if self.holdout is not None:
            own["data.holdout"] = str(self.holdout or _HOLDOUT)
            own |= {"data.val_split": "null"} if self.data.get("val_split") is not None else {}
        elif "test_split" in self.data:  # A trial does not even show its score on that.
            own["data.test_split"] = quoted(str(self.data["val_split"] or "validation"))
        return self._one_job(line | _as_line(own | {"suite": "clean"}), trial_of=[variant.name])

    def _final(self, search: _VariantSearch, best: _TuningTrial) -> list[Composed]:
        variant = search.variant
        own = {"runs_root": _as_value(self.root / "final"), **best.values}
        line = self.spec.for_final(variant) | _as_line(own | ({"data.holdout": "0"} if self.holdout else {}))
        tuning = Tuning(
            name=variant.name,
            trials=search.budget + search.earlier,
            is_exhaustive=search.budget == variant.size,
            keys=list(variant.spaces),
            own_keys=[*variant.spaces, *(key for key in variant.fixed if key.startswith("attention."))],
        )
        return self._compose(line, tunings=[tuning], files={self.spec.file.name: read_text(self.spec.file)})

    def _check(self) -> None:
        """Each choice and each end of an interval, the final runs' options, and the data of their suites."""
        for search in self.searches:
            variant = search.variant
            first = {key: space.examples[0] for key, space in variant.spaces.items()}
            others = (first | {key: one} for key, space in variant.spaces.items() for one in space.examples[1:])
            try:
                finals = self._final(search, _TuningTrial(first))
                for job in (*(self._trial(variant, values) for values in (first, *others)), *finals):
                    check_options(TrainConfig.from_dict(job.config))
            except UserError as error:
                raise UserError(f"Nothing was started. {variant.name}: {_with_hint(explain(error))}") from error
            if any(job.config["seed"] == self.seed for job in finals):
                raise UserError(
                    f"The trials have seed={self.seed}, whose luck has then been selected; give the final runs other "
                    "seeds, or the trials another under `shared`."
                )
        config = finals[0].config
        data = config["data"]
        if "test_split" in data and split_name(data["val_split"]) == split_name(data["test_split"]):
            raise UserError("data.val_split is data.test_split, which must choose nothing; give two splits.")
        on_a_cpu = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": "32-true"}
        attention = {key: value for key, value in config["attention"].items() if key != "backend"}
        with reading_data_once():
            plan("train", config | {"trainer": config["trainer"] | on_a_cpu, "attention": attention}, False)

    def _draw_round(self, search: _VariantSearch) -> list[_TuningTrial]:
        """Adds those trials that need no further score."""
        before = len(search.trials)
        losses = [self._loss(trial) for trial in search.trials]
        for _ in range(before, min(search.budget, max(RANDOM_TRIALS, before + 1))):
            search.trials.append(
                _TuningTrial(draw(search.variant.spaces, [one.values for one in search.trials], losses))
            )
        return search.trials[before:]

    def _loss(self, trial: _TuningTrial) -> float:
        return math.inf if trial.score is None else self.sign * trial.score

    def _run_trials(self, pending: list[tuple[_VariantSearch, _TuningTrial]]) -> bool:
        """Whether all have ended. Only a trial that diverges may fail, since no other failure is a score."""
        jobs = [self._trial(search.variant, trial.values) for search, trial in pending]
        distinct = _merged(jobs)
        by_job = dict(zip(map(_job_key, distinct), launch("train", distinct).ends, strict=True))
        for (search, trial), job in zip(pending, jobs, strict=True):
            trial.folder, has_failed = by_job[_job_key(job)]
            run = None if trial.folder is None else RunFolder(trial.folder)
            state = None if run is None else (run.status() or {}).get("state")
            if state == "diverged":
                continue
            if run is None or has_failed:
                words = " ".join([search.variant.name, *_as_line(trial.values).values()])
                raise UserError(f"The trial {words} failed, as said above; mend it, and run this again to go on.")
            if state != "finished" or not run.results_file.is_file():
                return False
            score = float((run.results() or {})["training"]["history"][-1][self.metric])
            trial.score = score if math.isfinite(score) else None
        return True

    def _count_earlier_trials(self) -> None:
        """They were tuning too, so a table's note counts them."""
        runs = find_runs([self.root / "trials" / self.task])
        names = {run.path.resolve(): {name for one in _commands_of(run) for name in one.trial_of} for run in runs}
        for search in self.searches:
            own = {trial.folder.resolve() for trial in search.trials if trial.folder}
            search.earlier = sum(search.variant.name in found for path, found in names.items() if path not in own)

    def _best(self, search: _VariantSearch) -> _TuningTrial:
        best = min(search.trials, key=self._loss)
        if best.score is None:
            raise UserError(f"Every trial of {search.variant.name} diverged; search lower rates, or raise trials.")
        return best

    def _write_trials(self) -> None:
        rows: list[dict[str, Any]] = [
            {"variant": search.variant.name, "trial": number, self.metric: trial.score, "diverged": trial.score is None}
            | {"run": os.path.relpath(str(trial.folder), self.root), **trial.values}
            for search in self.searches
            for number, trial in enumerate(search.trials)
        ]
        file, runs = trials_file(self.root, self.task), {(row["variant"], row["run"]) for row in rows}
        listed = csv.DictReader(io.StringIO(read_text(file) if file.is_file() else ""))
        earlier = [row for row in listed if (row.get("variant"), row.get("run")) not in runs]
        write_text(file, csv_text([*earlier, *rows]))

    def _summary(self, best: Sequence[_TuningTrial]) -> str:
        rows = [["variant", "trials", "diverged", f"best {self.metric}", "settings", "at an edge"]]
        for search, trial in zip(self.searches, best, strict=True):
            diverged, words = sum(one.score is None for one in search.trials), _as_line(trial.values).values()
            count = f"{search.budget} and {search.earlier} earlier" if search.earlier else str(search.budget)
            rows.append(
                [
                    search.variant.name,
                    count,
                    str(diverged),
                    f"{trial.score:.2f}",
                    " ".join(words),
                    " ".join(_edges(search, trial)),
                ]
            )
        return aligned(rows)

    def _report_command(self) -> str:
        return shlex.join(["robust-attention", "report", str(self.root / "final")])


def _commands_of(run: RunFolder) -> list[Command]:
    """Of a run that came to an end."""
    state = (unless_damaged(run.status) or {}).get("state")
    return readable_commands(run) if state in ("finished", "diverged") else []


def _with_hint(text: str) -> str:
    return f"{text} To search whole numbers, write int(interval(a, b))." if "whole number" in text else text


def _as_line(values: TrialValues) -> Line:
    return {key: f"{key}={value}" for key, value in values.items()}


def _as_value(path: Path) -> str:
    return str(path) if re.fullmatch(r"[\w./-]+", str(path)) else quoted(str(path))


def _job_key(job: Composed) -> str:
    return settings_hash(job.config | {"command": None, "logger": None})


def _merged(jobs: Sequence[Composed]) -> list[Composed]:
    """Two variants may come to the same settings. Those run once, under both names."""
    distinct: dict[str, Composed] = {}
    for job in jobs:
        first = distinct.setdefault(_job_key(job), job)
        for key in ("tunings", "trial_of"):
            known = first.config["command"][key]
            known += [one for one in job.config["command"][key] if one not in known]
    return [with_group(job._replace(sweep=jobs[0].sweep)) for job in distinct.values()]


def _edges(search: _VariantSearch, best: _TuningTrial) -> dict[str, str]:
    """The keys whose best value is at the "lower" or the "upper" edge."""
    spaces = search.variant.spaces.items()
    found = {key: space.edge(best.values[key], [one.values[key] for one in search.trials]) for key, space in spaces}
    return {key: edge for key, edge in found.items() if edge}
