"""Rewrites a `key=value` of the command line for Hydra, so that no key needs a `+` and no path needs quotes."""

import math
import os
import re
from decimal import Decimal
from itertools import accumulate
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention import limits
from robust_attention.errors import UserError
from robust_attention.runs.folder import expand

# Their keys depend on a variant, a suite or Lightning, so those check them, not Hydra.
_OPEN_KEY = re.compile(r"(attention|trainer|suites|callbacks|(model|optim)\.kwargs|hydra\.launcher)\.[\w.-]+=")
_PATH_KEY = re.compile(
    r"\+{0,2}(checkpoint|init_from|resume_from|plugins|run_dir|runs_root|[\w.]+\.(root|source|classes|image))"
)
_NUMBER = r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*"
_RANGE = re.compile(rf"\brange\((?:\s*start=)?{_NUMBER},(?:\s*stop=)?{_NUMBER}(?:,(?:\s*step=)?{_NUMBER})?\)")


def for_hydra(override: str, is_sweep: bool) -> str:
    key, _, value = override.partition("=")
    if key and override == f"{key}=":
        raise UserError(f"{key}= has no value; give one, or leave it out.")
    if value and _PATH_KEY.fullmatch(key):
        override = f"{key}={_path_value(key, value, is_sweep)}"
    if is_sweep and "range(" in value:
        override = f"{key}={_RANGE.sub(_exact_range, value)}"
    if override.startswith("+optim."):  # Hydra would refuse `+optim.name=sgd` if the chosen file has a name.
        return "+" + override
    return "++" + override if _OPEN_KEY.match(override) else override


def _exact_range(found: re.Match[str]) -> str:
    """Hydra's own `range(0.1,0.35,0.1)` ends in 0.30000000000000004, which would be another run than 0.3."""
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
    return path.startswith(("timm/", "hf/", "hf:")) or (bool(path) and bool(expand(path)))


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
