"""Trains a module in its run folder, from the start or from where it stopped."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from robust_attention.errors import explain
from robust_attention.files import write_text
from robust_attention.models.blocks import describe_attention
from robust_attention.models.checkpoints import read_checkpoint
from robust_attention.provenance import environment, hardware_name
from robust_attention.runs import RunFolder, write_versioned
from robust_attention.settings import canonical
from robust_attention.training.checkpointing import AtomicCheckpointIO, Checkpoints
from robust_attention.training.failures import among_ranks, for_the_user
from robust_attention.training.loggers import LoggerOptions
from robust_attention.training.module import TaskModule
from robust_attention.training.monitor import Diverged, Monitor, Progress
from robust_attention.training.ownership import claim
from robust_attention.training.run_log import RunLog

log = logging.getLogger(__name__)


def fit(
    module: TaskModule,
    folder: RunFolder,
    logger: LoggerOptions,
    config: dict[str, Any],
    when_finished: Callable[[RunLog], None] | None = None,
) -> Progress:
    """`config` is only stored. A finished run is not trained again, and starts no other ranks.

    `when_finished` is called while the run still holds its folder and its logger.
    """
    launch, settings = module.launch, canonical(module.settings)
    leads = launch.devices.rank == 0
    monitor = Monitor(module)
    identity = {"seed": launch.seed, "settings": settings, "parent": module.parent_record}
    # Outside a run's folder, a checkpoint must still say how it was made.
    run_entry = {**identity, "config": config, "environment": environment(launch.devices.device)}
    saved = Progress(total_steps=module.total_steps)

    def set_state(state: str, error: str | None = None) -> None:
        if leads:
            steps = {"step": saved.step, "total_steps": saved.total_steps}
            write_versioned(folder.status_file, {"state": state, "error": error, **steps, **identity})

    def on_saved() -> None:
        nonlocal saved
        saved = Progress(**asdict(monitor.progress))
        set_state("running")

    with ExitStack() as stack:
        if leads:
            stack.enter_context(claim(folder, launch.seed, settings, module.parent_record))
        destination = stack.enter_context(logger.open(folder.path, launch.devices.rank))
        resumed = folder.last_checkpoint if folder.last_checkpoint.is_file() else None
        if resumed:
            saved = Progress(**read_checkpoint(resumed)["progress"])
        if saved.step >= module.total_steps:
            log.info("%s has finished training, and is not trained again.", folder.path)
            set_state("finished")
            if when_finished is not None:
                when_finished(destination)
            return saved

        _announce(module, folder, saved.step)
        set_state("running")
        first_error = folder.path / ".first_error"
        if leads:
            first_error.unlink(missing_ok=True)
            write_text(folder.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        arguments = launch.trainer_arguments()
        callbacks: list[Callback] = [monitor, Checkpoints(folder, module, monitor, run_entry, on_saved)]
        if arguments.get("enable_progress_bar", True):
            callbacks.append(TQDMProgressBar())
        try:
            trainer = Trainer(
                **arguments,
                logger=destination,
                callbacks=callbacks,
                plugins=[AtomicCheckpointIO()],
                default_root_dir=folder.path,
            )
            destination.go_on_from(saved.step)
            destination.log_hyperparams({"seed": launch.seed, **settings})
            trainer.fit(module, ckpt_path=resumed)
        except BaseException as cause:
            error = for_the_user(cause)
            if launch.devices.ranks > 1:
                error = among_ranks(error, first_error)
            if isinstance(error, Exception):
                set_state("diverged" if isinstance(cause, Diverged) else "failed", explain(error))
            else:
                set_state("stopped")
            if error is cause:
                raise
            raise error from cause
        set_state("finished" if saved.step >= module.total_steps else "stopped")
        if when_finished is not None and saved.step >= module.total_steps:
            when_finished(destination)
    return saved


def _announce(module: TaskModule, folder: RunFolder, step: int) -> None:
    launch, order, optimiser = module.launch, module.order, module.optimiser_options
    devices = launch.devices
    backends = describe_attention(module.network, devices.device, devices.dtype)
    parameters = sum(weight.numel() for weight in module.network.parameters())
    warmup = optimiser.count_warmup_steps(order.steps_per_epoch)
    lines = [
        f"Run folder: {folder.path}",
        f"Model: {parameters:,} parameters, {devices.precision} on {hardware_name(devices.device)}",
        *backends,
        *([f"Start: {module.start}"] if module.start and not step else []),
        f"Data: {module.summary}",
        f"Effective batch: {launch.batch}",
        f"Learning rate: {optimiser.peak_rate(launch.batch.size):.3g} at its peak, after {warmup:,} warm-up steps"
        + (", which this run is too short to reach" if warmup >= module.total_steps else ""),
        f"Steps: {module.total_steps:,}, at {order.steps_per_epoch:,} an epoch"
        + (f"; going on from step {step:,}" if step else ""),
    ]
    log.info("\n".join(lines))
