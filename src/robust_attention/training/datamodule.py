"""The base of every DataModule. It deals samples to the ranks so that a run resumes at the same batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset

from robust_attention.data.loading import TimedLoader, TrainingLoader, ValidationLoader, make_loader
from robust_attention.data.reading import sample_hashes
from robust_attention.data.sampling import EpochOrder, RankSampler, SeededSamples, choose_holdout, hash_samples
from robust_attention.distributed import signals
from robust_attention.errors import UserError
from robust_attention.seeding import seeded
from robust_attention.training.trainer import TrainerConfig


@dataclass(frozen=True)
class _UntilSignalled:
    """Validation may take longer than a scheduler's warning."""

    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return takewhile(lambda _: not signals.received(), self.indices)


class TaskDataModule(LightningDataModule):
    """Holds a task's training and validation samples, and builds their loaders.

    Args:
        config: the run's batch size, seed and workers.
        train, validation: map-style datasets. The global random generators are seeded for each training sample.
        outputs: the number of classes or words, which the backbone is built with.
        sizes: the two datasets' lengths, if they have no `__len__`.
        repeats: how often each training sample of an epoch is drawn, for repeated augmentation.
    """

    takes_seeds: ClassVar[bool] = False  # if true, `train` is indexed by (index, seed), and seeds itself
    validation_batch: ClassVar[int | None] = None  # None: as in training
    collate: Callable[[Any], Any] | None = None  # makes a training batch, in a worker
    validation_collate: Callable[[Any], Any] | None = None
    pipeline_name: str | None = None  # for a task that has several
    keeps_repeats = False  # whether a sample's repeats go to one micro-batch

    def __init__(
        self,
        config: TrainerConfig,
        train: Any,
        validation: Any,
        outputs: int,
        *,
        sizes: tuple[int, int] | None = None,
        repeats: int = 1,
    ) -> None:
        super().__init__()
        self.config, self.outputs = config, outputs
        self._use(train, validation, sizes or (len(train), len(validation)), repeats)
        self.held_out = 0.0  # by `hold_out`
        self.replaced_samples: set[str] = set()  # the broken ones that this rank has met
        self.signals_end_validation = True
        # Changes whenever a training sample may have. If it gives None, they are read for `train_hashes` every time.
        self.files_stamp: Callable[[], Any] = lambda: None
        self._train_loader: TimedLoader | None = None
        self._validation_loader: TimedLoader | None = None

    def hold_out(self, share: float) -> None:
        """Validates on that share of the training samples, and trains on the rest."""
        if self.takes_seeds:
            raise UserError("This task's data cannot be split for you; give its data_config a field `holdout`.")
        whole, is_held_out = self.train_samples.samples, choose_holdout([0] * self.train_count, share)
        train, validation = (Subset(whole, np.flatnonzero(one).tolist()) for one in (~is_held_out, is_held_out))
        self._use(train, validation, (len(train), len(validation)), self.order.repeats)
        self.held_out = share

    def _use(self, train: Any, validation: Any, sizes: tuple[int, int], repeats: int) -> None:
        config = self.config
        self.train_count, self.validation_count = sizes
        self.order = EpochOrder(self.train_count, config.batch.size, config.seed, repeats, config.step_limit)
        if self.validation_count < config.devices.ranks:
            raise UserError(f"There are fewer validation samples ({self.validation_count}) than devices; use fewer.")
        self.train_samples: Any = train if self.takes_seeds else SeededSamples(train)
        self.validation_samples = validation
        self.summary = f"{self.train_count:,} training and {self.validation_count:,} validation samples"

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def settings(self) -> dict[str, Any]:
        """What the data adds to the run's hash, by config group. By default, a fingerprint of a few samples."""
        return {"data": {"fingerprint": self.train_samples.fingerprint()}}

    def train_hashes(self) -> np.ndarray | None:
        """A hash of each training sample. None if `settings` covers every sample already."""

        def hash_sample(index: int) -> int:
            return int(hash_samples([self.train_samples[index, 0]]), 16)

        with seeded():  # Each sample seeds the global generators, so there is one thread.
            return sample_hashes(self.files_stamp(), self.train_count, hash_sample, threads=1)

    def turns_images(self) -> bool:
        """Whether some training image is turned by its EXIF tag."""
        return False

    def check(self) -> None:
        """Checks what is too slow to check for a run that has nothing left to train. Called on rank 0 alone."""

    def resume_on(self, pipeline: str | None) -> None:
        """Takes the pipeline that a saved run has recorded."""

    def advice(self) -> str:
        """What to change when the run waits for data."""
        workers = self.config.workers
        return f"it has {workers} loader worker(s) for each device, so give it more cores, or raise data.workers"

    def train_dataloader(self) -> DataLoader[Any]:
        trainer, accumulation = self.trainer, self.config.batch.accumulation
        assert trainer is not None
        sampler = RankSampler(
            self.order,
            lambda: trainer.global_step,
            trainer.global_rank,
            trainer.world_size,
            accumulation,
            self.keeps_repeats,
        )
        self._train_loader = self._loader(TrainingLoader, self.train_samples, sampler, collate=self.collate)
        return self._train_loader

    def val_dataloader(self) -> DataLoader[Any]:
        # Not DistributedSampler, which repeats samples to even out the ranks.
        own = range(self.config.devices.rank, self.validation_count, self.config.devices.ranks)
        order = _UntilSignalled(own) if self.signals_end_validation else own
        self._validation_loader = self._loader(
            ValidationLoader, self.validation_samples, order, self.validation_batch, self.validation_collate
        )
        return self._validation_loader

    def _loader(
        self, kind: type[TimedLoader], samples: Dataset[Any], order: Any, batch: int | None = None, collate: Any = None
    ) -> TimedLoader:
        batch, workers, device = batch or self.config.batch.per_device, self.config.workers, self.config.devices.device
        return make_loader(samples, order, batch, workers, device, reused=True, collate=collate, kind=kind)

    def take_waited_seconds(self) -> float:
        """How long training has waited for data since this was last called."""
        if self._train_loader is None:
            return 0.0
        waited, self._train_loader.waited = self._train_loader.waited, 0.0
        return waited

    def validation_error(self) -> Exception | None:
        """What ended this rank's last validation early, if its loader failed."""
        assert isinstance(self._validation_loader, ValidationLoader)
        return self._validation_loader.error
