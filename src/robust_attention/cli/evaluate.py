"""The `eval` command."""

from collections.abc import Sequence

from robust_attention.cli.composing import Config, run_hydra


def main(words: Sequence[str]) -> None:
    run_hydra("eval", words, _job)


def _job(config: Config) -> None:
    from robust_attention.cli.eval_job import evaluate

    evaluate(config)
