"""Compiles a task's loss, and not its module, so that checkpoints keep their keys and validation stays eager."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from robust_attention.errors import UserError


class Compilation(NamedTuple):
    mode: str  # "off", "on" or "graphs"
    reason: str = "asked for"

    @property
    def enabled(self) -> bool:
        return self.mode != "off"

    def __str__(self) -> str:
        names = {"off": "eager", "on": "compiled", "graphs": "compiled, with CUDA graphs"}
        return f"{names[self.mode]} ({self.reason})"


def choose_compilation(wanted: object, device: torch.device) -> Compilation:
    """`wanted` is the `compile` option. The device is `meta` for a job that is only checked here."""
    if wanted == "graphs":
        if device.type not in ("cuda", "meta"):
            raise UserError(f"compile=graphs needs CUDA, and the device is {device.type}; use compile=true or auto.")
        return Compilation("graphs")
    if isinstance(wanted, bool):
        return Compilation("on" if wanted else "off")
    if wanted != "auto":
        raise UserError(f"compile is {wanted!r}; choose from auto, true, false, graphs.")
    if device.type != "cuda":
        return Compilation("off", f"the device is {device.type}")
    if importlib.util.find_spec("triton") is None or torch.cuda.get_device_properties(device).major < 8:
        return Compilation("off", "compiling needs Triton, and a GPU of compute capability 8.0 or later")
    return Compilation("on", "the default on CUDA; the first step takes a while")


def compiled(function: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
    """A plug-in that breaks the graph still runs, in pieces; `check` says so."""
    if compilation.mode != "graphs":
        return torch.compile(function) if compilation.enabled else function
    replayed = torch.compile(function, mode="reduce-overhead")

    def step(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return replayed(*arguments)

    return step
