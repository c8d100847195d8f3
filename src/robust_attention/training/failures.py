"""Turns whatever ended a training into the one error that its user should see."""

import logging
import signal
from pathlib import Path

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.exceptions import SIGTERMException

from robust_attention.errors import ReportedElsewhere, UserError, explain, first_line

log = logging.getLogger(__name__)


def for_the_user(error: BaseException) -> BaseException:
    if isinstance(error, torch.OutOfMemoryError):
        return UserError("The device ran out of memory; lower max_device_batch, which keeps the global batch.")
    if isinstance(error, MisconfigurationException):
        return UserError(f"Lightning refuses the trainer.* options: {first_line(error)}.")
    # Lightning would exit with 0 after SIGTERM, and with 1 after Ctrl-C, both without a word.
    if isinstance(error, SIGTERMException):
        log.warning("Terminated. The same command goes on from what was saved.")
        return SystemExit(128 + signal.SIGTERM)
    if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
        return KeyboardInterrupt()
    return error


def among_ranks(error: BaseException, note: Path) -> BaseException:
    """The first rank to meet bad input reports it. The others see only a closed connection, or the same error."""
    if isinstance(error, UserError):
        try:
            with note.open("x", encoding="utf-8") as stream:
                stream.write(explain(error))
        except FileExistsError:
            return ReportedElsewhere(explain(error))
    elif isinstance(error, Exception) and note.exists():
        return ReportedElsewhere(note.read_text(encoding="utf-8"))
    return error
