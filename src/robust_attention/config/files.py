"""How Hydra reads our config files and the user's, so that none is ignored without a word."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robust_attention import limits
from robust_attention.errors import UserError, first_line
from robust_attention.files import read_text
from robust_attention.version import CONF

log = logging.getLogger(__name__)

_TEXT_KEYS = (
    "name",
    "group",
    "caption",
    "label",
    "quoted",
    "baseline",
    "cite",
    "latex",
    "caption_latex",
    "group_latex",
)


def read_yaml_text(file: Path) -> str:
    """The text, once it is known to be YAML of a size that can be loaded."""
    limits.require_at_most(f"The size of {file} in bytes", file.stat().st_size, limits.CONFIG_BYTES, "give a config")
    text = read_text(file)
    with explaining_yaml_errors(file):
        _check_size(text, file)
    return text


class _PlainLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, and keeps a name or a caption as it was typed, such as `1.10` or `No`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
                if key.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode):
                    value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def read_plain_yaml(file: Path) -> Any:
    text = read_yaml_text(file)
    with explaining_yaml_errors(file):
        return yaml.load(text, _PlainLoader)


@contextmanager
def explaining_yaml_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or first_line(error)
        fix = "indent with spaces" if "'\\t'" in problem else "mend it"
        raise UserError(f"{file} is not valid YAML{line} ({problem}); {fix}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML ({first_line(error)}); save it as UTF-8 text.") from error
    except ValueError as error:  # As from a value that looks like a date, and is none.
        raise UserError(f"{file} has a value that YAML cannot read ({first_line(error)}); put it in quotes.") from error


def _check_size(text: str, file: Path) -> None:
    """From the parser's events, which take no recursion and leave aliases as they are."""
    values = 0
    open_nodes: list[list] = []  # the anchor, the values before it, and the depth of its deepest child
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's number of values, and its depth
    for event in yaml.parse(text, yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, 0])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inner = open_nodes.pop()
            depth = inner + 1
            anchored[anchor] = values - before, depth
        elif isinstance(event, yaml.AliasEvent):
            if any(node[0] == event.anchor for node in open_nodes):
                raise UserError(f"In {file}, the anchor {event.anchor} contains itself; write its content out.")
            size, depth = anchored.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        values += size
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if len(open_nodes) + depth > limits.NESTING:
            raise UserError(f"{file} is nested more than {limits.NESTING} levels deep; flatten it.")
        if values > limits.CONFIG_VALUES:
            raise UserError(f"{file} has more than {limits.CONFIG_VALUES:,} values, with its aliases; shorten it.")


# Their files set keys anywhere in the config.
_GLOBAL_GROUPS = ("task", "experiment", "debug", "hparams_search")


# It has the name of Hydra's class, or Hydra would refuse to find it in that one's place.
class FileConfigSource(file_config_source.FileConfigSource):
    """Unlike Hydra's own, it finds `# @package` below other comments, and implies it where it is needed."""

    folders: ClassVar[dict[Path, None]] = {}  # every folder of configs that the command has

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.folders[Path(self.path).resolve()] = None

    def is_config(self, config_path: str) -> bool:
        misnamed = Path(self.path, f"{config_path.removesuffix('.yml')}.yml")
        found = super().is_config(config_path)
        if not found and misnamed.is_file():
            raise UserError(f"Hydra does not read {misnamed}; rename it to {misnamed.stem}.yaml.")
        if found and Path(self.path).resolve() == CONF and (own := self._users_file(config_path)):
            log.warning("%s is used in place of the shipped file of that name.", own)
            return False
        return found

    def _users_file(self, config_path: str) -> Path | None:
        """The user's file of that name in a group, unless it is a copy of the shipped one."""
        name = self._normalize_file_name(config_path)
        if "/" not in name:
            return None
        files = (folder / name for folder in self.folders if folder != CONF)
        return next((file for file in files if file.is_file() and read_text(file) != read_text(CONF / name)), None)

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        file = Path(self.path, name)
        if not file.is_file():
            raise ConfigLoadError(f"Config not found : {file}")
        if Path(self.path).resolve() == CONF:
            require_not_hidden(name)
        text = read_yaml_text(file)
        config, package = _parse(text, file), _package(text)
        if Path(name).parts[0] == "attention" and package is None and "name" not in config:
            config.name = Path(name).stem  # A user's file may extend a shipped one, and would get its name.
        if Path(name).parts[0] in _GLOBAL_GROUPS:
            package = package or "_global_"
            if not config:
                raise UserError(f"{file} sets nothing; give it some keys, or leave it out.")
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, {"package": package})


def require_not_hidden(name: str) -> None:
    """Refuses a file of the user's that cannot take the place of the shipped one, such as `train.yaml`."""
    used = CONF / name
    for other in (folder / name for folder in FileConfigSource.folders if folder != CONF):
        if other.is_file() and (not used.is_file() or read_text(other) != read_text(used)):
            fix = "set its options under `suites:` in an experiment" if name.startswith("suites/") else "rename yours"
            raise UserError(f"{other} would have no effect, since {used} is read in its place; {fix}.")


def _parse(text: str, file: Path) -> DictConfig:
    try:
        with explaining_yaml_errors(file):
            config = OmegaConf.load(io.StringIO(text))
    except (OmegaConfBaseException, OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{file} cannot be read as a config ({first_line(error)}); mend it.") from error
    if not isinstance(config, DictConfig):
        raise UserError(f"{file} holds a list; a config has lines of `key: value`.")
    return config


def _package(text: str) -> str | None:
    for line in map(str.strip, text.splitlines()):
        if found := re.match(r"#+\s*@package:?\s+(\S+)", line):
            return found[1]
        if line and not line.startswith(("#", "---", "%")):
            break
    return None


@contextmanager
def own_hydra() -> Iterator[None]:
    """Lets Hydra read files in our way, and sets aside the Hydra of a program that uses one itself."""
    Plugins.instance()  # This registers Hydra's own sources.
    sources = SourcesRegistry.instance().types
    before = sources["file"], GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    sources["file"] = FileConfigSource
    FileConfigSource.folders.clear()
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        sources["file"], GlobalHydra.instance().hydra, HydraConfig.instance().cfg = before
