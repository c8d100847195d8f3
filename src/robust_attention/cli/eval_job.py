"""One evaluation job: find the checkpoints, check every suite's data, then score."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning import Fabric

from robust_attention.cli.composing import Config
from robust_attention.cli.console import Failures, quieten_libraries
from robust_attention.cli.suites import absolute, build_suites, default_root
from robust_attention.cli.train_job import require_one_process_in_sweeps
from robust_attention.data.loading import count_workers
from robust_attention.data.splits import ImageData
from robust_attention.errors import UserError
from robust_attention.models.checkpoints import names_timm_model
from robust_attention.options import as_list, require_integer, require_known
from robust_attention.robustness.candidate import Candidate
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.ranks import Ranks
from robust_attention.robustness.records import ScoreBook
from robust_attention.robustness.scoring import Scorer
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites import suite_class
from robust_attention.robustness.titles import score_table
from robust_attention.runs import RunFolder, expand, find_runs
from robust_attention.training.devices import Devices, find_devices

log = logging.getLogger(__name__)

_GROUP_KEYS = {
    "attention": ("backend",),
    "trainer": ("accelerator", "devices", "num_nodes", "precision"),
    "data": ("root", "val_split", "holdout", "workers"),
}


def evaluate(config: Config) -> None:
    quieten_libraries()
    for group, keys in _GROUP_KEYS.items():
        require_known(f"In eval, {group}", config[group], keys)
    require_integer("batch_size", config["batch_size"])
    chosen = [suite_class(name).name for name in as_list(config["suite"])]
    for name in config["suites"] if isinstance(config["suites"], dict) else ():
        if suite_class(name).name not in chosen:
            raise UserError(f"suites.{name} has options, but {name} is not run; add it to suite=[...].")
    devices = find_devices(config["trainer"])
    require_one_process_in_sweeps(devices.ranks)

    checkpoints = [found for pattern in as_list(config["checkpoint"]) for found in _find_checkpoints(str(pattern))]
    if len(checkpoints) == 1:
        return _evaluate_one(checkpoints[0], config, devices)
    if config["run_dir"] is not None:
        raise UserError(f"run_dir can hold one run's scores, and checkpoint names {len(checkpoints)}; leave it out.")
    failures = Failures()
    for checkpoint in checkpoints:
        with failures.attempt(checkpoint):
            _evaluate_one(checkpoint, config, devices)
    return failures.raise_any()


def _find_checkpoints(pattern: str) -> list[str]:
    """A file or a run is taken as it is. Of a sweep, the finished runs are taken, and the others named."""
    if names_timm_model(pattern):
        return [pattern]
    paths = expand(pattern)
    runs = find_runs(path for path in paths if path.is_dir())
    if not paths or (paths == [Path(pattern).expanduser()] and [run.path for run in runs] in ([], paths)):
        return [pattern]
    found = [str(path) for path in paths if path.is_file() and (path.suffix == ".ckpt" or not runs)]
    for run in runs:
        state = (run.status() or {}).get("state", "finished")
        if state == "finished" and run.last_checkpoint.is_file():
            found.append(str(run.path))
        else:
            log.warning(
                "%s is left out: %s.",
                run.path,
                "it has no checkpoint" if state == "finished" else f"its state is '{state}'",
            )
    if not found:
        raise UserError(f"There is no finished run in {pattern}; give a run folder, a checkpoint or timm/<name>.")
    return found


def _evaluate_one(checkpoint: str, config: Config, devices: Devices) -> None:
    candidate = Candidate.load(checkpoint, config["weights"], config["attention"]["backend"])
    task, trained = candidate.run["task"], candidate.config
    if config["expected_task"] not in (None, task):
        raise UserError(f"{checkpoint} is a model of the task {task}, not {config['expected_task']}; leave task out.")
    seeds = {} if config["seed"] is None else {name: {"seed": config["seed"]} for name in as_list(config["suite"])}
    suites = build_suites(config["suite"], task, trained.get("suites", {}), seeds, config["suites"])
    data, same_split = _validation_data(task, trained.get("data", {}), config["data"])
    if config["run_dir"] is None:
        book = ScoreBook(candidate.own_folder(Path(str(config["runs_root"])).expanduser()))
    else:
        book = ScoreBook(RunFolder(Path(str(config["run_dir"])).expanduser()))
    book.require_owner(candidate.run)
    workers = count_workers(config["data"]["workers"], devices.device, devices.per_node)
    subject = Subject(candidate.model, data)
    trials = [trial for suite in suites for trial in suite.trials(subject)]

    scorer = Scorer(_start_ranks(config["trainer"], devices), config["batch_size"], workers, devices.dtype)
    evaluation = Evaluation(candidate, book, scorer, on_chosen_split=same_split)
    log.info("\n".join([_describe_weights(candidate), *evaluation.describe()]))
    records = evaluation.run(trials)
    log.info("\n%s\n", score_table(records))
    counts = evaluation.cells_scored, evaluation.cells_reused
    log.info("Cells: %d scored, %d already done. Results: %s", *counts, book.folder.results_file)


def _validation_data(task: str, trained: dict[str, Any], given: dict[str, Any]) -> tuple[ImageData, bool]:
    """The run's own split unless the user names another, and whether it is that one."""
    stored = {field.name: trained[field.name] for field in fields(ImageData) if field.name in trained}
    options = stored | {key: given[key] for key in ("root", "val_split", "holdout") if given[key] is not None}
    if options.get("holdout") not in (0, stored.get("holdout")):
        raise UserError(
            f"The model was not trained with data.holdout={options['holdout']}, so it has seen those images; "
            "leave data.holdout out, or give 0 for the validation split."
        )
    if given["val_split"] is not None and given["holdout"] is None:
        options["holdout"] = 0
    root = options.get("root")
    moved = root is None or not (str(root).startswith("hf:") or Path(str(root)).exists())
    if given["root"] is None and options.get("source") != "digits" and moved:
        root = default_root(task) or root
    same_split = all(options.get(key) == stored.get(key) for key in ("holdout", "val_split"))
    options["root"] = absolute(root)
    return ImageData(**options), same_split


def _start_ranks(trainer: dict[str, Any], devices: Devices) -> Ranks:
    if Ranks.current(devices.device).count < devices.ranks:
        Fabric(strategy="ddp", **{key: trainer[key] for key in ("accelerator", "devices", "num_nodes")}).launch()
    return Ranks.current(devices.device)


def _describe_weights(candidate: Candidate) -> str:
    weights = candidate.weights
    if candidate.file is None:
        return f"Weights: {weights['checkpoint']}"
    chosen = f", chosen by {weights['chosen_by']}" if weights["chosen_by"] else ""
    step = f"step {weights['step']:,} of {weights['total_steps']:,}"
    return f"Weights: the {weights['kind']} ones of {candidate.file} ({step}{chosen})"
