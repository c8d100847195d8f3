"""Has Hydra compose a command's jobs as plain data, and puts Hydra's errors into one line."""

import copy
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robust_attention.cli.config_files import reading_config_files, require_not_hidden
from robust_attention.cli.overrides import for_hydra, parses, require_shallow
from robust_attention.core.code_version import CONF
from robust_attention.core.settings import flatten
from robust_attention.core.validation import as_list, require_known
from robust_attention.errors import UserError, first_line
from robust_attention.jobs.config import Config
from robust_attention.jobs.console import mistakes_as_messages, open_console
from robust_attention.launch.run import Composed

_LOCAL, _SLURM = "hydra._internal.core_plugins.basic_launcher", "hydra_plugins.robust_attention_launcher"
_GROUPS = ("task", "attention", "model", "data", "augment", "optim", "trainer", "logger", "experiment", "debug")


def compose(
    name: str, overrides: Sequence[str], run_elsewhere: Callable[[Config], None] | None = None
) -> list[Composed]:
    """Every job of the command. Under a launcher of Hydra's own, each is handed to `run_elsewhere` instead."""
    command_line, composed = list(sys.argv), []
    escaped: list[Exception] = []

    def collect(config: DictConfig) -> None:
        setup = HydraConfig.get()
        launcher: Any = OmegaConf.to_container(setup.launcher, resolve=True)
        kind, swept = launcher["_target_"].rpartition(".")[0], setup.mode == RunMode.MULTIRUN
        overrides = [override.lstrip("+") for override in setup.overrides.task]
        if swept and kind not in (_LOCAL, _SLURM) and run_elsewhere is not None:
            with mistakes_as_messages():
                return run_elsewhere(_plain(config, name))
        try:
            sweep = f"sweep-{Path(setup.sweep.dir).name}" if swept else None
            composed.append(Composed(_plain(config, name), overrides, sweep, launcher if kind == _SLURM else None))
        except (UserError, OmegaConfBaseException) as error:
            escaped.append(error)  # Raised through Hydra, it would get a line of Hydra's in front.

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra would print its own account of an error, and exit.
    is_sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(overrides))
    sys.argv = [command_line[0], *(for_hydra(override, is_sweep) for override in _for_command(name, overrides))]
    try:
        with reading_config_files():
            hydra.main(str(CONF), name, version_base="1.3")(collect)()
        if escaped:
            raise escaped[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, name)) from error
    finally:
        sys.argv = command_line
        open_console()
    return composed


def _for_command(name: str, overrides: Sequence[str]) -> Iterator[str]:
    for override in overrides:
        key = override.partition("=")[0]
        if override in ("experiment=null", "debug=null") and name == "train":
            continue
        require_shallow(override)
        _require_known_choice(override)
        if name == "eval" and key in ("attention", "model", "experiment"):
            raise UserError(f"eval takes the model from the checkpoint; leave {override} out.")
        if key.startswith("hydra.launcher.") and not any(other.startswith("hydra/launcher=") for other in overrides):
            raise UserError(f"{key} is an option of a launcher; add hydra/launcher=slurm.")
        if name == "eval" and key == "task":
            yield f"expected_{override}"  # Hydra would take `task` for training's group of configs.
        elif override != "debug=null":
            yield override


def read_config(file: str, resolve: bool = True) -> Config:
    return copy.deepcopy(_shipped_config(file, resolve))


@cache
def _shipped_config(file: str, resolve: bool) -> Any:
    return OmegaConf.to_container(OmegaConf.load(CONF / file), resolve=resolve)


def group_choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def _plain(config: DictConfig, name: str) -> Config:
    content: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    own = read_config(f"{name}.yaml", resolve=False)
    _require_effect(content, HydraConfig.get().runtime.choices)
    groups = _GROUPS if name == "train" else ("logger",)
    require_known(name, content, [*groups, *(str(key) for key in own if key not in ("defaults", "hydra"))])
    return content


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


def _require_known_choice(override: str) -> None:
    key, _, value = override.partition("=")
    if (
        value
        and key in _GROUPS
        and parses(override)
        and not re.fullmatch(r"(?!(true|false|null)\b)[\"'a-z_].*", value, re.I)
    ):
        raise UserError(f"There is no {key} '{value}'; choose from {', '.join(group_choices(key))}.")


def _explain(error: Exception, name: str) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set; add {error.full_key}=..., or see --help."
    if isinstance(error, OverrideParseException):
        return f"'{error.override}' cannot be read; write key=value, and a list as key=[a,b]."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} '{choice}'; choose from {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"{name} has no key '{unknown[1]}'; {_suggest(unknown[1], name)}."
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return f"'{ambiguous[1].lstrip('+')}' has several values; add -m to sweep them, or write a list as [a,b]."
    return f"The configuration is wrong: {first_line(error)}; see --help."


def _suggest(key: str, name: str) -> str:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        defaults: Any = OmegaConf.to_container(hydra.compose(name))
    keys = [known for known in (*flatten(defaults), "sweep") if known != key]
    close = [known for known in keys if known.endswith(f".{key}")] or difflib.get_close_matches(key, keys, 2)
    return f"try {' or '.join(close)}" if close else "see --help for the keys"
