"""One training job: check the config, then the data, then train and score."""

import logging
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from robust_attention.caching import once
from robust_attention.console import ConsoleLog, is_command, program_for, quieten_libraries
from robust_attention.data.segmentation.classes import UnknownClasses
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import DamagedFile, UserError
from robust_attention.hardware import now
from robust_attention.jobs.config import Config, JobResult, TrainConfig
from robust_attention.jobs.suites import build_suites
from robust_attention.models.parents import Parent, choose_parent
from robust_attention.plugins.loading import load_plugins
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.suites import Suite, trials_of
from robust_attention.robustness.trials import EvalContext, Trial
from robust_attention.runs.checkpoints import stored_hashes
from robust_attention.runs.commands import Command, WaitingJob, add_command
from robust_attention.runs.folder import RunFolder, unless_damaged
from robust_attention.runs.records import ResultStore, kept_as
from robust_attention.runs.run import FinalWeightsLost, saved_entry
from robust_attention.runs.settings import differences, folder_name, rounded, spell
from robust_attention.runs.titles import score_table
from robust_attention.tasks import Task, task_class
from robust_attention.training.devices import Devices, choose_precision
from robust_attention.training.fit import fit
from robust_attention.training.instantiate import UserCallbacks, check_logger
from robust_attention.training.loggers import Loggers
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig

log = logging.getLogger(__name__)


class TrainJob(NamedTuple):
    config: TrainConfig
    stored_config: Config  # with the run's folder, its parent and its attention spelled out
    module: TaskModule
    callbacks: UserCallbacks
    folder: RunFolder
    trials: list[Trial]
    scoring: Devices  # those of training, at `eval_precision`
    validation_hashes: Callable[[], np.ndarray | None]

    @property
    def backend(self) -> str:
        return self.stored_config["attention"].get("backend", "auto")


def train(config: TrainConfig) -> JobResult:
    with ConsoleLog() as console_log:
        job = Ranks.of_job().run_and_sync_errors(lambda: prepare(config))
        if config.command is not None and config.waiting_file is not None:
            waiting = WaitingJob(Path(config.waiting_file), config.command)
            Ranks.of_job().broadcast(lambda: waiting.start_in(job.folder))
        return _train(job, partial(_note_command, job.folder, config.command, console_log))


def _note_command(folder: RunFolder, command: Command | None, console_log: ConsoleLog) -> None:
    line = "" if command is None else f" {shlex.join(command.line)}"
    console_log.keep_in(folder.console_log, f"[{now()}]{line}")
    if command is not None:
        add_command(folder, command)


def _train(job: TrainJob, when_accepted: Callable[[], None]) -> JobResult:
    config = job.config
    _warn_of_changed_data(job)
    try:
        progress = fit(
            job.module,
            job.folder,
            config.logger,
            job.stored_config,
            callbacks=job.callbacks,
            when_accepted=when_accepted,
            when_finished=partial(_score, job),
            resume_from=config.resume_from,
            allow_changed=config.allow_changed,
            validation_hashes=job.validation_hashes,
        )
    except FinalWeightsLost as error:
        if not Ranks.of_job().broadcast(lambda: is_complete(job, by_records=True)):
            raise
        log.warning("%s", error)
        log.info("%s has finished training, and is not trained again. Its scores are kept.", job.folder.path)
        return _result(job, (job.folder.results() or {}).get("training", {}).get("history", []))
    if progress.finished:
        training = progress.seconds - progress.validation_seconds
        log.info(
            "Trained in %.0f s, at %s samples/s with %.0f%% of the time waiting for data. To evaluate it:\n  %s",
            progress.seconds,
            f"{progress.samples / training:,.0f}",
            100 * progress.waiting_seconds / training,
            _eval_command(job.folder, config.plugins),
        )
    else:
        log.info("Stopped at step %s of %s. The same command resumes from there.", progress.step, progress.total_steps)
    return _result(job, progress.history)


def _result(job: TrainJob, history: list[dict[str, float]]) -> JobResult:
    return JobResult({str(job.folder.path): []}, history[-1][job.module.monitored] if history else None)


def is_complete(job: TrainJob, *, by_records: bool = False) -> bool:
    """Whether the run has finished, and has all the scores that this job asks for. No weights are loaded.

    Args:
        by_records: does not check that the scored data is unchanged, for a run that cannot be scored again.
    """
    folder, store = job.folder, ResultStore(job.folder)
    status = unless_damaged(folder.status)
    if status is None or status["state"] != "finished":
        return False
    scored = [record["weights"] for record in store.records() if not kept_as(record["weights"])]
    hashes = [one["hash"] for one in scored if one["kind"] == "raw" and one.get("step") == status["total_steps"]]
    with suppress(FileNotFoundError, DamagedFile):
        hashes.append(stored_hashes(folder.last_checkpoint)["raw"])
    if not hashes:
        return False
    if training := (unless_damaged(folder.results) or {}).get("training"):
        job.module.data.resume_on(training.get("pipeline"))  # It refuses another pipeline's scores.
    loaded = LoadedCheckpoint(job.module.model, None, {"hash": hashes[-1]}, {}, {}, job.backend)
    evaluation = Evaluation(loaded, store, job.trials)
    precision = job.scoring.dtype, job.scoring.tf32
    return evaluation.all_recorded(*precision) if by_records else evaluation.all_cached(*precision)


def check_options(config: TrainConfig) -> tuple[Task, list[Suite], UserCallbacks]:
    """Builds what the config describes. No data is read."""
    load_plugins(config.plugins)
    task = task_class(config.task)(config.task_config)
    suites = build_suites(["clean", *config.suite], task.name, config.suites)
    if config.suites:  # The options of other suites are checked too, since `eval` will take them from here.
        build_suites(list(config.suites), task.name, config.suites)
    for key, options in config.logger.others.items():
        check_logger(key, options)
    return task, suites, UserCallbacks(config.callbacks)


def prepare(config: TrainConfig, devices: Devices | None = None) -> TrainJob:
    """Writes nothing but caches. `devices` are those of another machine.

    A stored run keeps the `earlier_defaults` of its task that it was trained with.
    """
    quieten_libraries()
    load_plugins(config.plugins)
    data = config.composed["data"]
    earlier = {
        key: value for key, value in task_class(config.task).earlier_defaults.items() if data.get(key, 0) is None
    }

    def as_earlier() -> TrainJob:
        return _prepare(TrainConfig.from_dict(config.composed | {"data": data | earlier}), devices)

    try:
        job = _prepare(config, devices)
    except UnknownClasses as unknown:
        with suppress(UserError):
            if _was_trained_with(earlier, (job := as_earlier()).folder):
                log.warning("%s was trained with ADE20K's classes, and keeps them. %s", job.folder.path, unknown)
                return job
        raise
    return as_earlier() if _was_trained_with(earlier, job.folder) else job


def _was_trained_with(options: Mapping[str, Any], folder: RunFolder) -> bool:
    """Whether the folder holds a saved run that has those `data.*` options, or is older than they are."""
    if not options or not (folder.checkpoints() or folder.results_file.is_file()):
        return False
    try:
        stored = yaml.safe_load(folder.config.read_bytes())["data"]
    except (OSError, yaml.YAMLError, TypeError, KeyError):
        stored = (saved_entry(folder) or {}).get("config", {}).get("data", dict.fromkeys(options))
    return all(stored.get(key, value) == value for key, value in options.items())


def _prepare(config: TrainConfig, devices: Devices | None) -> TrainJob:
    task, suites, callbacks = check_options(config)
    trainer = TrainerConfig(
        config.trainer,
        seed=config.seed,
        batch_size=config.batch_size,
        max_device_batch=config.max_device_batch,
        workers=config.task_config.data.get("workers", "auto"),
        checkpoint_minutes=config.checkpoint_minutes,
        keep_every=config.keep_every,
        activation_checkpointing=config.activation_checkpointing,
        devices=devices,
        compile=config.compile,
        diagnostics=config.diagnostics,
    )
    device = trainer.devices.device
    scoring = replace(trainer.devices, precision=choose_precision(config.eval_precision, device, "eval_precision"))
    if device.type != "meta":
        for variant in task.shape.variants(config.task_config.attention):
            variant.describe(device, trainer.devices.dtype)  # A backend that cannot run here says so now.
    source, parent = _load_parent(config, task)
    module = task.build(trainer, parent, callbacks)
    subject = task.subject(module.model, module.settings["data"] | dict(config.task_config.data), {})
    trials = trials_of(suites, subject)
    for trial in trials:
        for text in trial.warnings:
            log.warning("%s", text)  # Better known before a long training than after it.
    folder = _run_folder(config, module)
    resolved = {"init_from": source, "attention": module.network.plan.settings(), "run_dir": str(folder.path)}
    return TrainJob(
        config,
        config.composed | resolved,
        module,
        callbacks,
        folder,
        trials,
        scoring,
        partial(task.validation_hashes, subject),
    )


def _load_parent(config: TrainConfig, task: Task) -> tuple[str | None, Parent | None]:
    """The one run or file that `init_from` stands for, and its model."""
    if config.init_from is None:
        return None, None
    source = choose_parent(config.init_from, task.shape.plan(config.task_config.attention).settings(), config.seed)
    whole = config.init_state == "all"
    key = "parent", source, whole, repr(task.shape)
    return source, once(key, lambda: Parent.load(source, task.shape, whole_state=whole))


def _warn_of_changed_data(job: TrainJob) -> None:
    """An edit to the training data changes the run's hash, so its command would start afresh without a word."""
    folder = job.folder.path
    if job.config.run_dir is not None or job.folder.exists():
        return
    for path in folder.parents[1].glob(f"{folder.parent.name.rpartition('-')[0]}-*/{folder.name}"):
        try:
            status = RunFolder(path).status()
        except UserError:
            continue
        if status is None or not 0 < status["step"] < status["total_steps"]:
            continue
        changes = differences(status["settings"], job.module.settings)
        if changes and all(change.startswith("data.fingerprint ") for change in changes):
            log.warning(
                "This starts a new run, since its training data differs from that of the unfinished %s. "
                "To continue that one, restore its data, or add %s init_state=all.",
                path,
                shlex.quote(f"init_from={path}"),
            )


def _eval_command(folder: RunFolder, plugins: list[str]) -> str:
    named = [f"plugins={spell(plugins[0] if len(plugins) == 1 else plugins)}"] if plugins else []
    if not is_command():
        return f"evaluate({', '.join(map(repr, [str(folder.path), *named]))})"
    return shlex.join([*program_for("eval"), f"checkpoint={folder.path}", *named])


def _run_folder(config: TrainConfig, module: TaskModule) -> RunFolder:
    if config.run_dir is not None:
        return RunFolder(config.run_dir)
    plan = module.network.plan
    options = (
        f"{key.removesuffix('.name')}{spell(value)}"
        for key, value in plan.changed_settings().items()
        if key != "backend"
    )
    name = folder_name([plan.name, *options, module.network.label], module.settings)
    folder = RunFolder(config.runs_root / config.task / name / f"seed{config.seed}")
    if folder.exists():
        return folder
    # Hydra's `range` gives 0.30000000000000004 for 0.3, and a run may have been stored under that.
    others = once(("runs with long floats", folder.path.parents[1], config.seed), partial(_with_long_floats, folder))
    return next((run for run, settings in others if not differences(settings, module.settings)), folder)


def _with_long_floats(folder: RunFolder) -> list[tuple[RunFolder, Config]]:
    """The task's runs of that seed whose settings change when they are rounded, each with its settings."""
    found = []
    for run in map(RunFolder, sorted(folder.path.parents[1].glob(f"*/{folder.path.name}"))):
        with suppress(UserError, OSError):
            if (status := run.status()) and rounded(status["settings"]) != status["settings"]:
                found.append((run, status["settings"]))
    return found


def _score(job: TrainJob, loggers: Loggers) -> None:
    """From the saved file, so that `eval` at the same precision repeats the numbers."""
    loaded, trainer = LoadedCheckpoint.load(str(job.folder.last_checkpoint), backend=job.backend), job.module.config
    loaded = loaded.identified(job.folder)
    batch_size, scoring = min(trainer.batch.per_device, EvalContext.batch_size), job.scoring
    context = EvalContext(Ranks.current(scoring.device), batch_size, trainer.workers, scoring.dtype, scoring.tf32)
    evaluation = Evaluation(loaded, ResultStore(job.folder), job.trials)
    records = Evaluator(context).run(evaluation)
    if evaluation.cells_scored:
        loggers.log_scores(records)
    log.info("\n%s\n", score_table(records))
