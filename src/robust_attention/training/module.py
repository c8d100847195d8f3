"""What the Lightning module of every task does alike: seeding, the schedule, EMA and checkpoint content."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from timm.utils import ModelEmaV3
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from robust_attention.data.loading import TimedLoader, TrainingLoader, ValidationLoader, make_loader
from robust_attention.data.sampling import EpochOrder, RankSampler, seed_cpu
from robust_attention.distributed import signals
from robust_attention.distributed.process_group import mean_in_rank_order
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.models.blocks import Extras, set_activation_checkpointing
from robust_attention.models.checkpoints import WEIGHTS_KEYS, model_entries
from robust_attention.models.kinds import Model, Network
from robust_attention.models.parents import Parent
from robust_attention.models.transfer import transfer_model
from robust_attention.training.callbacks.diagnostics import Diagnostics
from robust_attention.training.optimiser import EmaOptions, RateOptions
from robust_attention.training.trainer import TrainerConfig, compiled


@dataclass(frozen=True)
class _UntilSignalled:
    """Validation may take longer than a scheduler's warning."""

    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return takewhile(lambda _: not signals.received(), self.indices)


class TaskModule(LightningModule):
    """A task adds its data, its loss and its validation."""

    monitored: ClassVar[str]  # the validation metric that chooses `best.ckpt`
    lower_is_better: ClassVar[bool] = False
    validation_batch: ClassVar[int | None] = None  # None: as in training
    objective: Callable[..., tuple[Tensor, Extras]]  # a static method: the loss of a network on some tensors
    collate: Callable[[Any], Any] | None = None  # makes a training batch, in a worker
    pipeline_name: str | None = None  # for a task that has several
    summary: str  # a line on the data
    start: str | None = None  # a line on the first weights

    def __init__(
        self,
        model: Model,
        train_samples: Dataset[Any],
        order: EpochOrder,
        validation_samples: Dataset[Any],
        validation_count: int,
        optimiser: RateOptions,
        ema: EmaOptions,
        launch: TrainerConfig,
        parent: Parent | None = None,
    ) -> None:
        super().__init__()
        if validation_count < launch.devices.ranks:
            raise UserError(f"There are fewer validation samples ({validation_count}) than devices; use fewer.")
        self.model, self.order, self.launch = model, order, launch
        self.train_samples, self.validation_samples = train_samples, validation_samples
        self.validation_count = validation_count
        self.optimiser_options = optimiser
        self.total_steps = launch.total_steps(order.steps_per_epoch)
        self.parent_record: dict[str, Any] | None = None
        if parent is not None:
            transfer = transfer_model(parent.model, model)
            self.start = f"{parent.record['source']} ({parent.settings.get('attention', 'softmax')}); {transfer}"
            self.parent_record = parent.record | asdict(transfer)
        self.diagnostics = Diagnostics() if launch.diagnostics else None
        self._train_loader: TimedLoader | None = None
        self._validation_loader: TimedLoader | None = None
        self.replaced_samples: set[str] = set()  # the broken ones that this rank has met
        self.parent_state = parent.state if parent else None
        set_activation_checkpointing(model, launch.activation_checkpointing)
        self.ema = ModelEmaV3(self.network, ema.decay).requires_grad_(False) if ema.enabled else None
        # All that affects training, the seed aside. A task adds its own.
        self.settings: dict[str, Any] = {
            # Like devices, backends differ only in rounding, so a run may go on with another.
            "attention": self.network.plan.settings() | {"backend": None},
            "plugin_source": self.network.plan.plugin_source(),
            "model": asdict(self.network.shape),
            "optim": asdict(optimiser),
            "ema": {"decay": ema.decay} if ema.enabled else None,
            "init_from": parent and parent.settings,
            **launch.settings(order.steps_per_epoch),
        }

    @property
    def network(self) -> Network:
        assert isinstance(self.model.network, Network)
        return self.model.network

    def loss(self, batch: Any) -> tuple[Tensor, Extras]:
        raise NotImplementedError

    def check_data(self) -> None:
        """Checks what is too slow to check for a run that has nothing left to train. Called on rank 0 alone."""

    def data_advice(self) -> str:
        """What to change when the run waits for data."""
        workers = self.launch.workers
        return f"it has {workers} loader worker(s) for each device, so give it more cores, or raise data.workers"

    def take_waited_seconds(self) -> float:
        """For data, since this was last asked."""
        if self._train_loader is None:
            return 0.0
        waited, self._train_loader.waited = self._train_loader.waited, 0.0
        return waited

    def validation_metrics(self) -> dict[str, float]:
        """The metrics of the batches that `validation_step` saw, over all ranks; then it starts afresh."""
        raise NotImplementedError

    def validation_figures(self) -> dict[str, float]:
        return self.validation_metrics() | (self.diagnostics.found if self.diagnostics else {})

    def configure_callbacks(self) -> list[Callback]:
        return [self.diagnostics] if self.diagnostics else []

    def train_dataloader(self) -> DataLoader[Any]:
        trainer, accumulation = self.trainer, self.launch.batch.accumulation
        sampler = RankSampler(
            self.order, lambda: trainer.global_step, trainer.global_rank, trainer.world_size, accumulation
        )
        self._train_loader = self._loader(TrainingLoader, self.train_samples, sampler, collate=self.collate)
        return self._train_loader

    def val_dataloader(self) -> DataLoader[Any]:
        # Not DistributedSampler, which repeats samples to even out the ranks.
        own = range(self.global_rank, self.validation_count, self.trainer.world_size)
        order = _UntilSignalled(own)
        self._validation_loader = self._loader(ValidationLoader, self.validation_samples, order, self.validation_batch)
        return self._validation_loader

    def validation_error(self) -> Exception | None:
        """What ended this rank's last validation early, if its loader failed."""
        assert isinstance(self._validation_loader, ValidationLoader)
        return self._validation_loader.error

    def _loader(
        self, kind: type[TimedLoader], samples: Dataset[Any], order: Any, batch: int | None = None, collate: Any = None
    ) -> TimedLoader:
        batch, workers = batch or self.launch.batch.per_device, self.launch.workers
        return make_loader(samples, order, batch, workers, self.device, reused=True, collate=collate, kind=kind)

    def build_optimiser(self) -> torch.optim.Optimizer:
        network, launch = self.network, self.launch
        return self.optimiser_options.build(
            network, network.no_weight_decay(), launch.batch.size, fused=launch.fuses_optimiser
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimiser = self.build_optimiser()
        self._schedule = self.optimiser_options.schedule(optimiser, self.order.steps_per_epoch, self.total_steps)
        return optimiser

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning refuses to clip for a fused optimiser under autocast, even in bfloat16, where nothing is scaled."""
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if self.launch.compilation.mode != "graphs" or self.launch.batch.accumulation == 1:
            optimizer.zero_grad()
            return
        # A first gradient would be a CUDA graph's own output, which the next micro-batch overwrites.
        for weight in self.network.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        optimizer.zero_grad(set_to_none=False)

    def on_train_start(self) -> None:
        if self.launch.compilation.enabled:
            torch.compiler.reset()  # Or a sweep's ninth model would find the compiler's cache full, and run eagerly.
            self.objective = compiled(type(self).objective, self.launch.compilation)
        wrapped = self.trainer.strategy.model
        # A sum of two is the same in any order.
        if self.device.type == "cpu" and self.trainer.world_size > 2 and isinstance(wrapped, DistributedDataParallel):
            wrapped.register_comm_hook(None, mean_in_rank_order)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        micro_batch = batch_idx % self.launch.batch.accumulation
        seed = derive_seed("step", self.launch.seed, self.global_step, micro_batch, self.global_rank)
        seed_cpu(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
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
        # Or the start that saved it would decide, where this one's `compile` should.
        fused = self.build_optimiser().defaults["fused"]
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group["fused"] = fused
        parts = {"model.network": "raw"} | ({} if self.ema is None else {"ema.module": "ema"})
        checkpoint["state_dict"] = {
            f"{prefix}.{name}": tensor
            for prefix, kind in parts.items()
            for name, tensor in checkpoint[WEIGHTS_KEYS[kind]].items()
        }
