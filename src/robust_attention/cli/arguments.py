"""The arguments of the small commands: `key=value` as in `train`, where the first keys may be left unsaid."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention.config.overrides import require_shallow, split_paths
from robust_attention.errors import UserError, some_of
from robust_attention.files import read_json, require_writable
from robust_attention.options import require_known
from robust_attention.runs.settings import differences, folder_name

_TEXT_KEYS = ("baseline", "metrics", "format", "table", "against")
_PATH_KEYS = ("plugins", "run_dir", "out", "show", "data", "images", "classes")


def parse_arguments(
    argv: Sequence[str],
    usage: str,
    required: Sequence[str],
    optional: Mapping[str, Any],
    *,
    rest: str | None = None,
    open_ended: bool = False,
) -> dict[str, Any]:
    """Parses `key=value`, `--key=value` and `--key value`, and answers `--help` with `usage`.

    Args:
        required: the keys that may also be given by position. Their values stay text.
        optional: the other keys, with their defaults.
        rest: the key for a list of any number of positional arguments.
        open_ended: leaves unknown keys for the caller to check.
    """
    if {"-h", "--help"} & set(argv):
        print(usage)
        sys.exit(0)
    command, known = usage.split()[2], [*required, *optional]
    given: dict[str, Any] = {}
    positional: list[str] = []
    arguments = iter(argv)
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument == "--":
            positional += arguments
            continue
        if argument.startswith("-"):
            key, value = _flag(command, key, known), value if equals else next(arguments, "")
        elif not equals or not re.fullmatch(r"[A-Za-z_][\w.]*", key) or (key not in known and Path(argument).exists()):
            positional.append(argument)
            continue
        require_shallow(f"{key}={value}")
        if not value:
            raise UserError(f"{key}= has no value; give one, or leave it out.")
        given[key] = value if key in required or key in _TEXT_KEYS else _typed(key, value)
    if not open_ended:
        require_known(command, given, known)
    unsaid = [key for key in required if key not in given]
    if len(positional) < len(unsaid):
        raise UserError(f"{command} needs {unsaid[len(positional)]}; {usage.splitlines()[0]}")
    if len(positional) > len(unsaid) and rest is None:
        raise UserError(f"{command} cannot place '{positional[-1]}'; {usage.splitlines()[0]}")
    others = {} if rest is None else {rest: positional[len(unsaid) :]}
    return {**optional, **given, **dict(zip(unsaid, positional, strict=False)), **others}


def _flag(command: str, flag: str, known: Sequence[str]) -> str:
    """The key that `--key`, or its unambiguous start, stands for."""
    name = flag.removeprefix("--").replace("-", "_")
    fitting = [name] if name in known else [key for key in known if key.startswith(name)]
    if len(fitting) != 1:
        raise UserError(f"{command} has no {flag}; write key=value, or see --help.")
    return fitting[0]


def result_folder(run_dir: object, kind: str, name: str, settings: Mapping[str, Any]) -> Path:
    """Where `<kind>.json` goes. One that was made with other settings is never replaced."""
    if run_dir is None:
        require_writable(Path("runs", kind), "run_dir")
        return Path("runs", kind, folder_name([name], settings))
    file = Path(str(run_dir)).expanduser() / f"{kind}.json"
    if file.is_file() and (changes := differences(read_json(file).get("settings", {}), settings)):
        raise UserError(f"{file} holds another result: {some_of(changes)}. Give another run_dir, or delete that file.")
    if file.parent.exists() and not file.parent.is_dir():
        raise UserError(f"run_dir={run_dir} is a file; give a folder.")
    require_writable(file.parent, "run_dir")
    return file.parent


def _typed(key: str, text: str) -> Any:
    if key in _PATH_KEYS and text != "null" and text[0] not in "\"'":
        if not text.startswith("[") or Path(text).exists():
            return text
        if paths := split_paths(text[1:].removesuffix("]")):
            return paths
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return text
    if override.is_sweep_override():
        raise UserError(f"'{text}' has several values; give one, or write a list as [a,b].")
    return override.value()
