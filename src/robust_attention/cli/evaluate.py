"""The `eval` command."""

from collections.abc import Sequence

from robust_attention.cli.sweeps import run_command


def main(argv: Sequence[str]) -> None:
    run_command("eval", argv)
