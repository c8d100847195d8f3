"""One training job: check the config, then the data, then train and score."""

import logging
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from robust_attention.cli.composing import Config, in_sweep
from robust_attention.cli.console import quieten_libraries
from robust_attention.cli.suites import absolute, build_suites, default_root
from robust_attention.cli.tasks import task_named
from robust_attention.errors import UserError
from robust_attention.models.parents import Parent
from robust_attention.options import as_list, from_options
from robust_attention.plugins import load_plugins, plugin_files
from robust_attention.robustness.candidate import Candidate
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.ranks import Ranks
from robust_attention.robustness.records import ScoreBook
from robust_attention.robustness.scorer import Scorer
from robust_attention.robustness.suites import trials_of
from robust_attention.robustness.titles import score_table
from robust_attention.robustness.trials import Trial
from robust_attention.runs import RunFolder
from robust_attention.settings import folder_name, spell
from robust_attention.training.fit import fit
from robust_attention.training.launch import Launch
from robust_attention.training.loggers import LoggerOptions
from robust_attention.training.module import TaskModule
from robust_attention.training.run_log import RunLog

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    quieten_libraries()
    _resolve_paths(config)
    load_plugins(config["plugins"])
    task = task_named(config["task"])
    recipe = task.recipe(config)
    logger = from_options(LoggerOptions, "logger", config["logger"])
    launch = Launch(
        config["trainer"],
        seed=config["seed"],
        batch_size=config["batch_size"],
        max_device_batch=config["max_device_batch"],
        workers=config["data"]["workers"],
        checkpoint_minutes=config["checkpoint_minutes"],
    )
    require_one_process_in_sweeps(launch.devices.ranks)
    for variant in recipe.shape.plan(recipe.attention).variants(recipe.shape.site):
        variant.describe(launch.devices.device, launch.devices.dtype)  # A back end that cannot run here says so now.
    suites = build_suites(["clean", *as_list(config["suite"])], recipe.task, config["suites"])
    if config["suites"]:  # The options of other suites are checked too, since `eval` will take them from here.
        build_suites(list(config["suites"]), recipe.task, config["suites"])

    parent = None if config["init_from"] is None else Parent.load(config["init_from"])
    if parent is not None:
        recipe = replace(
            recipe, attention=parent.keeping_queries(recipe.shape.plan(recipe.attention), recipe.attention)
        )
    module = task.module(recipe, launch, parent)
    subject = task.subject(recipe.task, module.model, module.settings["data"] | config["data"], {})
    trials = trials_of(suites, subject)
    for text in (text for trial in trials for text in trial.warnings):
        log.warning("%s", text)  # Better known before a long training than after it.
    folder = _run_folder(config, module, task.architecture)
    config |= {"attention": module.network.plan.settings(), "run_dir": str(folder.path)}

    progress = fit(
        module,
        folder,
        logger,
        config,
        partial(_score, folder, trials, launch, config["attention"].get("backend", "auto")),
    )
    if progress.step < progress.total_steps:
        log.info(
            "Stopped at step %s of %s. The same command goes on from there.",
            progress.step,
            progress.total_steps,
        )
        return
    script = Path(sys.argv[0])
    usual = {
        "train.py": f"python {shlex.quote(str(script.with_name('eval.py')))}",
        "robust-attention": "robust-attention eval",
    }
    # A user's own script is the one that knows its variant.
    program = usual.get(script.name, f"python {shlex.quote(str(script))} eval")
    log.info("Trained in %.0f s. To evaluate it:", progress.seconds)
    plugins = config["plugins"]
    words = [
        f"checkpoint={folder.path}",
        *[f"plugins={spell(plugins[0] if len(plugins) == 1 else plugins)}"] * bool(plugins),
    ]
    log.info("  %s %s", program, shlex.join(words))


def require_one_process_in_sweeps(ranks: int) -> None:
    if in_sweep() and ranks > 1:
        raise UserError("With -m, each further device would run the whole sweep again; start each job without -m.")


def _resolve_paths(config: Config) -> None:
    if config["init_from"] == "required":
        raise UserError("This experiment starts from trained weights; add init_from=<run>, or null for random ones.")
    data, config["init_from"] = config["data"], absolute(config["init_from"])
    config["plugins"] = list(map(str, plugin_files(config["plugins"])))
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


def _score(folder: RunFolder, trials: list[Trial], launch: Launch, backend: str, destination: RunLog) -> None:
    """From the saved file and in float32, so that `eval` repeats the numbers."""
    candidate = Candidate.load(str(folder.last_checkpoint), backend=backend)
    ranks = Ranks.current(launch.devices.device)
    if ranks.count == 1 and launch.devices.rank > 0:
        return  # A finished run starts no process group, so its first rank scores alone.
    scorer = Scorer(ranks, min(launch.batch.per_device, Scorer.batch_size), launch.workers)
    evaluation = Evaluation(candidate, ScoreBook(folder), scorer)
    records = evaluation.run(trials)
    if evaluation.cells_scored:
        destination.log_scores(records)
    log.info("\n%s\n", score_table(records))
