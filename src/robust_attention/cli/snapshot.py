"""The `snapshot` command, for sbatch scripts."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from robust_attention.caching import reading_data_once
from robust_attention.cli.composing import compose
from robust_attention.code_version import take_snapshot
from robust_attention.errors import UserError
from robust_attention.plugins import named_plugins

_USAGE = """usage: robust-attention snapshot train|eval [key=value ...]

Checks that job as for a cluster, and copies the source, the configs and its plug-ins into <runs_root>/.code.
Prints the copy's folder; with it first in PYTHONPATH, `python -m robust_attention` runs from the copy."""


def main(words: Sequence[str]) -> None:
    if {"-h", "--help"} & set(words):
        print(_USAGE)
        return
    if not words or words[0] not in ("train", "eval") or any(word.startswith("-") for word in words):
        raise UserError(f"snapshot takes one job; {_USAGE.splitlines()[0]}")
    from robust_attention.cli.planning import plan

    with redirect_stdout(sys.stderr), reading_data_once():
        (job,) = compose(words[0], words[1:])
        for planned in plan(words[0], job.config, cluster_has_gpus=True):
            if planned.problem:
                raise UserError(f"{planned.folder}: {planned.problem}")
    root = Path(str(job.config["runs_root"])).expanduser()
    print(take_snapshot(root / ".code", named_plugins(job.config["plugins"])))
