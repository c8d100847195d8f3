"""`sweep=<name or file>`: several grids of jobs, kept in one file."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robust_attention.config.files import explaining_yaml_errors, read_yaml_text
from robust_attention.errors import UserError
from robust_attention.version import CONF, group_choices

Line = dict[str, str]  # each override, under its key

_FORM = "it needs a list `jobs` and may have a list `shared`, each of lines such as attention=rpc seed=0,1"


class SweepGrid(NamedTuple):
    overrides: list[str]  # of one command
    line: Line | None  # the overrides that a sweep file gives this grid alone


def grids(overrides: Sequence[str]) -> list[SweepGrid]:
    """The commands that these overrides stand for. The command line wins, then a job's line, then `shared`."""
    named = [override.partition("=")[2] for override in overrides if override.startswith("sweep=")]
    own = [override for override in overrides if not override.startswith("sweep=")]
    if not named:
        return [SweepGrid(own, None)]
    if len(named) > 1:
        raise UserError("sweep is given twice; give one.")
    shared, lines = _read(named[0])
    given = by_key((override for override in own if override not in ("-m", "--multirun")), "The command")
    if "attention" in given and any("attention" in line for line in lines):
        lines = _narrowed(lines, shared, _variants(given))
        del given["attention"]
    return [SweepGrid(["-m", *(shared | line | given).values()], line) for line in lines]


def users_sweep_file(overrides: Sequence[str]) -> dict[str, str]:
    """Its text, by its name. Empty if the command has none, or a shipped one."""
    named = (override.partition("=")[2] for override in overrides if override.startswith("sweep="))
    files = (Path(name).expanduser() for name in named if name not in group_choices("sweep"))
    return {file.name: read_yaml_text(file) for file in files}


def _variants(line: Line) -> list[str]:
    return line.get("attention", "").partition("=")[2].split(",")


def _narrowed(lines: list[Line], shared: Line, chosen: list[str]) -> list[Line]:
    """A line keeps its options for its own variants. A variant that no line names runs under `shared` alone."""
    theirs = [_variants(shared | line) for line in lines]
    kept = [[name for name in chosen if name in names] for names in theirs]
    new = [name for name in chosen if not any(name in names for names in theirs)]
    pairs = [*zip(lines, kept, strict=True), ({}, new)]
    return [line | {"attention": f"attention={','.join(names)}"} for line, names in pairs if names]


def by_key(overrides: Iterable[str], where: object) -> Line:
    line: Line = {}
    for override in overrides:
        if line.setdefault(key := override.partition("=")[0], override) != override:
            raise UserError(f"{where} has both {line[key]} and {override}; keep one, or sweep them as {key}=a,b.")
    return line


def _read(name: str) -> tuple[Line, list[Line]]:
    shipped = group_choices("sweep")
    file = CONF / "sweep" / f"{name}.yaml" if name in shipped else Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"There is no sweep '{name}'; choose from {', '.join(shipped)}, or give a YAML file.")
    shared, jobs = _entries(file)
    lines = [read_lines([entry], file) for entry in jobs]
    launchers = [override for line in lines for override in line.values() if override.startswith("hydra/launcher")]
    if launchers:
        raise UserError(f"{file} has {launchers[0]} on a job's line; a sweep has one, so move it to `shared`.")
    return read_lines(shared, file), lines


def read_lines(entries: Iterable[Any], file: Path) -> Line:
    """The overrides of a YAML list whose entries each have one or more."""
    return by_key((override for entry in entries for override in _overrides(entry, file)), file)


def _entries(file: Path) -> tuple[list[Any], list[Any]]:
    """Those of `shared`, and those of `jobs`."""
    text = read_yaml_text(file)
    with explaining_yaml_errors(file):
        content = yaml.safe_load(text)
    match content:
        case {"jobs": [_, *_] as jobs, **rest} if rest.keys() <= {"shared"}:
            if (top := yaml.compose(text, yaml.SafeLoader)) and len(top.value) > len(content):
                raise UserError(f"{file} has `jobs` or `shared` twice, and YAML would drop the first; join them.")
            if isinstance(shared := rest.get("shared") or [], list):
                return shared, list(jobs)
    raise UserError(f"{file} is no sweep; {_FORM}.")


def _overrides(entry: Any, file: Path) -> list[str]:
    try:
        overrides = shlex.split(entry) if isinstance(entry, str) else []
    except ValueError as error:
        raise UserError(f"{file} has the entry {entry}, whose quotes do not match; close them.") from error
    if not overrides or not all("=" in override or override.startswith("~") for override in overrides):
        raise UserError(
            f"{file} has the entry '{entry}', which is no line of key=value words; "
            "write it so, and inside [ ] quote one that has commas."
        )
    return overrides
