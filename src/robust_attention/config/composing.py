"""Has Hydra compose a command's jobs as plain data, and puts Hydra's errors into one line."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robust_attention.config.files import reading_config_files, require_not_hidden
from robust_attention.config.overrides import for_hydra, parses, quoted, require_shallow
from robust_attention.console import mistakes_as_messages, open_console
from robust_attention.errors import UserError, first_line
from robust_attention.jobs.config import Config, require_groups
from robust_attention.launch.run import Composed
from robust_attention.options import as_list, require_known
from robust_attention.runs.settings import flatten
from robust_attention.version import CONF, group_choices, read_shipped_config

_LOCAL, _SLURM = "hydra._internal.core_plugins.basic_launcher", "hydra_plugins.robust_attention_launcher"
_GRID_SWEEPERS = ("hydra._internal.core_plugins.basic_sweeper", "hydra_plugins.robust_attention_launcher")
_GROUPS = ("task", "attention", "model", "data", "augment", "optim", "trainer", "logger", "experiment", "debug")
_EXTRAS = {"hydra/sweeper/optuna": "optuna", "hydra/launcher/joblib": "joblib"}

_NUMBER = r"[+-]?[\d_.]+([eE][+-]?\d+)?"

T = TypeVar("T")


def compose(
    name: str, argv: Sequence[str], run_now: Callable[[Composed, DictConfig], float | None] | None = None
) -> list[Composed]:
    """Every job of a command line.

    Args:
        run_now: runs a job, given Hydra's own config, and returns its metric. It is for the jobs of a launcher or a
            sweeper that needs their results, which are then not returned.
    """
    composed: list[Composed] = []
    escaped: list[Exception] = []

    def collect(config: DictConfig) -> float | None:
        setup: Any = HydraConfig.get()
        is_sweep = setup.mode == RunMode.MULTIRUN
        is_ours = _module_of(setup.launcher) in (_LOCAL, _SLURM) and _module_of(setup.sweeper) in _GRID_SWEEPERS
        if is_sweep and not is_ours and run_now is not None:
            with mistakes_as_messages(), _explaining_errors(name):  # A wrong config ends the whole sweep.
                job = _composed(config, name, setup)
            return run_now(job, setup)
        try:
            composed.append(_composed(config, name, setup))
        except (UserError, OmegaConfBaseException) as error:
            escaped.append(error)  # Raised through Hydra, it would get a line of Hydra's in front.
        return None

    is_sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(argv))
    folder, rest = _split_config_dir(argv)
    arguments = [for_hydra(argument, is_sweep) for argument in _for_command(name, rest)]
    # Hydra's parser refuses a flag between two overrides.
    arguments.sort(key=lambda argument: argument not in ("-m", "--multirun"))
    if folder is not None:
        arguments.insert(0, f"--config-dir={folder}")
    with _explaining_errors(name), reading_config_files(), _as_command_line(arguments):
        _with_plugin_configs(name, argv, lambda: hydra.main(str(CONF), name, version_base="1.3")(collect)())
        if escaped:
            raise escaped[0]
    return composed


def compose_one(name: str, argv: Sequence[str], *, partial: bool = False) -> tuple[Config, dict[str, Any]]:
    """One job's config, and the file that was chosen of each group. It touches neither `sys.argv` nor logging.

    Args:
        argv: overrides, and perhaps `--config-dir`.
        partial: leaves missing values as `???`, and the config unchecked.
    """
    with _explaining_errors(name), reading_config_files(), _own_hydra():
        config = _with_plugin_configs(name, argv, lambda: _compose(name, argv))
        if config.hydra.mode == RunMode.MULTIRUN and not partial:
            raise UserError("This config starts a sweep, and a call runs one job; loop over calls, or use the command.")
        HydraConfig.instance().set_config(config)
        choices = dict(config.hydra.runtime.choices)
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        content: Any = OmegaConf.to_container(own, resolve=True) if partial else plain_config(own, name, choices)
    return content, choices


def _compose(name: str, argv: Sequence[str]) -> DictConfig:
    folder, overrides = _split_config_dir(argv)
    if flags := [override for override in overrides if override.startswith("-")]:
        raise UserError(f"{flags[0]} is for the command line; give key=value overrides, and loop for a sweep.")
    overrides = [for_hydra(override, is_sweep=False) for override in _for_command(name, overrides)]
    if folder is not None:
        if not Path(folder).is_dir():
            raise UserError(f"The config folder {folder} does not exist; check its path.")
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{Path(folder).absolute()}')}]")
    with _own_hydra(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(name, overrides, return_hydra_config=True)


def _split_config_dir(argv: Sequence[str]) -> tuple[str | None, list[str]]:
    folder, rest, arguments = None, [], iter(argv)
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag in ("--config-dir", "-cd"):
            folder = value if equals else next(arguments, "")
        else:
            rest.append(argument)
    return folder, rest


def _with_plugin_configs(name: str, argv: Sequence[str], work: Callable[[], T]) -> T:
    """Calls `work`. If it lacks a task or a model, calls it again with those that the job's plug-ins register."""
    try:
        return work()
    except MissingConfigException as error:
        if not str(error.missing_cfg_file).startswith(("task/", "model/")):
            raise
        folder, overrides = _split_config_dir(argv)
        sources = [one for one in overrides if one.lstrip("+").startswith(("plugins=", "experiment="))]
        sources = [one for one in sources if one.startswith("plugins=[") or "," not in one or Path(one[8:]).exists()]
        shipped = ["task=digits", "model=deit_tiny", *([] if folder is None else ["--config-dir", folder])]
        plugins = OmegaConf.to_container(_compose(name, [*shipped, *sources]))["plugins"]  # type: ignore[index, call-overload]
        if not plugins and "robust_attention.models" not in sys.modules:
            raise
    from robust_attention.config.plugin_configs import offering_plugins

    with offering_plugins(plugins):
        return work()


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Sets aside the Hydra of a program that uses one itself."""
    before = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = before


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """`hydra.main` reads `sys.argv`, and configures logging."""
    before = sys.argv
    sys.argv = [before[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints its own account of an error, and exits.
    try:
        yield
    finally:
        sys.argv = before
        open_console()


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, name)) from error


def _module_of(plugin: DictConfig) -> str:
    return plugin["_target_"].rpartition(".")[0]


def _composed(config: DictConfig, name: str, setup: Any) -> Composed:
    launcher: Any = OmegaConf.to_container(setup.launcher, resolve=True)
    return Composed(
        plain_config(config, name, setup.runtime.choices),
        [override.lstrip("+") for override in setup.overrides.task],
        f"sweep-{Path(setup.sweep.dir).name}" if setup.mode == RunMode.MULTIRUN else None,
        launcher if _module_of(setup.launcher) == _SLURM else None,
    )


def _for_command(name: str, overrides: Sequence[str]) -> Iterator[str]:
    from_hf = any(re.match(r"init_from=['\"]?hf/", override) for override in overrides)
    if name == "train" and from_hf and not any(override.startswith("model=") for override in overrides):
        yield "model=hf"
    for override in overrides:
        key = override.partition("=")[0]
        if override in ("experiment=null", "debug=null") and name == "train":
            continue
        require_shallow(override)
        override = _quoted_choice(override)
        if name == "eval" and key in ("model", "experiment"):
            raise UserError(f"eval takes the model from the checkpoint; leave {override} out.")
        if key.startswith("hydra.launcher.") and not any(other.startswith("hydra/launcher=") for other in overrides):
            raise UserError(f"{key} is an option of a launcher; add hydra/launcher=slurm.")
        if key == "attention.others" and any(other.lstrip("+").startswith(f"{key}.") for other in overrides):
            override = override.replace("=", ".name=", 1)  # Its options would replace the name.
        if name == "eval" and key == "attention":
            yield override.replace("=", ".name=", 1)  # The checkpoint and the variant's class have the rest.
        elif name == "eval" and key == "task":
            yield f"expected_{override}"  # Hydra would take `task` for training's group of configs.
        elif override != "debug=null":
            yield override


def plain_config(config: DictConfig, name: str, choices: Mapping[str, Any]) -> Config:
    """A composed config as plain data, with its keys checked."""
    content: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    _require_effect(content, choices)
    own = [key for key in read_shipped_config(f"{name}.yaml") if key not in ("defaults", "hydra")]
    require_known(name, content, [*(_GROUPS if name == "train" else ["logger"]), *own])
    require_groups(content)
    return content


def plain_composed(config: DictConfig, name: str) -> Config:
    """The same of a config that the user has composed with `hydra.compose`."""
    with _explaining_errors(name), _own_hydra():
        if "hydra" in config:
            HydraConfig.instance().set_config(config)
        return plain_config(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]), name, {})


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


def _quoted_choice(override: str) -> str:
    """Hydra takes `experiment=2024` for a number, and then looks for no file."""
    key, _, value = override.partition("=")
    if key not in _GROUPS or not value or not parses(override):
        return override
    if re.fullmatch(r"(true|false|null)\b.*|[\[{].*", value, re.IGNORECASE):
        raise UserError(f"There is no {key} '{value}'; choose from {', '.join(group_choices(key))}.")
    if re.fullmatch(r"[\w.,/+-]+", value):
        return f"{key}=" + ",".join(quoted(one) if re.fullmatch(_NUMBER, one) else one for one in value.split(","))
    return override


def _explain(error: Exception, name: str) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set; add {error.full_key}=..., or see --help."
    if isinstance(error, OverrideParseException):
        return f"'{error.override}' cannot be read; write key=value, and a list as key=[a,b]."
    if isinstance(error, MissingConfigException) and (extra := _EXTRAS.get(str(error.missing_cfg_file))):
        return f"Hydra's {extra} plug-in is not installed; pip install 'robust-attention[{extra}]'."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        advice = ", or add plugins=<its file>" if group in ("task", "model") else ""
        return f"There is no {group} '{choice}'; choose from {', '.join(error.options)}{advice}."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"{name} has no key '{unknown[1]}'; {_suggest(unknown[1], name)}."
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return f"'{ambiguous[1].lstrip('+')}' has several values; add -m to sweep them, or write a list as [a,b]."
    if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
        return f"The configuration reads the environment variable {unset[1]}, which is not set; export {unset[1]}=..."
    return f"The configuration is wrong: {first_line(error)}; see --help."


def _suggest(key: str, name: str) -> str:
    keys = [known for known in _default_keys(name) if known != key]
    if close := [known for known in keys if known.endswith(f".{key}")]:
        return f"try {' or '.join(close)}"
    if name == "eval" and key in _default_keys("train", "task=imagenet") and key not in _default_keys(name):
        return "it is a key of train, so leave it out here"
    close = difflib.get_close_matches(key, keys, 2)
    return f"try {' or '.join(close)}" if close else "see --help for the keys"


def _default_keys(name: str, *overrides: str) -> list[str]:
    with _own_hydra(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        defaults: Any = OmegaConf.to_container(hydra.compose(name, list(overrides)))
    return [*flatten(defaults), "sweep"]
