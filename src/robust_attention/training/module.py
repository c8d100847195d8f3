"""What the Lightning module of every task does alike: seeding, the schedule, EMA and checkpoint content."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from timm.utils import ModelEmaV3
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from robust_attention.attention import Variant
from robust_attention.distributed.process_group import mean_in_rank_order
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.models import Backbone, Model
from robust_attention.models.behaviour import measure_code
from robust_attention.models.blocks import Extras
from robust_attention.models.loading import model_entries
from robust_attention.models.parents import Parent
from robust_attention.models.transfer import transfer_model
from robust_attention.runs.checkpoints import WEIGHTS_KEYS
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.identity import Identity
from robust_attention.runs.run import Run
from robust_attention.runs.settings import canonical
from robust_attention.seeding import seed_all
from robust_attention.training.config import EmaConfig
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.diagnostics import Diagnostics
from robust_attention.training.optimizer import OptimizerConfig
from robust_attention.training.trainer import compiled, start_compiling


class TaskModule(LightningModule):
    """A task's subclass sets `monitored`, and defines `objective` and `validation_step`.

    Args:
        parent: the model that `init_from` names.
    """

    monitored: str = "val/loss"  # the validation metric that chooses `best.ckpt`, and that a job returns
    lower_is_better: ClassVar[bool] = True
    # A static method, from the network and a batch's tensors to the loss and the network's extras. It is compiled.
    objective: Callable[..., tuple[Tensor, Extras]]
    settings: dict[str, Any]  # which `Task.build` sets: see `tasks/run_settings.py`
    start: str | None = None  # a line on the first weights

    def __init__(
        self,
        model: Model,
        data: TaskDataModule,
        optimiser: OptimizerConfig,
        ema: EmaConfig,
        parent: Parent | None = None,
    ) -> None:
        super().__init__()
        self.model, self.data, self.config, self.optimizer_config = model, data, data.config, optimiser
        self.total_steps = self.config.total_steps(data.steps_per_epoch)
        self.parent_record: dict[str, Any] | None = None
        self.parent_state = parent.state if parent else None
        if parent is not None:
            transfer = transfer_model(parent.model, model)
            self.start = f"{parent.record['source']} ({parent.model.network.plan.name}); {transfer}"
            self.parent_record = parent.record | asdict(transfer)
        if self.config.diagnostics and not any(isinstance(module, Variant) for module in model.modules()):
            raise UserError("diagnostics follows attention variants, and this model has none; leave it out.")
        self.diagnostics = Diagnostics() if self.config.diagnostics else None
        if self.config.activation_checkpointing:
            self.network.set_activation_checkpointing()
        self.ema = ModelEmaV3(self.network, ema.decay).requires_grad_(False) if ema.enabled else None
        self.plugin_helpers = self.network.plugin_helpers()
        self.plugin_files: dict[str, str] = {}  # their code, for the run to keep
        self._validation_sums: dict[str, Tensor] = {}

    @property
    def network(self) -> Backbone:
        return self.model.network

    def run_in(self, folder: RunFolder) -> Run:
        return Run(folder, self.config.seed, canonical(self.settings), self.parent_record)

    def identify(self, run: Run, allowed: Collection[str]) -> Identity:
        """Measures its data and its code, and compares them with those that the run began with."""
        return run.identify(measure_code(self.model), self.data.train_hashes(), self.data.turns_images, allowed)

    def loss(self, batch: Any) -> tuple[Tensor, Extras]:
        return self.objective(self.network, *batch)

    def on_validation_start(self) -> None:
        """Each rank's BatchNorm has its own statistics. Rank 0's are saved, so all ranks validate with those."""
        if self.trainer.world_size > 1:
            stored = self.network.state_dict().keys()
            for name, buffer in self.network.named_buffers():
                if name in stored:
                    torch.distributed.broadcast(buffer, 0)

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Sums what `validation_step` returns: for each metric, a tensor with a value for each sample."""
        if outputs is None:
            return
        if not isinstance(outputs, Mapping) or any(getattr(values, "ndim", 0) != 1 for values in outputs.values()):
            raise UserError('validation_step must return a value for each sample, as in {"val/loss": losses}.')
        for name, values in outputs.items():
            sums = torch.stack([values.float().sum(), torch.ones_like(values, dtype=torch.float32).sum()])
            self._validation_sums[name] = self._validation_sums.get(name, 0) + sums

    def validation_metrics(self) -> dict[str, float]:
        """The metrics of the batches that `validation_step` saw, over all ranks; then it starts afresh."""
        sums, self._validation_sums = self._validation_sums, {}
        totals = {name: self.trainer.strategy.reduce(sums[name], reduce_op="sum") for name in sorted(sums)}
        return {name: (total[0] / total[1]).item() for name, total in totals.items()}

    def validation_figures(self) -> dict[str, float]:
        metrics = self.validation_metrics()
        if missing := [name for name in ("val/loss", self.monitored) if name not in metrics]:
            raise UserError(f"The validation of {type(self).__name__} gives no {missing[0]}; return it from its step.")
        return metrics | (self.diagnostics.found if self.diagnostics else {})

    def configure_callbacks(self) -> list[Callback]:
        return [self.diagnostics] if self.diagnostics else []

    def build_optimizer(self) -> torch.optim.Optimizer:
        network, config = self.network, self.config
        return self.optimizer_config.build(
            network, network.no_weight_decay(), config.batch.size, fused=config.fuses_optimizer
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimiser = self.build_optimizer()
        self._schedule = self.optimizer_config.build_schedule(optimiser, self.data.steps_per_epoch, self.total_steps)
        return optimiser

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning refuses to clip for a fused optimiser under autocast, even in bfloat16, where nothing is scaled."""
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if self.config.compilation.mode != "graphs" or self.config.batch.accumulation == 1:
            optimizer.zero_grad()
            return
        # A first gradient would be a CUDA graph's own output, which the next micro-batch overwrites.
        for weight in self.network.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        optimizer.zero_grad(set_to_none=False)

    def on_train_start(self) -> None:
        if self.config.compilation.enabled:
            start_compiling([self.settings, str(self.config.batch), self.config.compilation.mode])
            self.objective = compiled(type(self).objective, self.config.compilation)
        wrapped = self.trainer.strategy.model
        # A sum of two is the same in any order.
        if self.device.type == "cpu" and self.trainer.world_size > 2 and isinstance(wrapped, DistributedDataParallel):
            wrapped.register_comm_hook(None, mean_in_rank_order)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        micro_batch = batch_idx % self.config.batch.accumulation
        seed = derive_seed("step", self.config.seed, self.global_step, micro_batch, self.global_rank)
        seed_all(seed, self.device)
        self._schedule.step_update(self.global_step)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        loss, extras = self.loss(batch)
        scalars = {"loss": loss.detach(), **extras.statistics}
        if extras.auxiliary_loss is not None:
            scalars["auxiliary_loss"] = extras.auxiliary_loss.detach()
            loss = loss + extras.auxiliary_loss
        return {"loss": loss, "scalars": scalars}

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        if self.ema is not None:
            self.ema.update(self.network)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The weights go under the network's own names, without this module's prefix."""
        checkpoint.update(model_entries(self.model))
        if self.ema is not None:
            checkpoint[WEIGHTS_KEYS["ema"]] = self.ema.module.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Override the saved `fused` flag, so that this run's `compile` setting applies.
        defaults = self.build_optimizer().defaults
        if "fused" in defaults:
            for group in checkpoint["optimizer_states"][0]["param_groups"]:
                group["fused"] = defaults["fused"]
        parts = {"model.network": "raw"} | ({} if self.ema is None else {"ema.module": "ema"})
        checkpoint["state_dict"] = {
            f"{prefix}.{name}": tensor
            for prefix, kind in parts.items()
            for name, tensor in checkpoint[WEIGHTS_KEYS[kind]].items()
        }
