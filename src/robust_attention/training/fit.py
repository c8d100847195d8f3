"""Trains a module in its run folder, from the start or from where it stopped."""

import logging
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from robust_attention.data.images.dataset import BrokenImage
from robust_attention.distributed import signals
from robust_attention.distributed.collectives import Ranks
from robust_attention.distributed.process_group import cluster_plugins
from robust_attention.errors import ReportedElsewhere, UserError, explain, some_of
from robust_attention.files import write_text
from robust_attention.hardware import allowing_tf32, environment, hardware_name
from robust_attention.models.blocks import describe_attention
from robust_attention.models.kernel_choice import choose_kernels
from robust_attention.plugins.copies import write_plugin_copies
from robust_attention.runs.folder import RunFolder, write_versioned
from robust_attention.runs.identity import split_record
from robust_attention.runs.records import ResultStore
from robust_attention.runs.run import FinalWeightsLost, SavedState
from robust_attention.runs.settings import run_differences
from robust_attention.training.callbacks.checkpointing import AtomicCheckpointIO, Checkpoints
from robust_attention.training.callbacks.interruptions import Interruptions, OutOfTime, StoppedTogether
from robust_attention.training.callbacks.monitor import Diverged, Monitor, Progress
from robust_attention.training.callbacks.progress import ProgressLines
from robust_attention.training.config import LoggerConfig
from robust_attention.training.failures import among_ranks, for_the_user
from robust_attention.training.instantiate import UserCallbacks
from robust_attention.training.loggers import Loggers, open_loggers
from robust_attention.training.module import TaskModule
from robust_attention.training.resuming import (
    branch_state,
    catch_up_on_validation,
    require_same_helpers,
    restore_last,
    warn_if_not_bitwise,
)
from robust_attention.version import code_version

log = logging.getLogger(__name__)


def fit(
    module: TaskModule,
    folder: RunFolder,
    logger: LoggerConfig,
    config: dict[str, Any],
    *,
    callbacks: UserCallbacks | None = None,
    when_accepted: Callable[[], None] = lambda: None,
    when_finished: Callable[[Loggers], None] | None = None,
    resume_from: str | None = None,
    allow_changed: Collection[str] = (),
    validation_hashes: Callable[[], np.ndarray | None] = lambda: None,
) -> Progress:
    """Trains a run to its end, or until it is stopped. A finished run is not trained again.

    Args:
        config: is only stored.
        when_accepted: is called on rank 0, once the folder is known to be this run's.
        when_finished: is called while the run still holds its folder and its loggers.
        resume_from: a checkpoint that takes the place of a missing or damaged `last.ckpt`.
        allow_changed: "code" or "data", if the run may go on although that has changed.
        validation_hashes: gives a hash of each validation sample, which the checkpoints store.
    """
    training = _Training(module, folder, config, callbacks or UserCallbacks({}), allow_changed, validation_hashes)
    devices, ranks = module.config.devices, training.ranks
    devices.make_current()
    try:
        with ExitStack() as stack:
            training.require_same_on_all_ranks()
            ranks.broadcast(lambda: stack.enter_context(training.run.lock()))
            loggers = ranks.run_and_sync_errors(
                lambda: stack.enter_context(open_loggers(logger, folder.path, devices.rank))
            )
            with allowing_tf32(devices.tf32):
                training.train(loggers, resume_from, when_accepted)
            if when_finished is not None and training.saved.finished:
                when_finished(loggers)
    except StoppedTogether:
        # A launcher ends all ranks when one has left, so none leaves before the first has closed its files.
        ranks.all_gather(lambda: None)
        raise
    return training.saved


class _Training:
    """Trains or resumes a run, and keeps `status.json` in step with what has been saved."""

    def __init__(
        self,
        module: TaskModule,
        folder: RunFolder,
        config: dict[str, Any],
        callbacks: UserCallbacks,
        allow_changed: Collection[str],
        validation_hashes: Callable[[], np.ndarray | None],
    ) -> None:
        self.module, self.folder, self.config, self.callbacks = module, folder, config, callbacks
        self.allow_changed, self.validation_hashes = allow_changed, validation_hashes
        self.ranks, self.is_global_zero = Ranks.current(module.config.devices.device), module.config.devices.rank == 0
        self.run = module.run_in(folder)
        self.monitor, self.saved = Monitor(module), Progress(total_steps=module.total_steps)

    def require_same_on_all_ranks(self) -> None:
        """Nodes that are started by hand may each have been given another command, or see other data."""
        first = self.ranks.broadcast(lambda: self.run.entry)

        def compare() -> None:
            if changes := run_differences(first, self.run.entry):
                raise UserError(
                    f"The run is not rank 0's: {some_of(changes)}. Give all nodes one command and data set."
                )

        self.ranks.run_and_sync_errors(compare)

    def train(self, loggers: Loggers, resume_from: str | None, when_accepted: Callable[[], None]) -> None:
        self.identity = self.ranks.broadcast(lambda: self.module.identify(self.run, self.allow_changed))
        checkpoint = self._read_checkpoint(resume_from)
        if checkpoint is not None:
            self.saved = Progress(**checkpoint["progress"])
            if self.folder.last_checkpoint.is_file():  # Otherwise this is the state of the run that it branches from.
                self.ranks.run_and_sync_errors(lambda: self.module.data.resume_on(self.saved.pipeline))
        self.ranks.broadcast(when_accepted)
        self._record_pipeline()
        if self.saved.finished:
            log.info("%s has finished training, and is not trained again.", self.folder.path)
            self._set_state("finished")
            self.ranks.broadcast(lambda: ResultStore(self.folder).add_identity(self.identity))
            return
        config = self.module.config
        self.ranks.broadcast(self.module.data.check)
        compiled = config.compilation.enabled
        choose_kernels(self.module.model, self.ranks, config.devices.dtype, training=True, compiled=compiled)
        _announce(self.module, self.folder, self.saved.step)
        if self.folder.last_checkpoint.is_file():
            warn_if_not_bitwise(self.saved, self.monitor.progress)
        self.ranks.run_and_sync_errors(lambda: self._open(loggers))
        try:
            if checkpoint is not None and self.saved.validation_due:
                catch_up_on_validation(checkpoint, self.module, self.folder, loggers)
                self.saved = Progress(**checkpoint["progress"])
            if not self.saved.finished:
                self._run_lightning(checkpoint, loggers)
        except BaseException as cause:
            error = self._record_end(cause)
            if error is cause:
                raise
            raise error from cause
        finally:
            signals.defer(False)
        self._set_state("finished" if self.saved.finished else "stopped")

    def _record_pipeline(self) -> None:
        name = self.monitor.progress.pipeline = self.module.data.pipeline_name
        if "pipeline" in self.config.get("data", {}):
            self.config = self.config | {"data": self.config["data"] | {"pipeline": name}}

    def _read_checkpoint(self, resume_from: str | None) -> dict[str, Any] | None:
        module, folder = self.module, self.folder

        def find() -> SavedState | FinalWeightsLost | None:
            try:
                return self.run.find_checkpoint(resume_from)
            except FinalWeightsLost as error:  # Passed between the ranks, it would lose its class.
                return error

        saved = self.ranks.run_and_sync_errors(find)
        if isinstance(saved, FinalWeightsLost):
            raise saved
        if saved is None:
            return self.ranks.run_and_sync_errors(lambda: branch_state(module))
        self.ranks.run_and_sync_errors(lambda: require_same_helpers(saved, module, folder, self.allow_changed))
        if saved.file != folder.last_checkpoint:
            self.ranks.broadcast(lambda: restore_last(saved, folder, module))
        return saved.content | {"chosen_by": None}

    def _open(self, loggers: Loggers) -> None:
        self._set_state("running")
        if self.is_global_zero:
            self.folder.first_error.unlink(missing_ok=True)
            write_text(self.folder.config, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
            self.identity.write(self.folder)
            write_plugin_copies(self.folder.path, self.module.plugin_files)
            if (code := code_version()).diff:
                write_text(self.folder.path / "code" / f"{code.source}.diff", code.diff)
        loggers.own.resume_from(self.saved.step)
        for logger in loggers.all:
            logger.log_hyperparams({"seed": self.run.seed, **self.run.settings})

    def _run_lightning(self, checkpoint: dict[str, Any] | None, loggers: Loggers) -> None:
        module, users = self.module, list(self.callbacks.by_name.values())
        # A resumed run makes up for an unfinished validation without these callbacks, so none may be left unfinished.
        module.data.signals_end_validation = not self.callbacks.affecting_weights()
        _warn_of_wrong_modes(self.callbacks, module)
        checkpoints = Checkpoints(self.folder, module, self.monitor, self._on_saved)
        callbacks = [Interruptions(module, self.monitor, checkpoints), self.monitor, *users, checkpoints]
        arguments = module.config.trainer_arguments()
        arguments["enable_checkpointing"] = True  # Lightning adds no checkpoint callback beside ours.
        has_bar = any(isinstance(callback, ProgressBar) for callback in users)
        arguments.setdefault("enable_progress_bar", has_bar or sys.stdout.isatty())
        if not has_bar:
            wants_bar = arguments["enable_progress_bar"]
            callbacks.append(TQDMProgressBar() if wants_bar else ProgressLines(module, self.monitor))
        plugins = [AtomicCheckpointIO(self._run_entry(), checkpoint), *cluster_plugins()]
        trainer = Trainer(
            **arguments, logger=loggers.all, callbacks=callbacks, plugins=plugins, default_root_dir=self.folder.path
        )
        # Lightning wants a file that exists. The plug-in above gives it the checkpoint instead.
        with suppress(OutOfTime):
            trainer.fit(
                module, datamodule=module.data, ckpt_path=None if checkpoint is None else self.folder.status_file
            )
        if self.saved.planned_steps:
            log.info("A callback ended the run at step %s of %s.", f"{self.saved.step:,}", f"{module.total_steps:,}")

    def _run_entry(self) -> dict[str, Any]:
        module = self.module
        trained_in = environment(module.config.devices.device) | {"attention": _backends(module)}
        entry = {**self.run.entry, "config": self.config, "environment": trained_in}
        entry["identity"] = asdict(replace(self.identity, edits=[], outputs={}, broken=None))
        if (hashes := self.ranks.broadcast(self.validation_hashes)) is not None:
            entry["validated_on"] = split_record(hashes)
        if module.plugin_files:
            entry["plugin_files"] = module.plugin_files
        if module.plugin_helpers or any(one.plugin_source() for one in module.network.plan.choices):
            entry["plugin_helpers"] = module.plugin_helpers
        return entry

    def _record_end(self, cause: BaseException) -> BaseException:
        error = for_the_user(cause, self.ranks.device)
        failed = isinstance(error, Exception)
        if failed and self.module.config.devices.ranks > 1:
            error = among_ranks(error, self.folder.first_error, self.module.config.devices.rank)
        with suppress(OSError):  # On a full disk, the first error is the one to see.
            if isinstance(cause, BrokenImage) and cause.sample is not None:
                hashes = cast(np.ndarray, self.module.data.train_hashes())
                self.identity.with_broken_sample(cause.sample, hashes).write(self.folder)
            if not failed:
                self._set_state("stopped")
            elif not isinstance(error, ReportedElsewhere):
                # Whichever rank failed says so, for the first one may be waiting for it until it is killed.
                self._write_status("diverged" if isinstance(cause, Diverged) else "failed", explain(error))
        return error

    def _on_saved(self) -> None:
        self.saved = Progress(**asdict(self.monitor.progress))
        self._set_state("running")

    def _set_state(self, state: str) -> None:
        if self.is_global_zero:
            self._write_status(state, None)

    def _write_status(self, state: str, error: str | None) -> None:
        steps = {"step": self.saved.step, "total_steps": self.saved.total_steps, "seconds": self.saved.seconds}
        changed = {"changed_attention": list(self.module.network.plan.changed_settings())}
        write_versioned(self.folder.status_file, {"state": state, "error": error, **steps, **self.run.entry, **changed})


def _warn_of_wrong_modes(callbacks: UserCallbacks, module: TaskModule) -> None:
    """Lightning's callbacks default to `mode="min"`, whatever they monitor."""
    right = "min" if module.lower_is_better else "max"
    for name, callback in callbacks.by_name.items():
        if getattr(callback, "monitor", None) == module.monitored and getattr(callback, "mode", right) != right:
            log.warning(
                "callbacks.%s prefers a worse %s; add +callbacks.%s.mode=%s.", name, module.monitored, name, right
            )


def _backends(module: TaskModule) -> list[str]:
    return describe_attention(module.network, module.config.devices.device, module.config.devices.dtype)


def _announce(module: TaskModule, folder: RunFolder, step: int) -> None:
    config, order, optimiser = module.config, module.data.order, module.optimizer_config
    devices = config.devices
    parameters = sum(weight.numel() for weight in module.network.parameters())
    warmup = optimiser.count_warmup_steps(order.steps_per_epoch)
    lines = [
        f"Run folder: {folder.path}",
        f"Model: {parameters:,} parameters, {devices.precision} on {hardware_name(devices.device)}",
        *_backends(module),
        f"Step: {config.compilation}",
        *([f"Start: {module.start}"] if module.start and not folder.last_checkpoint.is_file() else []),
        f"Data: {module.data.summary}",
        f"Effective batch: {config.batch}",
        f"Optimiser: {optimiser.name}, with the {optimiser.schedule} schedule",
        f"Learning rate: {optimiser.peak_rate(config.batch.size):.3g} at its peak, after {warmup:,} warm-up steps"
        + (", which this run is too short to reach" if warmup >= module.total_steps else ""),
        f"Steps: {module.total_steps:,}, at {order.steps_per_epoch:,} an epoch"
        + (f"; resuming from step {step:,}" if step else ""),
    ]
    log.info("\n".join(lines))
