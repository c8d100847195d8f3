"""Has Hydra compose a command's jobs as plain data, and puts Hydra's errors into one line."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robust_attention.cli.console import mistakes_as_messages, open_console
from robust_attention.code_version import CONF
from robust_attention.errors import UserError, first_line
from robust_attention.options import require_known
from robust_attention.settings import flatten

Config = dict[str, Any]

_LOCAL, _SLURM = "hydra._internal.core_plugins.basic_launcher", "hydra_plugins.robust_attention_launcher"
_GROUPS = ("task", "attention", "model", "data", "augment", "optim", "trainer", "logger", "experiment", "debug")
# Their keys depend on a variant, a suite or Lightning, so those check them, not Hydra.
_OPEN_KEY = re.compile(r"(attention|trainer|suites|hydra\.launcher)\.[\w.-]+=")
_PATH_KEY = re.compile(
    r"(\+{0,2}(?:checkpoint|init_from|plugins|run_dir|runs_root|[\w.]+\.(?:root|source|classes))=)(.*)", re.DOTALL
)


class Composed(NamedTuple):
    config: Config
    overrides: list[str]
    sweep: str | None  # its name, with -m
    slurm: dict[str, Any] | None  # the `hydra.launcher.*` options, with hydra/launcher=slurm

    def title_among(self, jobs: Sequence["Composed"]) -> str:
        """What sets it apart in the sweep."""
        own = [word for word in self.overrides if not all(word in other.overrides for other in jobs)]
        return " ".join(own) or "the job"


def compose(name: str, words: Sequence[str], run_elsewhere: Callable[[Config], None] | None = None) -> list[Composed]:
    """Every job of the command. Under a launcher of Hydra's own, each is handed to `run_elsewhere` instead."""
    command_line, composed = list(sys.argv), []
    escaped: list[Exception] = []

    def collect(config: DictConfig) -> None:
        setup = HydraConfig.get()
        launcher: Any = OmegaConf.to_container(setup.launcher, resolve=True)
        kind, swept = launcher["_target_"].rpartition(".")[0], setup.mode == RunMode.MULTIRUN
        overrides = [word.lstrip("+") for word in setup.overrides.task]
        if swept and kind not in (_LOCAL, _SLURM) and run_elsewhere is not None:
            with mistakes_as_messages():
                return run_elsewhere(_plain(config, name))
        try:
            sweep = f"sweep-{Path(setup.sweep.dir).name}" if swept else None
            composed.append(Composed(_plain(config, name), overrides, sweep, launcher if kind == _SLURM else None))
        except (UserError, OmegaConfBaseException) as error:
            escaped.append(error)  # Raised through Hydra, it would get a line of Hydra's in front.

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra would print its own account of an error, and exit.
    sys.argv = [command_line[0], *map(_for_hydra, _for_command(name, words))]
    try:
        hydra.main(str(CONF), name, version_base="1.3")(collect)()
        if escaped:
            raise escaped[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, name)) from error
    finally:
        sys.argv = command_line
        open_console()
    return composed


def _for_command(name: str, words: Sequence[str]) -> Iterator[str]:
    for word in words:
        key = word.partition("=")[0]
        if name == "eval" and key in ("attention", "model", "experiment"):
            raise UserError(f"eval takes the model from the checkpoint; leave {word} out.")
        if key.startswith("hydra.launcher.") and not any(other.startswith("hydra/launcher=") for other in words):
            raise UserError(f"{key} is an option of a launcher; add hydra/launcher=slurm.")
        if name == "eval" and key == "task":
            yield f"expected_{word}"  # Hydra would take `task` for training's group of configs.
        elif word not in ("experiment=null", "debug=null"):
            yield word


def read_config(file: str) -> Config:
    return OmegaConf.to_container(OmegaConf.load(CONF / file), resolve=True)  # type: ignore[return-value]


def group_choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def _plain(config: DictConfig, name: str) -> Config:
    content: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    own = OmegaConf.load(CONF / f"{name}.yaml")
    groups = _GROUPS if name == "train" else ("logger",)
    require_known(name, content, [*groups, *(str(key) for key in own if key not in ("defaults", "hydra"))])
    return content


def _for_hydra(word: str) -> str:
    """No key needs a `+`, and no path needs quotes for its brackets, signs or accents."""
    key, _, value = word.partition("=")
    if key and word == f"{key}=":
        raise UserError(f"{key}= has no value; give one, or leave it out.")
    if (
        key in _GROUPS
        and _parses(word)
        and not re.fullmatch(r"(?!(true|false|null)\b)[\"'a-z_].*", value, re.IGNORECASE)
    ):
        raise UserError(f"There is no {key} '{value}'; choose from {', '.join(group_choices(key))}.")
    if path := _PATH_KEY.fullmatch(word):
        key, value = path.groups()
        # An existing path is taken as it stands, even if it has commas.
        exists = value not in ("", "null") and not value.isdecimal() and os.path.exists(value)  # noqa: PTH110
        if exists or not _parses(word):
            word = key + "'" + re.sub(r"(\\*)('|$)", lambda end: 2 * end[1] + ("\\'" if end[2] else ""), value) + "'"
    return "++" + word if _OPEN_KEY.match(word) else word


def _parses(word: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True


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
