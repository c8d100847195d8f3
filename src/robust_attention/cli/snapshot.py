"""The `snapshot` command, for sbatch scripts."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from robust_attention.caching import reading_data_once
from robust_attention.cli.arguments import parse_arguments
from robust_attention.config.composing import compose
from robust_attention.errors import UserError
from robust_attention.launch.snapshot import take_snapshot
from robust_attention.plugins.loading import named_plugins

_USAGE = """usage: robust-attention snapshot train|eval [key=value ...]

Checks that job as for a cluster, and copies the source, the configs and its plug-ins into <runs_root>/.code.
Prints the copy's folder; with it first in PYTHONPATH, `python -m robust_attention` runs from the copy."""


def main(argv: Sequence[str]) -> None:
    # What follows the command is for Hydra.
    command = parse_arguments(["--help"] if "--help" in argv else argv[:1], _USAGE, ["command"], {})["command"]
    if command not in ("train", "eval") or any(argument.startswith("-") for argument in argv):
        raise UserError(f"snapshot takes one job; {_USAGE.splitlines()[0]}")
    from robust_attention.jobs.planning import plan

    with redirect_stdout(sys.stderr), reading_data_once():
        (job,) = compose(command, argv[1:])
        for planned in plan(command, job.config, cluster_has_gpus=True):
            if planned.problem:
                raise UserError(f"{planned.folder}: {planned.problem}")
    root = Path(str(job.config["runs_root"])).expanduser()
    print(take_snapshot(root / ".code", named_plugins(job.config["plugins"])))
