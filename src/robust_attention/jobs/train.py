"""One training job: check the config, then the data, then train and score."""

import logging
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from robust_attention.attention import AttentionPlan
from robust_attention.core.caching import once
from robust_attention.core.plugins import load_plugins, named_plugins
from robust_attention.core.runs import RunFolder, absolute, default_root, unless_damaged
from robust_attention.core.settings import folder_name, spell
from robust_attention.core.validation import as_list, from_options, require_choice
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import DamagedFile, UserError
from robust_attention.jobs.config import Config
from robust_attention.jobs.console import quieten_libraries
from robust_attention.jobs.suites import build_suites
from robust_attention.models.checkpoints import stored_hashes
from robust_attention.models.parents import Parent, choose_parent
from robust_attention.robustness.checkpoint import LoadedCheckpoint
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.results import ResultStore, kept_as
from robust_attention.robustness.stored_cells import StoredCells
from robust_attention.robustness.suites import Suite, trials_of
from robust_attention.robustness.titles import score_table
from robust_attention.robustness.trials import EvalContext, Trial
from robust_attention.tasks.base import task_named
from robust_attention.training.devices import Devices, choose_precision
from robust_attention.training.fit import fit
from robust_attention.training.loggers import LoggerOptions, RunLog
from robust_attention.training.module import TaskModule
from robust_attention.training.recovery import FinalWeightsLost
from robust_attention.training.trainer import TrainerConfig

log = logging.getLogger(__name__)


class TrainJob(NamedTuple):
    module: TaskModule
    folder: RunFolder
    logger: LoggerOptions
    trials: list[Trial]
    backend: str
    scoring: Devices  # those of training, at `eval_precision`
    resume_from: str | None


def train(config: Config) -> None:
    job = Ranks.of_job().together(lambda: prepare(config))
    try:
        progress = fit(job.module, job.folder, job.logger, config, partial(_score, job), job.resume_from)
    except FinalWeightsLost as error:
        if not Ranks.of_job().broadcast(lambda: is_complete(job)):
            raise
        log.warning("%s", error)
        log.info("%s has finished training, and is not trained again. Its scores are kept.", job.folder.path)
        return
    if not progress.finished:
        log.info("Stopped at step %s of %s. The same command goes on from there.", progress.step, progress.total_steps)
        return
    training = progress.seconds - progress.validation_seconds
    log.info(
        "Trained in %.0f s, at %s samples/s with %.0f%% of the time waiting for data. To evaluate it:\n  %s",
        progress.seconds,
        f"{progress.samples / training:,.0f}",
        100 * progress.waiting_seconds / training,
        _eval_command(job.folder, config["plugins"]),
    )


def is_complete(job: TrainJob) -> bool:
    """Whether the run has finished, and has all the scores that this job asks for. No weights are loaded."""
    folder, store = job.folder, ResultStore(job.folder)
    if (unless_damaged(folder.status) or {}).get("state") != "finished":
        return False
    scored = [record["weights"] for record in store.records() if not kept_as(record["weights"])]
    hashes = [one["hash"] for one in scored if one["kind"] == "raw" and one.get("step") == job.module.total_steps]
    with suppress(FileNotFoundError, DamagedFile):
        hashes.append(stored_hashes(folder.last_checkpoint)["raw"])
    if not hashes:
        return False
    loaded = LoadedCheckpoint(job.module.model, None, {"hash": hashes[-1]}, {}, {}, job.backend)
    return StoredCells(loaded, store, job.scoring.dtype, job.scoring.tf32).cover(job.trials)


def check_options(config: Config) -> tuple[Any, list[Suite]]:
    """The recipe and the suites. No data is read."""
    load_plugins(config["plugins"])
    recipe = task_named(config["task"]).recipe(config)
    suites = build_suites(["clean", *as_list(config["suite"])], recipe.task, config["suites"])
    if config["suites"]:  # The options of other suites are checked too, since `eval` will take them from here.
        build_suites(list(config["suites"]), recipe.task, config["suites"])
    return recipe, suites


def prepare(config: Config, devices: Devices | None = None) -> TrainJob:
    """Writes nothing but caches, and resolves `config` in place. `devices` are those of another machine."""
    quieten_libraries()
    _resolve_paths(config)
    recipe, suites = check_options(config)
    task = task_named(config["task"])
    logger = from_options(LoggerOptions, "logger", config["logger"])
    shared = ("seed", "batch_size", "max_device_batch", "checkpoint_minutes", "keep_every", "activation_checkpointing")
    launch = TrainerConfig(
        config["trainer"],
        workers=config["data"]["workers"],
        devices=devices,
        compile=config.get("compile", "auto"),
        diagnostics=config.get("diagnostics", False),
        **{key: config[key] for key in shared},
    )
    precision = choose_precision(config.get("eval_precision", "32-true"), launch.devices.device, "eval_precision")
    scoring = replace(launch.devices, precision=precision)
    plan = recipe.shape.plan(recipe.attention)
    for variant in plan.variants(recipe.shape.site) if launch.devices.device.type != "meta" else ():
        variant.describe(launch.devices.device, launch.devices.dtype)  # A backend that cannot run here says so now.

    parent = _load_parent(config, plan, recipe.shape.heads)
    if parent is not None:
        recipe = replace(recipe, attention=parent.keeping_queries(plan, recipe.attention))
    module = task.module(recipe, launch, parent)
    subject = task.subject(recipe.task, module.model, module.settings["data"] | config["data"], {})
    trials = trials_of(suites, subject)
    for text in (text for trial in trials for text in trial.warnings):
        log.warning("%s", text)  # Better known before a long training than after it.
    folder = _run_folder(config, module, task.architecture)
    config |= {"attention": module.network.plan.settings(), "run_dir": str(folder.path)}
    backend = config["attention"].get("backend", "auto")
    return TrainJob(module, folder, logger, trials, backend, scoring, config["resume_from"])


def _load_parent(config: Config, plan: AttentionPlan, heads: int) -> Parent | None:
    whole = require_choice("init_state", config["init_state"], ("weights", "all")) == "all"
    if config["init_from"] is None:
        if whole:
            raise UserError("init_state=all needs a run to go on from; add init_from=<run>.")
        return None
    config["init_from"] = choose_parent(config["init_from"], plan.settings(), config["seed"])
    source = config["init_from"]
    return once(("parent", source, whole, heads), lambda: Parent.load(source, whole_state=whole, heads=heads))


def _eval_command(folder: RunFolder, plugins: list[str]) -> str:
    script = Path(sys.argv[0])
    if script.name == "train.py":
        program = ["python", str(script.with_name("eval.py"))]
    elif script.name in ("robust-attention", "__main__.py", "worker.py", "_submit.py"):
        program = ["robust-attention", "eval"]
    else:  # A user's own script is the one that knows its variant.
        program = ["python", str(script), "eval"]
    named = [f"plugins={spell(plugins[0] if len(plugins) == 1 else plugins)}"] if plugins else []
    return shlex.join([*program, f"checkpoint={folder.path}", *named])


def _resolve_paths(config: Config) -> None:
    if config["init_from"] == "required":
        raise UserError("This experiment starts from trained weights; add init_from=<run>, or null for random ones.")
    data, config["init_from"] = config["data"], absolute(config["init_from"])
    config["resume_from"] = absolute(config.get("resume_from"))
    config["plugins"] = list(map(str, named_plugins(config["plugins"])))
    if data["root"] is None and data.get("source") != "digits":
        data["root"] = default_root(config["task"])
    data["root"] = absolute(data["root"])
    if isinstance(data.get("classes"), str):
        data["classes"] = absolute(data["classes"])
    for options in config["suites"].values() if isinstance(config["suites"], Mapping) else ():
        for key in options.keys() & {"root", "source"} if isinstance(options, Mapping) else ():
            options[key] = absolute(options[key])


def _run_folder(config: Config, module: TaskModule, architecture: str) -> RunFolder:
    if config["run_dir"] is not None:
        return RunFolder(Path(str(config["run_dir"])).expanduser())
    plan, shape = module.network.plan, module.network.shape
    options = (f"{key}{spell(value)}" for key, value in plan.changed_settings().items() if key != "backend")
    name = folder_name([plan.name, *options, f"{architecture}{shape.depth}x{shape.width}"], module.settings)
    return RunFolder(Path(str(config["runs_root"])).expanduser() / config["task"] / name / f"seed{config['seed']}")


def _score(job: TrainJob, destination: RunLog) -> None:
    """From the saved file, so that `eval` at the same precision repeats the numbers."""
    loaded, launch = LoadedCheckpoint.load(str(job.folder.last_checkpoint), backend=job.backend), job.module.launch
    batch_size = min(launch.batch.per_device, EvalContext.batch_size)
    context = EvalContext(
        Ranks.current(job.scoring.device), batch_size, launch.workers, job.scoring.dtype, job.scoring.tf32
    )
    evaluation = Evaluator(loaded, ResultStore(job.folder), context)
    records = evaluation.run(job.trials)
    if evaluation.cells_scored:
        destination.log_scores(records)
    log.info("\n%s\n", score_table(records))
