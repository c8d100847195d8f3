"""One evaluation job: find the checkpoints, check every suite's data, then score."""

import logging
from pathlib import Path
from typing import NamedTuple

from robust_attention.core.plugins import load_plugins
from robust_attention.core.runs import RunFolder, expand, find_runs
from robust_attention.core.validation import as_list, from_options, require_integer, require_known
from robust_attention.data.loading import count_workers
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError, explain
from robust_attention.files import require_writable
from robust_attention.jobs.config import Config
from robust_attention.jobs.console import Failures, quieten_libraries
from robust_attention.jobs.suites import build_suites
from robust_attention.models.checkpoints import names_timm_model
from robust_attention.models.exports import WEIGHTS_NAME
from robust_attention.robustness.checkpoint import LoadedCheckpoint
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.results import ResultStore
from robust_attention.robustness.suites import require_suite, trials_of
from robust_attention.robustness.titles import score_table
from robust_attention.robustness.trials import EvalContext, Trial
from robust_attention.tasks.base import task_named
from robust_attention.training.devices import Devices, find_devices
from robust_attention.training.loggers import LoggerOptions

log = logging.getLogger(__name__)

_GROUP_KEYS = {
    "attention": ("backend",),
    "trainer": ("accelerator", "devices", "num_nodes", "precision"),
    "data": ("root", "val_split", "test_split", "holdout", "exif_rotation", "images", "workers"),
}


def evaluate(config: Config) -> None:
    checkpoints, devices = Ranks.of_job().together(lambda: (check(config), find_devices(config["trainer"])))
    if len(checkpoints) == 1:
        job = Ranks.of_job().together(lambda: plan(checkpoints[0], config, in_sweep=config.get("one_of_many", False)))
        _score(job, config, devices)
    else:
        _evaluate_sweep(checkpoints, config, devices)


def check(config: Config) -> list[str]:
    """The checkpoints that it names."""
    quieten_libraries()
    load_plugins(config["plugins"])
    for group, keys in _GROUP_KEYS.items():
        require_known(f"In eval, {group}", config[group], keys)
    require_integer("batch_size", config["batch_size"])
    _logger(config)
    chosen = list(map(require_suite, as_list(config["suite"])))
    for name in config["suites"] if isinstance(config["suites"], dict) else ():
        if require_suite(name) not in chosen:
            raise UserError(f"suites.{name} has options, but {name} is not run; add it to suite=[...].")
    checkpoints = [found for pattern in as_list(config["checkpoint"]) for found in _find_checkpoints(str(pattern))]
    if not checkpoints:
        raise UserError("checkpoint is empty; give a run folder, a checkpoint or timm/<name>.")
    if len(checkpoints) > 1 and config["run_dir"] is not None:
        raise UserError(f"run_dir can hold one run's scores, and checkpoint names {len(checkpoints)}; leave it out.")
    return checkpoints


def _evaluate_sweep(checkpoints: list[str], config: Config, devices: Devices) -> None:
    """Every run is checked before the first is scored, and then loaded again, to hold one model at a time."""
    problems = {}
    for checkpoint in checkpoints:
        try:
            plan(checkpoint, config, in_sweep=True)
        except (UserError, OSError) as error:
            problems[checkpoint] = error
    if len(problems) == len(checkpoints):
        raise problems[checkpoints[0]]
    failures = Failures(shared=True)
    for checkpoint in sorted(checkpoints, key=lambda one: one not in problems):
        with failures.attempt(checkpoint):
            if checkpoint in problems:
                raise problems[checkpoint]
            _score(plan(checkpoint, config, in_sweep=True), config, devices)
    failures.raise_any()


def _find_checkpoints(pattern: str) -> list[str]:
    """A file or a run is taken as it is. Of a sweep, the finished runs are taken, and the others named."""
    if names_timm_model(pattern):
        return [pattern]
    paths = expand(pattern)
    runs = find_runs(path for path in paths if path.is_dir())
    if not paths or (paths == [Path(pattern).expanduser()] and [run.path for run in runs] in ([], paths)):
        return [pattern]
    found = [str(path) for path in paths if path.is_file() and (path.suffix == ".ckpt" or not runs)]
    exports = {path for path in paths if (path / WEIGHTS_NAME).is_file()}
    exports |= {run.path for run in runs if (run.path / WEIGHTS_NAME).is_file()}
    found += map(str, sorted(exports))
    for run in (run for run in runs if run.path not in exports):
        try:
            state = (run.status() or {}).get("state", "finished")
        except (UserError, OSError) as error:
            log.warning("%s is left out: %s", run.path, explain(error))
            continue
        if state == "finished" and run.last_checkpoint.is_file():
            found.append(str(run.path))
        else:
            log.warning(
                "%s is left out: %s.",
                run.path,
                "it has no last.ckpt" if state == "finished" else f"its state is '{state}'",
            )
    if not found:
        raise UserError(f"There is no finished run in {pattern}; give a run folder, a checkpoint or timm/<name>.")
    return found


class EvalJob(NamedTuple):
    loaded: LoadedCheckpoint
    store: ResultStore
    trials: list[Trial]


def plan(checkpoint: str, config: Config, *, in_sweep: bool) -> EvalJob:
    loaded = LoadedCheckpoint.load(checkpoint, config["weights"], config["attention"]["backend"], in_sweep=in_sweep)
    task, trained = loaded.run["task"], loaded.config
    if config["expected_task"] not in (None, task):
        raise UserError(f"{checkpoint} is a model of the task {task}, not {config['expected_task']}; leave task out.")
    seeds = {} if config["seed"] is None else {name: {"seed": config["seed"]} for name in as_list(config["suite"])}
    suites = build_suites(config["suite"], task, trained.get("suites", {}), seeds, config["suites"])
    changes = {key: value for key, value in config["data"].items() if value is not None and key != "workers"}
    data = loaded.run["settings"].get("data", {}) | trained.get("data", {})
    subject = task_named(task).subject(task, loaded.model, data, changes)
    if config["run_dir"] is None:
        store = ResultStore(loaded.own_folder(Path(str(config["runs_root"])).expanduser()))
    else:
        store = ResultStore(RunFolder(Path(str(config["run_dir"])).expanduser()))
    store.require_owner(loaded.run)
    for folder in (store.folder.path / name for name in (".", "cells", "records")):
        require_writable(folder, "run_dir for the scores")
    return EvalJob(loaded, store, trials_of(suites, subject))


def _score(job: EvalJob, config: Config, devices: Devices) -> None:
    devices.make_current()
    workers = count_workers(config["data"]["workers"], devices.device, devices.per_node)
    context = EvalContext(Ranks.current(devices.device), config["batch_size"], workers, devices.dtype, devices.tf32)
    evaluation = Evaluator(job.loaded, job.store, context)
    log.info("\n".join([_describe_weights(job.loaded), *evaluation.backends]))
    records = evaluation.run(job.trials)
    with _logger(config).open(job.store.folder.path, context.ranks.index) as destination:
        destination.log_scores(records)
    log.info("\n%s\n", score_table(records))
    counts = evaluation.cells_scored, evaluation.cells_reused
    log.info("Cells: %d scored, %d already done. Results: %s", *counts, job.store.folder.results_file)


def _logger(config: Config) -> LoggerOptions:
    return from_options(LoggerOptions, "logger", config["logger"])


def _describe_weights(loaded: LoadedCheckpoint) -> str:
    weights = loaded.weights
    if loaded.file is None:
        return f"Weights: {weights['checkpoint']}"
    chosen = f", chosen by {weights['chosen_by']}" if weights["chosen_by"] else ""
    step = f"step {weights['step']:,} of {weights['total_steps']:,}" if "step" in weights else "imported"
    return f"Weights: the {weights['kind']} ones of {loaded.file} ({step}{chosen})"
