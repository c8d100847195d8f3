"""The `status` command."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError, explain
from robust_attention.launch import scheduler
from robust_attention.launch.scheduler import SlurmJobRecord
from robust_attention.printing import aligned
from robust_attention.runs.folder import RunFolder, RunState, expand, find_runs

_USAGE = """usage: robust-attention status [RUNS ...]

Lists the runs and SLURM jobs in those folders or globs (default: runs) as queued, running, done, stopped or failed."""


def main(argv: Sequence[str]) -> None:
    patterns = parse_arguments(argv, _USAGE, [], {}, rest="runs")["runs"] or ["runs"]
    for pattern in patterns:
        if not find_runs(expand(pattern)):
            raise UserError(f"There is no run in {pattern}; give run folders, or a folder or glob that has some.")
    runs = find_runs(path for pattern in patterns for path in expand(pattern))
    records = [SlurmJobRecord.all_in(run.slurm_folder) for run in runs]
    queue = scheduler.queue() if any(records) and scheduler.is_installed() else {}
    rows = [row for run, own in zip(runs, records, strict=True) for row in _rows(run, own, queue)]
    print(aligned([["run", "job", "state", "step", ""], *rows]))
    print(", ".join(f"{count} {state}" for state, count in sorted(Counter(row[2] for row in rows).items())))


def _rows(run: RunFolder, records: list[SlurmJobRecord], queue: Mapping[str, scheduler.Queued]) -> Iterator[list[str]]:
    try:
        status = run.status()
    except UserError as error:
        yield [str(run.path), "train", "unknown", "", explain(error)]
        return
    training = next((record for record in records if record.command == "train"), None)
    step = f"{status['step']:,} of {status['total_steps']:,}" if status else ""
    # Prefer SLURM's state, unless status.json is newer or the run is complete.
    is_complete = status and status["state"] == "finished" and run.results_file.is_file()
    is_news = training and (not status or training.last_news() >= run.status_file.stat().st_mtime)
    if training and (training.name in queue or (is_news and (run.last_checkpoint.is_file() or not is_complete))):
        state, detail = training.state(queue)
        yield [str(run.path), "train", state, step, detail]
    elif status:
        state, detail = _own_state(run, status["state"], status["error"])
        yield [str(run.path), "train", state, step, detail]
    for record in (record for record in records if record is not training):
        state, detail = record.state(queue)
        yield [str(run.path), f"eval {record.title}", state, "", detail]
    if not status and not records:
        yield [str(run.path), "", "done", "", "not trained here"]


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
        return "failed", "it was killed; the same command resumes it"
    return ("stopped", "") if state == "stopped" else ("failed", error or "")
