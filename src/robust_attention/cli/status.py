"""The `status` command."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError, explain
from robust_attention.launch import scheduler
from robust_attention.launch.scheduler import SlurmJobRecord
from robust_attention.printing import aligned
from robust_attention.report.labels import differing_keys
from robust_attention.report.load import weights_name
from robust_attention.runs.commands import Command, WaitingJob, readable_commands
from robust_attention.runs.folder import RunFolder, RunState, expand, find_runs, unless_damaged
from robust_attention.runs.metrics import metric_of
from robust_attention.runs.migrations import main_metric

_USAGE = """usage: robust-attention status [RUNS ...]

Lists the jobs in those folders or globs (default: runs) by what differs between them, with their state, the time of
their last save, their training time, their clean score and the suites that they lack. The commands that finish them
follow."""

# These say where a job runs or how it is scored, and not which run it is.
_NOT_OF_A_RUN = ("suite", "run_dir", "runs_root", "logger", "data.workers", "trainer.devices", "trainer.accelerator")
_ACTIVE = ("running", "queued")


@dataclass(frozen=True)
class _Row:
    place: Path
    state: str = ""
    detail: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)  # as they were typed
    title: str = ""  # of a row that is no training job
    step: str = ""
    date: str = ""
    duration: str = ""
    score: str = ""
    missing: Sequence[str] = ()  # suites
    unfinished: Sequence[Command] = ()


def main(argv: Sequence[str]) -> None:
    patterns = parse_arguments(argv, _USAGE, [], {}, rest="runs")["runs"] or ["runs"]
    for pattern in patterns:
        if not find_runs(expand(pattern)) and not WaitingJob.all_below(expand(pattern)):
            raise UserError(f"There is no run in {pattern}; give run folders, or a folder or glob that has some.")
    paths = [path for pattern in patterns for path in expand(pattern)]
    commands = {run: readable_commands(run) for run in find_runs(paths)}
    waiting = [job for job in WaitingJob.all_below(paths) if not _joins_its_run(job, commands)]
    records = {run: SlurmJobRecord.all_in(run.slurm_folder) for run in commands}
    queue = scheduler.queue() if any(records.values()) and scheduler.is_installed() else {}
    rows = [row for run, own in commands.items() for row in _rows(run, own, records[run], queue)]
    rows += map(_waiting_row, waiting)

    head = ["job", "state", "step", "date", "duration", "score", "missing", "folder", ""]
    keys = differing_keys([row.settings for row in rows if row.settings]) or ["attention", "seed"]
    print(aligned([head, *(_cells(row, keys) for row in rows)]))
    active = [command.line for row in rows if row.state in _ACTIVE for command in row.unfinished]
    lines = [_as_typed(command) for row in rows for command in row.unfinished if command.line not in active]
    if lines:
        print("\n  ".join(["\nTo finish, run:", *dict.fromkeys(lines)]))
    print("\n" + ", ".join(f"{count} {state}" for state, count in sorted(Counter(row.state for row in rows).items())))


def _cells(row: _Row, keys: Sequence[str]) -> list[str]:
    label = row.title or " ".join(f"{key}={row.settings[key]}" for key in keys if key in row.settings)
    facts = [row.state, row.step, row.date, row.duration, row.score, ",".join(row.missing)]
    return [label, *facts, str(row.place), row.detail]


def _as_typed(command: Command) -> str:
    line = shlex.join(command.line)
    return line if command.cwd == str(Path.cwd()) else f"(cd {shlex.quote(command.cwd)} && {line})"


def _settings(command: Command) -> dict[str, str]:
    pairs = (override.partition("=") for override in command.overrides)
    settings = {key: value for key, _, value in pairs if not key.startswith((*_NOT_OF_A_RUN, "-"))}
    names = [*command.trial_of, *(one["name"] for one in command.tunings)]
    return settings | ({"attention": names[0]} if names else {})


def _joins_its_run(job: WaitingJob, commands: Mapping[RunFolder, list[Command]]) -> bool:
    """A sweep that is run again also waits for the jobs that have a folder. Their runs are given its command."""
    for run, own in commands.items():
        is_same = any(one.name == "train" and _settings(one) == _settings(job.command) for one in own)
        if is_same and not (job.run or job.error) and run.path.resolve().is_relative_to(job.file.resolve().parents[1]):
            own.append(replace(job.command, time=""))  # Any score of its suites will do.
            return True
    return job.has_run


def _waiting_row(job: WaitingJob) -> _Row:
    state, detail = ("failed", job.error) if job.error else ("not started", "")
    command = job.command
    missing = list(dict.fromkeys(command.suites))
    return _Row(
        job.file.parent, state, detail, _settings(command), date=_date(job.file), missing=missing, unfinished=[command]
    )


def _date(file: Path) -> str:
    return f"{datetime.fromtimestamp(file.stat().st_mtime):%Y-%m-%d %H:%M}"


def _rows(
    run: RunFolder, commands: list[Command], records: list[SlurmJobRecord], queue: Mapping[str, scheduler.Queued]
) -> Iterator[_Row]:
    try:
        status = run.status()
    except UserError as error:
        yield _Row(run.path, "unknown", explain(error))
        return
    row = _described(run, status, commands)
    training = next((record for record in records if record.command == "train"), None)
    # Prefer SLURM's state, unless status.json is newer or the run is complete.
    is_complete = status and status["state"] == "finished" and run.results_file.is_file()
    is_news = training and (not status or training.last_news() >= run.status_file.stat().st_mtime)
    if training and (training.name in queue or (is_news and (run.last_checkpoint.is_file() or not is_complete))):
        state, detail = training.state(queue)
        yield replace(row, state=state, detail=detail)
    elif status:
        state, detail = _own_state(run, status["state"], status["error"])
        yield replace(row, state=state, detail=detail)
    for record in (record for record in records if record is not training):
        state, detail = record.state(queue)
        yield _Row(run.path, state, detail, title=f"eval {record.title}", date=_date(record.file))
    if not status and not records:
        yield replace(row, state="done", title="not trained here", date=_date(run.path))


def _described(run: RunFolder, status: dict[str, Any] | None, commands: list[Command]) -> _Row:
    """All but its state."""
    results = unless_damaged(run.results) or {"suites": {}}
    trainings = [command for command in commands if command.name == "train"]
    row = _Row(run.path, settings=_settings(trainings[0]) if trainings else {}, score=_clean_score(results))
    if status is not None:
        own = {"attention": status["settings"]["attention"]["name"], "seed": str(status["seed"])}
        seconds = status.get("seconds", results.get("training", {}).get("seconds"))
        row = replace(
            row,
            settings={**own, **row.settings},
            step=f"{status['step']:,} of {status['total_steps']:,}",
            date=_date(run.status_file),
            duration="" if seconds is None else str(timedelta(seconds=round(seconds))),
        )
        if status["state"] == "diverged":  # It is not tried again.
            return row
    # A score that is older than its command may be of another protocol.
    scored = {suite: record.get("requested", "") for suite, record in results["suites"].items()}
    asking = {suite: one for one in commands for suite in one.suites if scored.get(suite, "") <= one.time}
    is_trained = status is not None and status["state"] == "finished"
    unfinished = [*([] if is_trained else trainings[-1:]), *asking.values()]
    return replace(row, missing=list(asking), unfinished=unfinished)


def _clean_score(results: Mapping[str, Any]) -> str:
    """The latest one."""
    if (record := results["suites"].get("clean")) is None:
        return ""
    name = main_metric(record)
    remarks = [
        weights_name(record),
        record["partial"] and "partial",
        record["protocol"].get("split") == "holdout" and "holdout",
    ]
    remark = ", ".join(filter(None, remarks))
    return f"{metric_of(record, name).title} {float(record['metrics'][name]):.2f}" + (f" ({remark})" if remark else "")


def _own_state(run: RunFolder, state: str, error: str | None) -> tuple[str, str]:
    if run.is_being_trained():
        return "running", "scoring" if state == "finished" else ""
    if state == "finished":
        if not run.results_file.is_file():
            return "stopped", "trained, but not scored"
        if run.state() is RunState.DAMAGED:
            return "done", "last.ckpt is damaged" if run.last_checkpoint.is_file() else "last.ckpt is gone"
        return "done", ""
    if state == "running":
        return "failed", "it was killed"
    return state, error or ""
