"""One evaluation job: find the checkpoints, check every suite's data, then score."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from robust_attention.console import Failures, quieten_libraries
from robust_attention.data.loading import count_workers
from robust_attention.distributed.collectives import Ranks
from robust_attention.distributed.env import is_first_rank
from robust_attention.errors import UserError, explain
from robust_attention.files import require_writable
from robust_attention.jobs.config import EvalConfig, JobResult
from robust_attention.jobs.suites import build_suites
from robust_attention.models import Model
from robust_attention.plugins.loading import load_plugins
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.suites import require_suite, trials_of
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.commands import add_command
from robust_attention.runs.exports import WEIGHTS_NAME
from robust_attention.runs.folder import RunFolder, expand, find_runs
from robust_attention.runs.identity import Identity, split_record
from robust_attention.runs.records import ResultStore
from robust_attention.runs.titles import score_table
from robust_attention.runs.weight_source import WeightSource
from robust_attention.tasks import Task, task_class
from robust_attention.training.devices import Devices, find_devices
from robust_attention.training.instantiate import check_logger
from robust_attention.training.loggers import open_loggers

log = logging.getLogger(__name__)

_ROOM_ON_A_CPU = 2 * 2**30  # bytes of weights


def evaluate(config: EvalConfig) -> JobResult:
    checkpoints, devices = Ranks.of_job().run_and_sync_errors(
        lambda: (find_checkpoints(config), find_devices(config.trainer))
    )
    if len(checkpoints) > 1:
        return JobResult(_evaluate_sweep(checkpoints, config, devices))
    evaluation = Ranks.of_job().run_and_sync_errors(
        lambda: prepare(checkpoints[0], config, in_sweep=config.one_of_many)
    )
    _note_command(evaluation, config)
    return JobResult(_score(evaluation, config, devices))


def evaluate_module(model: Model, config: EvalConfig, name: str | None = None) -> JobResult:
    """Scores a model in memory, and leaves its mode, its device and its `requires_grad` as they were."""
    _check(config)
    if config.weights != "raw" or config.backend != "auto":
        raise UserError("weights and attention.backend choose how a checkpoint is loaded; leave them out for a module.")
    if config.attention:
        raise UserError("attention= changes a checkpoint as it is loaded; for a module, call swap_attention first.")
    trained = dict(model.training_run or {})
    devices, task = find_devices(config.trainer), config.expected_task or trained.get("task") or model.default_task
    if devices.ranks > 1:
        raise UserError("A module in memory is scored on one device; leave trainer.devices out.")
    if task is None:
        raise UserError("This model does not say which task it is of; add task=<name>.")
    with _restoring(model):
        loaded = LoadedCheckpoint.of_module(model.eval(), task_class(task).name, name)
        if task == trained.get("task"):
            chosen = {"chosen_by": trained["chosen_by"]} if trained["chosen_by"] else {}
            loaded = replace(
                loaded, config=trained, weights=loaded.weights | chosen, validated_on=trained["validated_on"]
            )
        return JobResult(_score(_prepare_loaded(loaded, config), config, devices))


@contextmanager
def _restoring(model: Model) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    devices = {tensor.device for tensor in (*model.network.parameters(), *model.network.buffers())}
    if len(devices) > 1:
        raise UserError("The model lies on several devices; move it to one.")
    home = devices.pop() if devices else "cpu"
    try:
        model.to(home)  # The wrapper's own buffers start on the CPU.
        yield
    finally:
        model.to(home)
        for module, training in modes.items():
            module.training = training
        for name, weight in model.named_parameters():
            weight.requires_grad_(trainable[name])


def _check(config: EvalConfig) -> None:
    quieten_libraries()
    load_plugins(config.plugins)
    for key, options in config.logger.others.items():
        check_logger(key, options)
    chosen = list(map(require_suite, config.suite))
    for name in config.suites:
        if require_suite(name) not in chosen:
            raise UserError(f"suites.{name} has options, but {name} is not run; add it to suite=[...].")


def find_checkpoints(config: EvalConfig) -> list[str]:
    """Checks the config, and returns the checkpoints that it names."""
    _check(config)
    checkpoints = [found for pattern in config.checkpoints for found in _find_checkpoints(pattern)]
    if not checkpoints:
        raise UserError("checkpoint is empty; give a run folder, a checkpoint, timm/<name> or hf/<name>.")
    if len(checkpoints) > 1 and config.run_dir is not None:
        raise UserError(f"run_dir can hold one run's scores, and checkpoint names {len(checkpoints)}; leave it out.")
    return checkpoints


def _evaluate_sweep(checkpoints: list[str], config: EvalConfig, devices: Devices) -> dict[str, list[str]]:
    """Every run is checked before the first is scored. They are then loaded again, as many at a time as fit."""
    problems, sizes = {}, {}
    for checkpoint in checkpoints:
        try:
            evaluation = prepare(checkpoint, config, in_sweep=True)
            sizes[checkpoint] = _bytes_of(evaluation)
            _note_command(evaluation, config)
        except (UserError, OSError) as error:
            problems[checkpoint] = error
    if not sizes:
        raise problems[checkpoints[0]]
    failures = Failures(shared=True)
    for checkpoint, problem in problems.items():
        with failures.attempt(checkpoint):
            raise problem
    context = _context(config, devices)
    records: dict[str, list[str]] = defaultdict(list)
    for group in _groups_that_fit(sizes, context.ranks.broadcast(lambda: _room_for_models(devices.device))):
        evaluator, added = Evaluator(context), {}
        for checkpoint in group:
            with failures.attempt(checkpoint):
                evaluator.add(evaluation := prepare(checkpoint, config, in_sweep=True))
                added[checkpoint] = evaluation
        for checkpoint, evaluation in added.items():
            with failures.attempt(checkpoint):
                records[str(evaluation.store.folder.path)] += _finish(evaluation, evaluator, config)
    if failure := failures.summary(len(checkpoints)):
        raise failure
    return dict(records)


def _note_command(evaluation: Evaluation, config: EvalConfig) -> None:
    """Not in an export, which may be published, since a command has paths."""
    file = evaluation.loaded.file
    if config.command is not None and is_first_rank() and (file is None or file.name != WEIGHTS_NAME):
        add_command(evaluation.store.folder, config.command)


def _bytes_of(evaluation: Evaluation) -> int:
    models = {evaluation.model, *(trial.source for trial in evaluation.trials if trial.source is not None)}
    return sum(tensor.nbytes for model in models for tensor in model.state_dict().values())


def _room_for_models(device: torch.device) -> int:
    """The rest of a GPU is left to the activations."""
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _ROOM_ON_A_CPU


def _groups_that_fit(sizes: dict[str, int], room: int) -> list[list[str]]:
    groups: list[list[str]] = []
    for checkpoint, size in sizes.items():
        if not groups or size + sum(sizes[one] for one in groups[-1]) > room:
            groups.append([])
        groups[-1].append(checkpoint)
    return groups


def _find_checkpoints(pattern: str) -> list[str]:
    """A file or a run is taken as it is. Of a sweep, the finished runs are taken, and the others named."""
    if WeightSource.parse(pattern).is_published:
        return [pattern]
    paths = expand(pattern)
    runs = find_runs(path for path in paths if path.is_dir())
    if not paths or (paths == [Path(pattern).expanduser()] and [run.path for run in runs] in ([], paths)):
        return [pattern]
    found = [str(path) for path in paths if path.is_file() and (path.suffix == ".ckpt" or not runs)]
    exports = {path for path in paths if RunFolder(path).exported_weights.is_file()}
    exports |= {run.path for run in runs if run.exported_weights.is_file()}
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
        raise UserError(
            f"There is no finished run in {pattern}; give a run folder, a checkpoint, timm/<name> or hf/<name>."
        )
    return found


def prepare(checkpoint: str, config: EvalConfig, *, in_sweep: bool, planning: bool = False) -> Evaluation:
    """With `planning`, no split is read to compare it with the training run's. The job itself does that."""
    loaded = LoadedCheckpoint.load(
        checkpoint, config.weights, config.backend, in_sweep=in_sweep, attention=config.attention
    )
    if config.expected_task not in (None, task := loaded.run["task"]):
        raise UserError(f"{checkpoint} is a model of the task {task}, not {config.expected_task}; leave task out.")
    return _prepare_loaded(loaded, config, planning)


def _prepare_loaded(loaded: LoadedCheckpoint, config: EvalConfig, planning: bool = False) -> Evaluation:
    task, trained = task_class(loaded.run["task"]), loaded.config
    seeds = {} if config.seed is None else {name: {"seed": config.seed} for name in config.suite}
    suites = build_suites(config.suite, task.name, trained.get("suites", {}), seeds, config.suites)
    store = ResultStore(loaded.scores_folder(config.runs_root, config.run_dir))
    store.require_owner(loaded.run)
    loaded = loaded.identified(store.folder)
    data = loaded.trained_data
    subject = task.subject(loaded.model, data if planning else _with_samples(data, loaded, task), config.data)
    for name in (".", "cells", "records"):
        require_writable(store.folder.path / name, "run_dir for the scores")
    return Evaluation(loaded, store, trials_of(suites, subject))


def _with_samples(data: dict[str, Any], loaded: LoadedCheckpoint, task: type[Task]) -> dict[str, Any]:
    """The training run's `data.*`, with what is known of its training and validation samples."""
    trained = dict(data)
    if loaded.file is not None and loaded.identity is not None and loaded.identity.data:
        # A sample may have been repaired since this checkpoint was saved.
        latest = Identity.known_of(loaded.own_folder(Path()))
        trained["digests"] = loaded.identity.data + latest.data
    if loaded.weights.get("chosen_by"):
        chosen_on = loaded.validated_on
        if chosen_on is None:  # An older checkpoint: its run's validation split may still be where it was.
            with suppress(UserError):
                hashes = task.validation_hashes(task.subject(loaded.model, trained, {}))
                chosen_on = None if hashes is None else split_record(hashes)
        trained["chosen_on"] = chosen_on
    return trained


def _score(evaluation: Evaluation, config: EvalConfig, devices: Devices) -> dict[str, list[str]]:
    evaluator = Evaluator(_context(config, devices))
    evaluator.add(evaluation)
    return {str(evaluation.store.folder.path): _finish(evaluation, evaluator, config)}


def _context(config: EvalConfig, devices: Devices) -> EvalContext:
    devices.make_current()
    workers = count_workers(config.workers, devices.device, devices.per_node)
    return EvalContext(Ranks.current(devices.device), config.batch_size, workers, devices.dtype, devices.tf32)


def _finish(evaluation: Evaluation, evaluator: Evaluator, config: EvalConfig) -> list[str]:
    """Returns the files of its records."""
    log.info("\n".join([_describe_weights(evaluation.loaded), *evaluation.backends]))
    records, folder = evaluator.finish(evaluation), evaluation.store.folder
    with open_loggers(config.logger, folder.path, evaluator.context.ranks.index) as loggers:
        loggers.log_scores(records)
    log.info("\n%s\n", score_table(records))
    counts = evaluation.cells_scored, evaluation.cells_reused
    log.info("Cells: %d scored, %d already done. Results: %s", *counts, folder.results_file)
    return list(map(ResultStore.record_name, records))


def _describe_weights(loaded: LoadedCheckpoint) -> str:
    weights, swap = loaded.weights, loaded.run["settings"].get("swap")
    swapped = f", with the attention changed to {' '.join(loaded.swap_words)}" if swap else ""
    if loaded.file is None:
        return f"Weights: {weights['checkpoint']}{swapped}"
    chosen = f", chosen by {weights['chosen_by']}" if weights["chosen_by"] else ""
    step = f"step {weights['step']:,} of {weights['total_steps']:,}" if "step" in weights else "imported"
    return f"Weights: the {weights['kind']} ones of {loaded.file} ({step}{chosen}){swapped}"
