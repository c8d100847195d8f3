"""From `suite` and `suites.*` in a config to suites."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from typing import Any

from robust_attention.errors import UserError
from robust_attention.options import as_list, from_options, require_known
from robust_attention.plugins.loading import plugin_of
from robust_attention.robustness.suites import Suite, require_suite, suite_class
from robust_attention.robustness.suites.base import lineage
from robust_attention.runs.folder import default_root
from robust_attention.version import CONF, read_shipped_config


def suite_options(name: str, task: str, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """The shipped defaults, or those of a plug-in's class, under each layer of `suites.*` in turn."""
    suite = suite_class(name, task)
    if plugin_of(suite) is None:
        options = _shipped_options(name, task)
    else:
        known = {field.name: field for field in fields(suite)}
        options = {key: value for key, value in _shipped_options("clean", task).items() if key in known}
        options |= {
            key: _default(field) for key, field in known.items() if key not in options or _default(field) is not MISSING
        }
    for layer in layers:
        given = layer.get(name, {})
        if not isinstance(given, Mapping):
            raise UserError(f"suites.{name} is a group of options; set them as suites.{name}.<option>=...")
        require_known(f"suites.{name}", given, options)
        options |= given
    if "root" in options and options["root"] is None:
        options["root"] = default_root(name)
    return {key: value for key, value in options.items() if value is not MISSING}


def _shipped_options(name: str, task: str) -> dict[str, Any]:
    task = next((one for one in lineage(task) if (CONF / "suites" / one).is_dir()), task)
    own_file, shared_file = f"suites/{task}/{name}.yaml", f"suites/{task}/_all.yaml"
    options = read_shipped_config(own_file if (CONF / own_file).is_file() else f"suites/{name}.yaml")
    return options | read_shipped_config(shared_file) if (CONF / shared_file).is_file() else options


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def build_suites(names: Any, task: str, *layers: Mapping[str, Any]) -> list[Suite]:
    if not as_list(names):
        raise UserError("suite is empty; name one or more, such as suite=[clean,pgd].")
    wanted = dict.fromkeys(map(require_suite, as_list(names)))
    return [
        from_options(suite_class(name, task), f"suites.{name}", suite_options(name, task, *layers)) for name in wanted
    ]
