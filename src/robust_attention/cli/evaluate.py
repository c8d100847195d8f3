"""The `eval` command."""

from collections.abc import Sequence

from robust_attention.cli.composing import Config, run_hydra
from robust_attention.errors import UserError


def main(words: Sequence[str]) -> None:
    for word in words:
        if word.partition("=")[0] in ("attention", "model", "experiment"):
            raise UserError(f"eval takes the model from the checkpoint; leave {word} out.")
    # Hydra would take `task` for training's group of configs.
    run_hydra("eval", [f"expected_{word}" if word.startswith("task=") else word for word in words], _job)


def _job(config: Config) -> None:
    from robust_attention.cli.eval_job import evaluate

    evaluate(config)
