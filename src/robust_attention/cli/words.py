"""The arguments of the small commands: `key=value` as in `train`, where the first keys may be left unsaid."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention.errors import UserError
from robust_attention.options import require_known


def parse_words(
    words: Sequence[str], usage: str, required: Sequence[str], optional: Mapping[str, Any], *, open_ended: bool = False
) -> dict[str, Any]:
    """Required values stay text. With `open_ended`, unknown keys are left for the caller to check."""
    if {"-h", "--help"} & set(words):
        print(usage)
        sys.exit(0)
    command, given, bare = usage.split()[2], {}, []
    for word in words:
        key, equals, value = word.partition("=")
        if word.startswith("-"):
            raise UserError(f"{command} has no {key}; write key=value, or see --help.")
        if not equals or Path(word).exists():
            bare.append(word)
        elif not value:
            raise UserError(f"{key}= has no value; give one, or leave it out.")
        else:
            given[key] = value if key in required or Path(value).is_file() else _typed(value)
    unsaid = [key for key in required if key not in given]
    if len(bare) != len(unsaid):
        problem = f"needs {unsaid[len(bare)]}" if len(bare) < len(unsaid) else f"cannot place '{bare[-1]}'"
        raise UserError(f"{command} {problem}; {usage.splitlines()[0]}")
    if not open_ended:
        require_known(command, given, [*required, *optional])
    return {**optional, **given, **dict(zip(unsaid, bare, strict=True))}


def _typed(text: str) -> Any:
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return text
    if override.is_sweep_override():
        raise UserError(f"'{text}' has several values; give one, or write a list as [a,b].")
    return override.value()
