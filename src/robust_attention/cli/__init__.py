"""The commands. They import torch late, so that `--help` is instant."""

import gc
import importlib
import os
import re
import sys
from collections.abc import Sequence

from robust_attention.console import mistakes_as_messages
from robust_attention.errors import UserError
from robust_attention.plugins.loading import is_loading

_COMMANDS = {
    "train": ("sweeps", "train a model, and score it"),
    "eval": ("sweeps", "score checkpoints on robustness suites"),
    "tune": ("tune", "tune each variant with the same budget, and train its best settings"),
    "report": ("report", "compare runs in tables and plots"),
    "inspect": ("inspect", "compare models layer by layer, and see which samples a variant fixes"),
    "analyze": ("analyze", "test whether a model's attention is kernel PCA"),
    "pca": ("pca", "train rank-one attention that does PCA, beside its theory"),
    "status": ("status", "list jobs with their state and score, and say how to finish them"),
    "doctor": ("doctor", "check that this machine can train, and find its fastest kernels"),
    "check": ("check", "look for hidden faults in an attention variant"),
    "export": ("export", "write a model as safetensors, with a config and a model card"),
    "bundle": ("bundle", "copy what a report needs into a small folder, without paths or names"),
    "import": ("importing", "read a checkpoint of the RPC authors' code"),
    "prepare": ("prepare", "pack labelled images into a few large files"),
    "bench": ("bench", "time the operators, the step and the input pipeline beside their baselines"),
    "snapshot": ("snapshot", "check a job, and copy the code that it is to run from"),
}


def main(command: str | None = None, arguments: Sequence[str] | None = None) -> None:
    """`train.py` and `eval.py` give their command; `robust-attention` reads it from its arguments."""
    if is_loading():  # A user's script is being read as a plug-in, in a job that it has started.
        return
    if arguments is None:
        gc.set_threshold(100_000)  # Imports and configs make millions of objects; the default collects every 700.
    argv = list(sys.argv[1:] if arguments is None else arguments)
    if "LOCAL_RANK" in os.environ:  # torch.distributed.launch and DeepSpeed also pass it as an argument.
        argv = [argument for argument in argv if not re.fullmatch(r"--local[-_]rank=\d+", argument)]
    with mistakes_as_messages():
        if command is None:
            command = argv.pop(0) if argv else "--help"
        if command in ("-h", "--help"):
            listed = "".join(f"\n  {name:10}{purpose}" for name, (_, purpose) in _COMMANDS.items())
            print(f"usage: robust-attention COMMAND [--help | options]\n{listed}")
        elif command in ("train", "eval"):
            from robust_attention.cli.sweeps import run_command

            run_command(command, argv)
        elif command in _COMMANDS:
            importlib.import_module(f"{__name__}.{_COMMANDS[command][0]}").main(argv)
        else:
            raise UserError(f"There is no command '{command}'; choose from {', '.join(_COMMANDS)}.")
