"""The arguments of the small commands: `key=value` as in `train`, where the first keys may be left unsaid."""

import sys
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention.cli.overrides import require_shallow, split_paths
from robust_attention.core.settings import differences, folder_name
from robust_attention.core.validation import require_known
from robust_attention.errors import UserError, some_of
from robust_attention.files import read_json, require_writable

_PATH_KEYS = ("plugins", "run_dir", "out", "show", "data", "images", "classes")


def parse_arguments(
    argv: Sequence[str], usage: str, required: Sequence[str], optional: Mapping[str, Any], *, open_ended: bool = False
) -> dict[str, Any]:
    """Required values stay text. With `open_ended`, unknown keys are left for the caller to check."""
    if {"-h", "--help"} & set(argv):
        print(usage)
        sys.exit(0)
    command = usage.split()[2]
    given: dict[str, Any] = {}
    bare: list[str] = []
    for argument in argv:
        key, equals, value = argument.partition("=")
        if argument.startswith("-"):
            raise UserError(f"{command} has no {key}; write key=value, or see --help.")
        require_shallow(argument)
        is_unknown = not open_ended and not get_close_matches(key, [*required, *optional])
        if (
            not equals
            or Path(argument).exists()
            or "/" in key
            or (is_unknown and len(bare) + len(given.keys() & required) < len(required))
        ):
            bare.append(argument)
        elif not value:
            raise UserError(f"{key}= has no value; give one, or leave it out.")
        else:
            given[key] = value if key in required else _typed(key, value)
    if not open_ended:
        require_known(command, given, [*required, *optional])
    unsaid = [key for key in required if key not in given]
    if len(bare) != len(unsaid):
        problem = f"needs {unsaid[len(bare)]}" if len(bare) < len(unsaid) else f"cannot place '{bare[-1]}'"
        raise UserError(f"{command} {problem}; {usage.splitlines()[0]}")
    return {**optional, **given, **dict(zip(unsaid, bare, strict=True))}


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
