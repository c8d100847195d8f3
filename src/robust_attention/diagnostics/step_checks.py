"""A few training steps of each task, on a model of two layers and made-up data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from robust_attention.diagnostics.findings import FAILED, OK, Finding
from robust_attention.diagnostics.kernels import TASK_NAMES
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.steps import OBJECTIVES, batch_for, network_for, own_step
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import explain
from robust_attention.models.blocks import describe_attention
from robust_attention.models.kernel_choice import choose_for_calls
from robust_attention.ops.kernels.backends import recording_calls
from robust_attention.training.failures import for_the_user

_STEPS = 3
_LARGEST_BATCH = 8
# Between the first step's loss and the eager reference's. They draw different dropout masks.
_LOSS_TOLERANCE = 0.1


def check_steps(setting: Setting) -> Iterator[Finding]:
    tasks = {task: getattr(setting.size, task) for task in TASK_NAMES}
    smaller: dict[str, Any] = {
        task: (replace(shape, depth=2), min(batch, _LARGEST_BATCH)) for task, (shape, batch) in tasks.items()
    }
    setting = replace(setting, size=replace(setting.size, **smaller))
    kind = "compiled" if setting.trainer.compilation.enabled else "eager"
    for task, title in TASK_NAMES.items():
        name = f"{kind} steps of {title}"
        try:
            yield Finding(name, *_take_steps(task, setting))
        except Exception as error:
            yield Finding(name, FAILED, explain(for_the_user(error, setting.device)))


def _take_steps(task: str, setting: Setting) -> tuple[str, str]:
    network = network_for(task, "rpc", setting)
    batch = batch_for(task, network, setting)
    with torch.no_grad(), setting.autocast(), recording_calls() as calls:
        expected = OBJECTIVES[task].objective(network, *batch)[0].item()
    choose_for_calls(calls, Ranks(setting.device), compiled=setting.trainer.compilation.enabled)
    step = own_step(task, network, setting)
    losses = torch.stack([step(*batch).clone() for _ in range(_STEPS)])

    fix = "train with compile=false attention.backend=reference, and please report this"
    if not losses.isfinite().all():
        return FAILED, f"the loss is not finite; {fix}"
    if abs(losses[0].item() - expected) > _LOSS_TOLERANCE * expected:
        return FAILED, f"the first loss is {losses[0]:.3f}, and plain PyTorch gives {expected:.3f}; {fix}"
    backends = describe_attention(network, setting.device, setting.dtype)
    return OK, "; ".join([f"{_STEPS} in {setting.trainer.devices.precision}", *backends])
