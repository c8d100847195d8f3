"""The order of training samples, as a function of the seed and the step. So a resume needs no state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from robust_attention.data.subsets import fixed_order
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed


@dataclass(frozen=True)
class EpochOrder:
    """An epoch has about as many draws as there are samples, each drawn sample `repeats` times in a row."""

    samples: int
    batch_size: int
    seed: int
    repeats: int = 1
    step_limit: int | float | None = None  # steps, or a share of the epoch

    def __post_init__(self) -> None:
        if self.samples * self.repeats < self.batch_size:
            raise UserError(
                f"batch_size={self.batch_size} is more than the {self.samples} training samples can fill; "
                f"set it to at most {self.samples * self.repeats}."
            )

    @property
    def steps_per_epoch(self) -> int:
        steps = self.samples // self.batch_size
        if isinstance(self.step_limit, int):
            steps = min(steps, self.step_limit)
        elif self.step_limit is not None:
            steps = int(steps * self.step_limit)
        return max(1, steps)

    def batches(self, epoch: int) -> np.ndarray:
        """Sample indices, [steps, batch_size]."""
        draws = fixed_order(self.samples, "order", self.seed, epoch).repeat(self.repeats)
        return draws[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)


class RankSampler(Sampler[tuple[int, int]]):
    """One rank's (index, seed) pairs, from the current step to the epoch's end.

    Each global batch is dealt out to `ranks × accumulation` micro-batches, which separates the repeats of a
    sample. A seed comes from the place in the epoch, not the index, so that those repeats differ.
    """

    def __init__(
        self,
        order: EpochOrder,
        current_step: Callable[[], int],
        rank: int = 0,
        ranks: int = 1,
        accumulation: int = 1,
    ) -> None:
        self._order, self._current_step = order, current_step
        self._rank, self._ranks, self._parts = rank, ranks, ranks * accumulation

    def __len__(self) -> int:
        return self._order.steps_per_epoch * self._order.batch_size // self._ranks

    def __iter__(self) -> Iterator[tuple[int, int]]:
        order = self._order
        epoch, first_step = divmod(self._current_step(), order.steps_per_epoch)
        batches = order.batches(epoch)
        for step in range(first_step, len(batches)):
            for part in range(self._rank, self._parts, self._ranks):
                for place in range(part, order.batch_size, self._parts):
                    yield int(batches[step, place]), derive_seed("sample", order.seed, epoch, step, place)
