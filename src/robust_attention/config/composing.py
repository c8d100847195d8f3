"""Composes a command's jobs as plain data, with Hydra's `compose`.

`hydra.main` is used only where Hydra has to be in charge: for its flags, for a sweeper such as Optuna's, and for
launchers other than SLURM and joblib.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from robust_attention import limits
from robust_attention.config.files import FileConfigSource, own_hydra, require_not_hidden
from robust_attention.config.hydra_errors import explaining_errors
from robust_attention.config.overrides import GROUPS, CommandLine
from robust_attention.console import mistakes_as_messages, open_console
from robust_attention.errors import UserError
from robust_attention.jobs.config import Config, require_groups
from robust_attention.launch.run import Composed
from robust_attention.options import as_list, require_known
from robust_attention.version import CONF, group_choices, read_shipped_config

_BASIC, _SLURM = "hydra._internal.core_plugins.basic_", "robust_attention.launch.slurm"
_JOBLIB = "hydra_plugins.hydra_joblib_launcher."

T = TypeVar("T")
# Runs a job at once, given Hydra's own config, and returns its metric.
RunNow = Callable[[Composed, DictConfig], float | None]


def compose(command: str, argv: Sequence[str], run_now: RunNow | None = None) -> list[Composed]:
    """Every job of a command line, but those that `run_now` has run for a sweeper or launcher of Hydra's."""
    line = CommandLine.parse(command, argv)
    with explaining_errors(command), own_hydra():
        return _with_plugin_configs(line, lambda: _compose_jobs(line, run_now))


def compose_one(command: str, argv: Sequence[str], *, partial: bool = False) -> tuple[Config, dict[str, Any]]:
    """One job's config, and the file that was chosen of each group.

    Args:
        argv: overrides, and perhaps `--config-dir`.
        partial: leaves missing values as `???`, and the config unchecked.
    """
    line = CommandLine.parse(command, argv)
    if flags := [argument for argument in argv if argument in (*line.flags, "-m", "--multirun")]:
        raise UserError(f"{flags[0]} is for the command line; give key=value overrides, and loop for a sweep.")
    with explaining_errors(command), own_hydra():
        config = _with_plugin_configs(line, lambda: _hydra_compose(line, line.overrides))
        if config.hydra.mode == RunMode.MULTIRUN and not partial:
            raise UserError("This config starts a sweep, and a call runs one job; loop over calls, or use the command.")
        _describe_job(config.hydra, None)
        own, choices = _without_hydra(config), dict(config.hydra.runtime.choices)
        content: Any = OmegaConf.to_container(own, resolve=True) if partial else _plain(own, command, choices)
    return content, choices


def _hydra_compose(line: CommandLine, overrides: Sequence[str]) -> DictConfig:
    if not GlobalHydra.instance().is_initialized():
        hydra.initialize_config_dir(str(CONF), job_name=line.command, version_base="1.3")
    config = hydra.compose(line.command, [*line.search_path, *overrides], return_hydra_config=True)
    HydraConfig.instance().cfg = config  # type: ignore[assignment]  # for ${hydra:...}
    return config


def _compose_jobs(line: CommandLine, run_now: RunNow | None) -> list[Composed]:
    if line.flags:
        return _run_hydra_main(line, run_now)
    given = OverridesParser.create().parse_overrides(line.overrides)
    if swept := next((one for one in given if one.is_sweep_override() and one.is_hydra_override()), None):
        raise UserError(f"{swept.key_or_group} is one of Hydra's own settings, which cannot be swept; give one value.")
    first = _hydra_compose(line, [str(one.input_line) for one in given if not one.is_sweep_override()])
    require_not_hidden(f"{line.command}.yaml")
    setup = first.hydra
    if setup.callbacks or setup.job.env_set:
        raise UserError("hydra.callbacks and hydra.job.env_set would not reach a job; use callbacks, or your shell.")
    if not line.is_sweep and setup.mode != RunMode.MULTIRUN:
        if swept := next((one for one in given if one.is_sweep_override()), None):
            words = str(swept.input_line).lstrip("+")
            raise UserError(f"'{words}' has several values; add -m to sweep them, or write a list as [a,b].")
        _describe_job(setup, None)
        return [_job(_without_hydra(first), line.command, setup, line.overrides, None)]

    is_grid, launcher = setup.sweeper._target_.startswith(_BASIC), setup.launcher._target_
    if launcher == _SLURM and not is_grid:
        raise UserError(
            "hydra/launcher=slurm submits jobs without waiting for their metrics, which this sweeper needs; "
            "run the sweep inside one SLURM job, with hydra/launcher=joblib."
        )
    if run_now is None and not is_grid:
        raise UserError("A search chooses its jobs as it goes, so they cannot be listed; leave --cfg job out.")
    if run_now is not None and not (is_grid and launcher.startswith((_BASIC, _SLURM, _JOBLIB))):
        return _run_hydra_main(line, run_now)
    in_files = [f"{key}={values}" for key, values in (setup.sweeper.params or {}).items()]
    return list(_compose_grid(line, [*OverridesParser.create().parse_overrides(in_files), *given], setup))


def _describe_job(setup: DictConfig, number: int | None) -> None:
    """Sets what `hydra.main` would, for interpolations such as `${hydra:job.num}`. A single job has no number."""
    if number is None:
        setup.mode, folder = RunMode.RUN, Path(str(setup.run.dir))
    else:
        setup.mode, setup.job.id, setup.job.num = RunMode.MULTIRUN, str(number), number
        folder = Path(str(setup.sweep.dir), str(setup.sweep.subdir))
    setup.runtime.output_dir = str(folder.absolute())


def _compose_grid(line: CommandLine, overrides: Sequence[Override], setup: DictConfig) -> Iterator[Composed]:
    """Composing takes a tenth of a second. So jobs that differ only in plain values share it, and then set those."""
    grid = {one.get_key_element(): _values_of(one, line) for one in overrides}
    if math.prod(map(len, grid.values())) > limits.SWEEP_JOBS:
        raise UserError(f"The sweep has more than {limits.SWEEP_JOBS:,} jobs, which is the limit; split it.")
    parse, name = cache(OverridesParser.create().parse_override), f"sweep-{Path(setup.sweep.dir).name}"
    keys = [key.lstrip("+~") for key in grid]

    @cache
    def is_plain(override: str) -> bool:
        key, value = parse(override).key_or_group, parse(override).value()
        is_group = key in setup.runtime.choices or any(
            (folder / key).is_dir() for folder in (CONF, *FileConfigSource.folders)
        )
        overlaps = sum(f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.") for other in keys) > 1
        return not (is_group or overlaps or isinstance(value, dict) or parse(override).is_delete())

    composed: dict[tuple[str, ...], tuple[DictConfig, DictConfig]] = {}
    for number, job in enumerate(product(*grid.values())):
        values = [one for one, choices in zip(job, grid.values(), strict=True) if len(choices) > 1 and is_plain(one)]
        shared = tuple(one for one in job if one not in values)
        if shared in composed:
            whole, own = composed[shared]
            for override in map(parse, values):
                OmegaConf.update(own, override.key_or_group, override.value(), merge=False)
            HydraConfig.instance().cfg = whole  # type: ignore[assignment]
        else:
            whole = _hydra_compose(line, job)
            _describe_job(whole.hydra, number)
            own = _without_hydra(whole)
            if not re.search(
                r"\$\{hydra:(?!runtime\.c)", str(own)
            ):  # Otherwise it depends on the job's number or name.
                composed[shared] = whole, own
        yield _job(own, line.command, whole.hydra, job, name)


def _values_of(override: Override, line: CommandLine) -> list[str]:
    """The override with each of its values."""
    if override.is_delete():
        return [str(override.input_line)]
    if not override.is_sweep_override():
        values = [override.get_value_element_as_str()]
    elif isinstance(pattern := override.value(), Glob):
        loader = GlobalHydra.instance().config_loader()
        values = pattern.filter(
            loader.get_group_options(override.key_or_group, config_name=line.command, overrides=line.search_path)
        )
    elif override.is_discrete_sweep():
        values = list(islice(override.sweep_string_iterator(), limits.SWEEP_JOBS + 1))
    else:
        raise UserError(f"{override.input_line} needs a sweeper that draws values; add hydra/sweeper=optuna.")
    if not values:
        raise UserError(f"{override.input_line} has no values; give one or more.")
    return [f"{override.get_key_element()}={value}" for value in values]


def _run_hydra_main(line: CommandLine, run_now: RunNow | None) -> list[Composed]:
    def on_job(config: DictConfig) -> float | None:
        setup: Any = HydraConfig.get()
        name = f"sweep-{Path(setup.sweep.dir).name}" if setup.mode == RunMode.MULTIRUN else None
        with mistakes_as_messages(), explaining_errors(line.command):  # A wrong config ends the whole sweep.
            job = _job(config, line.command, setup, setup.overrides.task, name)
        if run_now is not None and name is not None:
            return run_now(job, setup)
        composed.append(job)  # After a flag that does not end the command, such as --config-name.
        return None

    composed: list[Composed] = []
    before, folder = sys.argv, [] if line.config_dir is None else [f"--config-dir={line.config_dir}"]
    sys.argv = [before[0], *folder, *(["-m"] if line.is_sweep else []), *line.overrides, *line.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints its own account of an error, and exits.
    GlobalHydra.instance().clear()
    try:
        hydra.main(str(CONF), line.command, version_base="1.3")(on_job)()
    finally:
        sys.argv = before
        open_console()  # Hydra has configured logging.
    return composed


def _with_plugin_configs(line: CommandLine, work: Callable[[], T]) -> T:
    """Calls `work`. If it lacks a task or a model, calls it again with those that the job's plug-ins register."""
    try:
        return work()
    except MissingConfigException as error:
        if not str(error.missing_cfg_file).startswith(("task/", "model/")):
            raise
        given = OverridesParser.create().parse_overrides(line.overrides)
        sources = [one for one in given if one.key_or_group in ("plugins", "experiment")]
        single = [str(one.input_line) for one in sources if not one.is_sweep_override()]
        GlobalHydra.instance().clear()
        config: Any = OmegaConf.to_container(_hydra_compose(line, ["task=digits", "model=deit_tiny", *single]))
        if not config["plugins"] and "robust_attention.models" not in sys.modules:
            raise
    from robust_attention.config.plugin_configs import offering_plugins

    with offering_plugins(config["plugins"]):
        GlobalHydra.instance().clear()
        return work()


def _job(config: DictConfig, command: str, setup: Any, overrides: Sequence[str], sweep: str | None) -> Composed:
    target: str = setup.launcher._target_
    options: Any = (
        OmegaConf.to_container(setup.launcher, resolve=True) if target.startswith((_SLURM, _JOBLIB)) else None
    )
    slurm, joblib = (options, None) if target == _SLURM else (None, options)
    own = [one.lstrip("+") for one in overrides if not one.lstrip("+~").startswith(("hydra.", "hydra/"))]
    return Composed(_plain(config, command, setup.runtime.choices), own, sweep, slurm, joblib)


def _without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _plain(config: DictConfig, name: str, choices: Mapping[str, Any]) -> Config:
    """A composed config as plain data, with its keys checked."""
    content: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    _require_effect(content, choices)
    own = [key for key in read_shipped_config(f"{name}.yaml") if key not in ("defaults", "hydra")]
    require_known(name, content, [*(GROUPS if name == "train" else ["logger"]), *own])
    require_groups(content)
    return content


def plain_composed(config: DictConfig, name: str) -> Config:
    """The same of a config that the user has composed with `hydra.compose`."""
    with explaining_errors(name), own_hydra():
        if "hydra" in config:
            HydraConfig.instance().set_config(config)
        return _plain(_without_hydra(config), name, {})


def _require_effect(content: Config, choices: Any) -> None:
    """These keys choose a file in a `defaults` list. Anywhere else in a file, they would do nothing."""
    for group in ("experiment", "debug"):
        if group in content:
            raise UserError(
                f"The {group} '{choices.get(group)}' has no effect under the key `{group}`; give its file "
                f"`# @package _global_`, and name another {group} in its `defaults` list."
            )
    shipped = group_choices("task")
    if choices.get("task") in shipped and content.get("task") in shipped and content["task"] != choices["task"]:
        raise UserError(
            f"The experiment '{choices.get('experiment')}' has `task: {content['task']}`, which only renames the task "
            f"{choices['task']}; write `- override /task: {content['task']}` in its `defaults` list."
        )
    for suite in ("clean", *as_list(content.get("suite"))):
        require_not_hidden(f"suites/{suite}.yaml")
