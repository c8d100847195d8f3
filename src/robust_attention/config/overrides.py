"""Rewrites a command line for Hydra, so that no key needs a `+` and no path needs quotes."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from pathlib import Path
from typing import Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention import limits
from robust_attention.errors import UserError
from robust_attention.runs.folder import expand
from robust_attention.runs.weight_source import PREFIXES
from robust_attention.version import group_choices

# Their keys depend on a variant, a suite or Lightning, so those check them, not Hydra.
_OPEN_KEY = re.compile(r"(attention|trainer|suites|callbacks|(model|optim)\.kwargs|hydra\.launcher)\.[\w.-]+=")
PATH_KEY = re.compile(
    r"\+{0,2}(checkpoint|init_from|resume_from|plugins|run_dir|runs_root|[\w.]+\.(root|source|classes|image))"
)
_NUMBER = r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*"
_RANGE = re.compile(rf"\brange\((?:\s*start=)?{_NUMBER},(?:\s*stop=)?{_NUMBER}(?:,(?:\s*step=)?{_NUMBER})?\)")
GROUPS = ("task", "attention", "model", "data", "augment", "optim", "trainer", "logger", "experiment", "debug")


@dataclass(frozen=True)
class CommandLine:
    command: str  # "train" or "eval"
    overrides: list[str]  # as Hydra takes them
    config_dir: str | None
    is_sweep: bool
    flags: list[str]  # Hydra's others, such as `--cfg job`

    @classmethod
    def parse(cls, command: str, argv: Sequence[str]) -> Self:
        folder, is_sweep, overrides = None, "hydra.mode=MULTIRUN" in argv, []
        flags: list[str] = []
        arguments = iter(argv)
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            if flag in ("--config-dir", "-cd"):
                folder = value if equals else next(arguments, "")
            elif flag in ("-m", "--multirun"):
                is_sweep = True
            elif flag.startswith("-") or (flags and not equals and not flag.startswith("~")):  # A flag, or its value.
                flags.append(argument)
            else:
                overrides.append(argument)
        if folder is not None and not Path(folder).is_dir():
            raise UserError(f"The config folder {folder} does not exist; check its path.")
        return cls(
            command, [_for_hydra(one, is_sweep) for one in _for_command(command, overrides)], folder, is_sweep, flags
        )

    @property
    def search_path(self) -> list[str]:
        """The override that adds `--config-dir` to any `hydra.searchpath` of the user's."""
        if self.config_dir is None:
            return []
        own = [one.partition("=")[2].strip()[1:-1] for one in self.overrides if one.startswith("hydra.searchpath=")]
        folders = [quoted(f"file://{Path(self.config_dir).absolute()}"), *filter(None, own)]
        return [f"hydra.searchpath=[{','.join(folders)}]"]


def _for_hydra(override: str, is_sweep: bool) -> str:
    key, _, value = override.partition("=")
    if key and override == f"{key}=":
        raise UserError(f"{key}= has no value; give one, or leave it out.")
    if value and PATH_KEY.fullmatch(key):
        override = f"{key}={_path_value(key, value, is_sweep)}"
    if is_sweep and "range(" in value:
        override = f"{key}={exact_ranges(value)}"
    if override.startswith("+optim."):  # Hydra would refuse `+optim.name=sgd` if the chosen file has a name.
        return "+" + override
    return "++" + override if _OPEN_KEY.match(override) else override


def exact_ranges(value: str) -> str:
    """Hydra's own `range(0.1,0.35,0.1)` ends in 0.30000000000000004, which would be another run than 0.3."""
    return _RANGE.sub(_exact_range, value)


def _exact_range(found: re.Match[str]) -> str:
    numbers = found.groups("1")
    start, stop, step = map(Decimal, numbers)
    if not any(sign in number.lower() for number in numbers for sign in ".e") or (stop - start) * step <= 0:
        return found[0]
    count = math.ceil((stop - start) / step)
    limits.require_at_most("The sweep's number of jobs", count, limits.SWEEP_JOBS, "split it")
    return f"choice({','.join(repr(float(start + place * step)) for place in range(count))})"


def require_shallow(override: str) -> None:
    """Hydra's parser recurses into every bracket and every dot."""
    key = override.partition("=")[0]
    depth = max(accumulate((sign in "[{(") - (sign in "]})") for sign in override), default=0)
    if depth > limits.NESTING or (key != override and key.count(".") > limits.NESTING):
        raise UserError(f"{key[:40]} is nested more than {limits.NESTING} levels deep; flatten it.")


def parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def split_paths(text: str) -> list[str] | None:
    """Splits a list of existing paths or globs, which may have commas of their own. None if some part is neither."""
    paths, pending = [], []
    for part in text.split(","):
        pending.append(part)
        if _names_something(path := ",".join(pending).strip()):
            paths.append(path)
            pending = []
    return None if pending else paths


def _names_something(path: str) -> bool:
    return path.startswith(("hf:", *PREFIXES)) or (bool(path) and bool(expand(path)))


def _path_value(key: str, value: str, is_sweep: bool) -> str:
    if value == "null" or value.isdecimal():
        return value
    if os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111  (Path raises for a very long value)
        return quoted(value)
    if value.startswith("[") and value.endswith("]") and not key.endswith("classes"):
        if paths := split_paths(value[1:-1]):
            return f"[{','.join(map(quoted, paths))}]"
    elif "," in value and value[0] not in "[\"'" and not key.endswith("classes"):
        is_input = not key.endswith(("run_dir", "runs_root"))
        if is_input and (paths := split_paths(value)):
            return ",".join(map(quoted, paths))
        # A comma within a folder that exists is no sweep, and nor is there one over `runs_root`.
        in_folder = any("," in str(parent) and parent.is_dir() for parent in Path(value).expanduser().parents)
        if not is_sweep or in_folder or key.endswith("runs_root"):
            return quoted(value)
    return value if parses(f"key={value}") else quoted(value)


def quoted(value: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda end: 2 * end[1] + ("\\'" if end[2] else ""), value) + "'"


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


def _quoted_choice(override: str) -> str:
    """Hydra takes `experiment=2024` for a number, and then looks for no file."""
    key, _, value = override.partition("=")
    if key not in GROUPS or not value or not parses(override):
        return override
    if re.fullmatch(r"(true|false|null)\b.*|[\[{].*", value, re.IGNORECASE):
        raise UserError(f"There is no {key} '{value}'; choose from {', '.join(group_choices(key))}.")
    if re.fullmatch(r"[\w.,/+-]+", value):
        return f"{key}=" + ",".join(
            quoted(one) if re.fullmatch(r"[+-]?[\d_.]+([eE][+-]?\d+)?", one) else one for one in value.split(",")
        )
    return override
