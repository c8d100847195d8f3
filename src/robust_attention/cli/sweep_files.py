"""`sweep=<name or file>`: several grids of jobs, kept in one file."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from robust_attention.cli.composing import group_choices
from robust_attention.code_version import CONF
from robust_attention.errors import UserError, first_line
from robust_attention.files import read_text

_FORM = "it needs a list `jobs` and may have a list `shared`, each of lines such as attention=rpc seed=0,1"


def grids(words: Sequence[str]) -> list[list[str]]:
    """The words of each `-m` command that these stand for. The command line wins, then a job's line, then `shared`."""
    named = [word.partition("=")[2] for word in words if word.startswith("sweep=")]
    own = [word for word in words if not word.startswith("sweep=")]
    if not named or {"-h", "--help"} & set(words):
        return [own]
    if len(named) > 1:
        raise UserError("sweep is given twice; give one.")
    shared, jobs = _read(named[0])
    own = [word for word in own if word not in ("-m", "--multirun")]
    return [["-m", *{word.partition("=")[0]: word for word in (*shared, *job, *own)}.values()] for job in jobs]


def _read(name: str) -> tuple[list[str], list[list[str]]]:
    shipped = group_choices("sweep")
    file = CONF / "sweep" / f"{name}.yaml" if name in shipped else Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"There is no sweep '{name}'; choose from {', '.join(shipped)}, or give a YAML file.")
    try:
        match yaml.safe_load(read_text(file)):
            case {"jobs": [_, *_] as jobs, **rest} if rest.keys() <= {"shared"}:
                shared = rest.get("shared") or []
                if isinstance(shared, list) and all(isinstance(line, str) for line in (*shared, *jobs)):
                    return shlex.split(" ".join(shared)), [shlex.split(job) for job in jobs]
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}); {_FORM}.") from error
    raise UserError(f"{file} is no sweep; {_FORM}.")
