"""`--help` of `train` and `eval`: the config that the other arguments give, with each key's comment from `conf/`."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from robust_attention.config.composing import compose_one
from robust_attention.errors import UserError
from robust_attention.options import as_list
from robust_attention.plugins.loading import load_plugins, plugin_of
from robust_attention.runs.settings import spell
from robust_attention.version import CONF, group_choices, read_shipped_config

_USAGE = """usage: robust-attention {command} [key=value ...]

Set any key below as key=value, and a list as key=[a,b]. With -m, key=a,b runs a job for each value.
Add a group's choice, plugins=<file> or suite=<name> to --help, to see its options."""
_GROUPS = {
    "train": (
        "task",
        "attention",
        "model",
        "data",
        "augment",
        "optim",
        "logger",
        "experiment",
        "debug",
        "sweep",
        "hparams_search",
    ),
    "eval": ("logger",),
}
# The file of each group that explains the keys which the others share.
_FIRST_FILES = {
    "attention": "softmax",
    "model": "deit_tiny",
    "data": "imagenet",
    "augment": "deit",
    "optim": "deit",
    "trainer": "default",
    "logger": "csv",
    "task": "digits",
}
_LINE = re.compile(r"(?P<unset># )?(?P<indent> *)(?P<key>\w+):(?: (?P<value>[^#]*?))?(?: # (?P<comment>.*))?")


def help_text(command: str, argv: Sequence[str]) -> str:
    ignored = ("-h", "--help", "-m", "--multirun")
    overrides = [argument for argument in argv if argument not in ignored and not argument.startswith("sweep=")]
    config, choices = compose_one(command, overrides, partial=True)
    groups = [f"  {group}: {', '.join(group_choices(group))}" for group in _GROUPS[command]]
    groups.append(f"  suite: {', '.join(group_choices('suites'))}")
    sections = [_USAGE.format(command=command), "\n".join(["Choices:", *groups])]
    comments = key_comments(command, choices)
    if config["plugins"]:
        load_plugins(config["plugins"])
        sections.append("\n".join(["From plug-ins:", *_plugin_lines()]))
    if command == "train":
        # A plug-in may have taken a shipped variant's name.
        own = {} if config["plugins"] else _commented_options(config["attention"]["name"])
        for key, default in (own | dict.fromkeys(("layers", "share_qk", "others"))).items():
            config["attention"].setdefault(key, default)
    for name in as_list(config["suite"]):
        options, own_comments = _suite_options(str(name), config.get("task") or config.get("expected_task"), config)
        config["suites"][name] = options | config["suites"].get(name, {})
        comments |= own_comments
    sections.append("\n".join(["Keys:", *_lines(config, comments)]))
    return "\n\n".join(sections)


def key_comments(command: str, choices: Mapping[str, Any]) -> dict[str, str]:
    """The comment after each key: from the chosen file of its group, a file that it extends, or the group's first."""
    comments = _comments_in(CONF / f"{command}.yaml", "")
    for group, first in _FIRST_FILES.items():
        for file in (CONF / group / f"{first}.yaml", *_with_bases(CONF / group / f"{choices.get(group)}.yaml")):
            if group in choices:
                comments |= _comments_in(file, "" if group == "task" else f"{group}.")
    return comments


def _with_bases(file: Path) -> list[Path]:
    if not file.is_file():
        return []
    names = [entry for entry in read_shipped_config(str(file)).get("defaults", ()) if isinstance(entry, str)]
    return [*(base for name in names for base in _with_bases(file.with_stem(name))), file]


def _comments_in(file: Path, prefix: str) -> dict[str, str]:
    comments: dict[str, str] = {}
    path: list[str] = []
    for line in file.read_text(encoding="utf-8").splitlines():
        if (found := _LINE.fullmatch(line)) and (found["comment"] or not found["unset"]):
            path = [*path[: len(found["indent"]) // 2], found["key"]]
            if found["comment"]:
                comments[prefix + ".".join(path)] = found["comment"]
    return comments


def _commented_options(variant: str) -> dict[str, Any]:
    """The options that a variant's file has as comments, with their defaults."""
    file = CONF / "attention" / f"{variant}.yaml"
    lines = map(_LINE.fullmatch, file.read_text(encoding="utf-8").splitlines() if file.is_file() else [])
    return {line["key"]: yaml.safe_load(line["value"]) for line in lines if line and line["unset"] and line["comment"]}


def _suite_options(name: str, task: str | None, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Its options, and their comments."""
    files = [CONF / "suites" / one for one in (f"{name}.yaml", f"{task}/{name}.yaml", f"{task}/_all.yaml")]
    comments: dict[str, str] = {}
    for file in filter(Path.is_file, [CONF / "suites/clean.yaml", *files]):
        comments |= _comments_in(file, f"suites.{name}.")
    if config["plugins"]:
        from robust_attention.jobs.suites import suite_options
        from robust_attention.robustness.suites.base import SUITES

        return suite_options(name, task or next(iter(SUITES.by_task(name)))), comments
    if name not in group_choices("suites"):
        raise UserError(
            f"There is no suite {name!r}; choose from {', '.join(group_choices('suites'))}, or add plugins=<its file>."
        )
    general, own, shared = (read_shipped_config(str(file)) if file.is_file() else {} for file in files)
    return (own or general) | shared, comments


def _plugin_lines() -> Iterator[str]:
    from robust_attention.attention.registry import variant_class, variant_names, variant_options
    from robust_attention.config.plugin_configs import field_defaults
    from robust_attention.models.base import BACKBONES
    from robust_attention.robustness.suites.base import SUITES, suite_names
    from robust_attention.tasks import task_class, task_names

    entries: list[tuple[str, type, str, Mapping[str, Any]]] = []  # how it is chosen, its class, and its options
    for name in variant_names():
        entries.append((f"attention={name}", variant_class(name), "attention", variant_options(variant_class(name))))
    for name in BACKBONES.names():
        backbone = BACKBONES.get(name)
        entries.append((f"model={name}", backbone, "model", field_defaults(backbone.config_class)))
    for name in task_names():
        entries.append((f"task={name}", task_class(name), "data", field_defaults(task_class(name).data_config)))
    for name in suite_names():
        for suite in dict.fromkeys(SUITES.by_task(name).values()):
            options = {key: value for key, value in field_defaults(suite).items() if key not in ("samples", "seed")}
            entries.append((f"suite={name}", suite, f"suites.{name}", options))
    for choice, definition, group, defaults in entries:
        if plugin_of(definition):
            summary = inspect.cleandoc(vars(definition).get("__doc__") or "").partition("\n")[0]
            is_written = summary and not summary.startswith(f"{definition.__name__}(")  # A dataclass makes one up.
            yield f"  {choice}  # {summary}" if is_written else f"  {choice}"
            for key, value in defaults.items():
                yield f"    {group}.{key}: {'???' if value is inspect.Parameter.empty else spell(value)}"


def _lines(config: Mapping[str, Any], comments: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    indent = "  " * (prefix.count(".") + 1)
    for key, value in config.items():
        is_group = isinstance(value, Mapping) and value
        line = f"{indent}{key}:" if is_group else f"{indent}{key}: {spell(value)}"
        comment = comments.get(f"{prefix}{key}")
        yield f"{line:36}  # {comment}" if comment else line
        if is_group:
            yield from _lines(value, comments, f"{prefix}{key}.")
