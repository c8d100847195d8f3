"""From `suite` and `suites.*` in a config to suites."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robust_attention.cli.composing import CONF, read_config
from robust_attention.errors import UserError
from robust_attention.options import as_list, from_options, require_known
from robust_attention.robustness.suites import Suite, require_suite, suite_class


def default_root(name: str) -> str | None:
    parent = os.environ.get("DATA_ROOT")
    return str(Path(parent) / name) if parent else None


def absolute(path: Any) -> str | None:
    """As a checkpoint stores it, to be of use from any folder. Hub and timm names stay as they are."""
    if path is None:
        return None
    place = Path(str(path)).expanduser()
    return str(path) if str(path).startswith(("hf:", "timm/")) and not place.exists() else str(place.absolute())


def suite_options(name: str, task: str, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """The shipped defaults, under each layer of `suites.*` in turn."""
    own_file = f"suites/{task}/{name}.yaml"
    options = read_config(own_file if (CONF / own_file).is_file() else f"suites/{name}.yaml")
    if (CONF / (shared_file := f"suites/{task}/_all.yaml")).is_file():
        options |= read_config(shared_file)
    for layer in layers:
        given = layer.get(name, {})
        if not isinstance(given, Mapping):
            raise UserError(f"suites.{name} is a group of options; set them as suites.{name}.<option>=...")
        require_known(f"suites.{name}", given, options)
        options |= given
    if "root" in options and options["root"] is None:
        options["root"] = default_root(name)
    return options


def build_suites(names: Any, task: str, *layers: Mapping[str, Any]) -> list[Suite]:
    for layer in layers:
        if not isinstance(layer, Mapping):
            raise UserError(f"suites holds the suites' options; to choose suites, write suite={layer}.")
    if not as_list(names):
        raise UserError("suite is empty; name one or more, such as suite=[clean,pgd].")
    wanted = dict.fromkeys(map(require_suite, as_list(names)))
    return [
        from_options(suite_class(name, task), f"suites.{name}", suite_options(name, task, *layers)) for name in wanted
    ]
