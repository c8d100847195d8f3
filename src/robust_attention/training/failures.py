"""Turns whatever ended a training into the one error that its user should see."""

import re
from pathlib import Path

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch._dynamo.exc import TorchDynamoException

from robust_attention.distributed import signals
from robust_attention.errors import ReportedElsewhere, UserError, explain, first_line
from robust_attention.hardware import compiler_problem

_UNKNOWN_METRIC = re.compile(r"conditioned on metric `(.*?)` which is not|monitor='(.*?)'\)` could not find")


def for_the_user(error: BaseException, device: torch.device) -> BaseException:
    if isinstance(error, torch.OutOfMemoryError):
        return UserError(
            "The device ran out of memory; lower max_device_batch, which keeps the global batch, "
            "or set activation_checkpointing=true."
        )
    if isinstance(error, TorchDynamoException):
        if device.type == "cuda" and (problem := compiler_problem()):
            return UserError(f"{problem}. Or use plain PyTorch, with compile=false.")
        fix = "set compile=false" if device.type == "cuda" else "install a C++ compiler, or set compile=false"
        return UserError(f"The step does not compile ({first_line(error)}); {fix}.")
    if isinstance(error, RuntimeError | MisconfigurationException) and (unknown := _UNKNOWN_METRIC.search(str(error))):
        wanted, named = unknown[1] or unknown[2], re.findall(r"(?:train|val)/[\w/]+|\blr\b", str(error))
        known = ", ".join(name for name in dict.fromkeys(named) if name != wanted)
        return UserError(f"A callback monitors '{wanted}', which is not logged; choose from {known}.")
    if isinstance(error, MisconfigurationException):
        return UserError(f"Lightning refuses the trainer.* options: {first_line(error)}.")
    # Where no handler of ours is set, Lightning turns Ctrl-C into an exit without a word.
    if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
        return KeyboardInterrupt()
    if signals.received() and isinstance(error, RuntimeError):  # Another rank, or a worker, has left already.
        return signals.Stopped(signals.received())
    return error


def among_ranks(error: BaseException, note: Path, rank: int = 0) -> BaseException:
    """The first rank to fail reports its error. The others see only a closed connection, or the same error."""
    if isinstance(error, ReportedElsewhere) or not isinstance(error, Exception):
        return error
    try:
        with note.open("x", encoding="utf-8") as stream:
            stream.write(f"Rank {rank}: {explain(error)}")
    except FileExistsError:
        return ReportedElsewhere(note.read_text(encoding="utf-8"))
    except OSError:  # The disk may be the cause.
        pass
    return error
