"""Checks every job of a sweep, submits those that are missing through submitit, and may wait for them."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import submitit

from robust_attention.caching import reading_data_once
from robust_attention.distributed.env import check_timeouts
from robust_attention.distributed.signals import MAX_REQUEUES, REQUEUE_MARK
from robust_attention.errors import UserError, explain, first_line
from robust_attention.hashing import digest
from robust_attention.jobs.planning import Planned, plan
from robust_attention.launch import scheduler
from robust_attention.launch.run import Composed, JobEnd, Launched, with_titles
from robust_attention.launch.scheduler import SlurmJobRecord
from robust_attention.launch.slurm.options import SlurmOptions, default_resources
from robust_attention.launch.snapshot import take_snapshot
from robust_attention.launch.worker import run_queued
from robust_attention.plugins.loading import named_plugins, with_imported_plugins
from robust_attention.printing import aligned, with_progress
from robust_attention.runs.commands import Command, add_command
from robust_attention.runs.folder import RunFolder

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60
_FAILED = ("failed", "stopped")
_USERS_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS")  # slurm/submit.sh keeps the same.


@dataclass
class _Job:
    """Its parts share a run folder, as when a sweep varies only the suites."""

    name: str
    title: str
    options: SlurmOptions
    parts: list[Planned]
    commands: list[Command] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return RunFolder(self.parts[0].folder).slurm_folder.absolute()

    @property
    def flags(self) -> dict[str, object]:
        return self.options.sbatch(*self.parts[0].resources)


def submit(command: str, composed: Sequence[Composed]) -> Launched:
    check_timeouts()
    with reading_data_once():
        queue, (jobs, in_order) = scheduler.queue(), _plan_all(command, composed)
    states = {job.name: _state(job, queue) for job in jobs}
    missing = [job for job in jobs if states[job.name][0] == "missing"]
    requests = {str(job.flags): job.flags for job in missing}
    accepted = {key: scheduler.with_defaults(flags, default_resources(flags)) for key, flags in requests.items()}

    options = jobs[0].options
    if not options.dry_run:
        _note_commands(jobs, states)
    if missing and not options.dry_run:
        configs = [part.config for job in missing for part in job.parts]
        plugins = [file for config in configs for file in named_plugins(config["plugins"])]
        snapshot = take_snapshot(Path(str(configs[0]["runs_root"])).expanduser() / ".code", plugins)
        log.info("The jobs run from a copy of the code, in %s.", snapshot)
        for job in missing:
            states[job.name] = "submitted", f"job {_submit_one(command, job, accepted[str(job.flags)], snapshot)}"
    _show(jobs, states)
    failure = _wait(jobs, states) if options.wait and not options.dry_run else None
    return Launched([JobEnd(job.parts[0].folder, states[job.name][0] in _FAILED) for job in in_order], failure)


def _note_commands(jobs: list[_Job], states: dict[str, tuple[str, str]]) -> None:
    """Of training jobs, so that `status` can name those that never start. An evaluation notes its own."""
    for job in jobs:
        state = states[job.name][0]
        for command in job.commands if state != "failed" else ():
            # A job that is done has nothing left to ask for.
            add_command(RunFolder(job.parts[0].folder), replace(command, suites=[]) if state == "done" else command)


def _plan_all(command: str, composed: Sequence[Composed]) -> tuple[list[_Job], list[_Job]]:
    """The jobs to submit, and for each composed training the one that it is a part of."""
    in_order = []
    jobs: dict[str, _Job] = {}
    gpus: dict[str | None, bool] = {}
    if len(composed) > 1:
        log.info("Checking %d jobs.", len(composed))
    for title, one in with_progress(with_titles(composed), "Checking the jobs", len(composed)):
        options = SlurmOptions.read(one.slurm or {})
        if options.partition not in gpus:
            gpus[options.partition] = scheduler.has_gpus(options.partition)
        try:
            parts = plan(command, one.config, gpus[options.partition])
        except UserError as error:
            raise UserError(f"Nothing was submitted. {title}: {explain(error)}") from error
        # The site's type is for whichever jobs use GPUs.
        if (one.slurm or {}).get("gpu_type") is not None and not parts[0].resources.on_gpus:
            raise UserError(
                f"Nothing was submitted. hydra.launcher.gpu_type is {options.gpu_type}, but the job would run on "
                "CPUs; leave it out, or set trainer.accelerator=gpu and a partition that has GPUs."
            )
        for part in parts:
            part = part._replace(config=with_imported_plugins(part.config))
            if "%" in str(part.folder.absolute()):
                raise UserError(f"SLURM takes the % in {part.folder.absolute()} for a pattern; choose another folder.")
            what = (
                None
                if command == "train"
                else {key: part.config[key] for key in ("checkpoint", "weights", "suite", "suites", "seed", "data")}
            )
            name = f"{command}-{digest([str(part.folder.resolve()), what], 10)}"
            job = jobs.setdefault(name, _Job(name, title, options, []))
            if job.parts and (job.parts[0].identity, job.parts[0].resources) != (part.identity, part.resources):
                raise UserError(
                    f"Nothing was submitted. '{job.title}' and '{title}' would share {part.folder}; "
                    "leave run_dir out, or vary it, as in 'run_dir=runs/${attention.name}-${seed}'."
                )
            job.parts.append(part)
            if command == "train":
                job.commands.append(Command.from_stored(one.config["command"]))
                in_order.append(job)
    if not any(gpus.values()) and composed[0].config["trainer"]["accelerator"] == "auto":
        log.warning("SLURM lists no GPUs there, so the jobs run on CPUs.")
    return list(jobs.values()), in_order


def _state(job: _Job, queue: dict[str, scheduler.Queued]) -> tuple[str, str]:
    if queued := queue.get(job.name):
        return "running" if queued.running else "queued", f"job {queued.id}"
    if problem := next((part.problem for part in job.parts if part.problem), None):
        return "failed", problem
    if all(part.is_done for part in job.parts):
        return "done", ""
    if job.name.startswith("train") and RunFolder(job.parts[0].folder).is_being_trained():
        return "running", "outside this sweep"
    return "missing", ""


def _submit_one(command: str, job: _Job, flags: dict[str, object], snapshot: Path) -> str:
    options, resources = job.options, job.parts[0].resources
    python = [sys.executable]
    if options.image is not None:
        python = [
            "apptainer",
            "exec",
            *(["--nv"] if resources.on_gpus else []),
            str(Path(options.image).expanduser().absolute()),
            "python",
        ]
    srun_args = ["--kill-on-bad-exit=1"]
    if "cpus_per_task" in flags:  # From SLURM 22.05 on, srun does not inherit it.
        srun_args.append(f"--cpus-per-task={flags['cpus_per_task']}")
    # -P keeps the working folder, which may be an edited checkout, off the import path.
    executor = submitit.SlurmExecutor(job.folder, options.max_requeues, python=shlex.join([*python, "-P"]))
    executor.update_parameters(
        job_name=job.name,
        time=options.timeout_min,
        nodes=resources.nodes,
        ntasks_per_node=resources.per_node,
        signal_delay_s=options.signal_delay_s,
        stderr_to_stdout=True,
        additional_parameters=flags,
        srun_args=srun_args,
        setup=list(_before_job(job.folder, snapshot, options.max_requeues)),
        teardown=list(_after_job(snapshot)),
    )
    try:
        with _outside_any_job():
            queued = executor.submit(run_queued, command, [part.config for part in job.parts], str(job.folder))
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise UserError(
            f"SLURM refused '{job.title}' ({first_line(error)}); the same command submits the rest."
        ) from error
    SlurmJobRecord(job.folder, job.name, queued.job_id, command, job.title).write()
    return queued.job_id


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Keeps an interactive job's variables from passing to ours. submitit would also drop the user's own settings."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_USERS_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(settings)
        yield


def _before_job(folder: Path, snapshot: Path, max_requeues: int) -> Iterator[str]:
    yield f'export PYTHONPATH={shlex.quote(str(snapshot))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    yield f'export {REQUEUE_MARK}={shlex.quote(str(folder))}/"$SLURM_JOB_ID.requeue"'
    yield f"export {MAX_REQUEUES}={max_requeues}"
    yield f'rm -f "${REQUEUE_MARK}"'
    yield "trap : TERM  # The shell waits while the ranks save."


def _after_job(snapshot: Path) -> Iterator[str]:
    yield "status=$?"
    yield f'[ "$status" = 0 ] || bash {shlex.quote(str(snapshot / "robust_attention/slurm/requeue.sh"))} --if-warned'
    yield 'exit "$status"'


def _show(jobs: list[_Job], states: dict[str, tuple[str, str]]) -> None:
    rows = [[job.title, states[job.name][0], str(job.parts[0].folder), states[job.name][1]] for job in jobs]
    log.info("%s", aligned([["job", "state", "folder", ""], *rows]))


def _wait(jobs: list[_Job], states: dict[str, tuple[str, str]]) -> UserError | None:
    records = [
        one
        for job in jobs
        if states[job.name][1].startswith("job ")
        for one in SlurmJobRecord.all_in(job.folder)
        if one.name == job.name
    ]
    if records:
        log.info("Waiting. Ctrl-C ends only the wait; `robust-attention status` lists the jobs at any time.")
        pause: float = _FIRST_PAUSE_SECONDS
        while not _have_ended(records):
            time.sleep(pause)
            pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
        states |= {record.name: record.state({}) for record in records}
        _show(jobs, states)
    if failed := sum(state in _FAILED for state, _ in states.values()):
        return UserError(
            f"{failed} of {len(jobs)} jobs did not finish, as said above; the same command submits what is missing."
        )
    return None


def _have_ended(records: list[SlurmJobRecord]) -> bool:
    try:
        return not scheduler.queue().keys() & {record.name for record in records}
    except UserError as error:  # A controller that restarts must not end a wait of days.
        log.warning("%s", explain(error))
        return False
