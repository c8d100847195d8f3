"""The order of training samples, as a function of the seed and the step."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed, digest
from robust_attention.seeding import seed_all

_PROBED_SAMPLES = 16


def fixed_order(count: int, *purpose: int | str) -> np.ndarray:
    """A permutation. Its first entries make a subset that lies within every larger one.

    NumPy's `RandomState` draws it, because that stream is frozen across versions.
    """
    return np.random.RandomState(derive_seed(*purpose)).permutation(count)


def require_one_validation(holdout: float, val_split: object) -> None:
    if holdout and val_split is not None:
        raise UserError("data.holdout takes the place of data.val_split; set only one of them.")


def choose_holdout(labels: Sequence[Any], share: float) -> np.ndarray:
    """Whether each sample is held out: that share of each label, and never all of one."""
    chosen, labelled = np.zeros(len(labels), dtype=bool), np.asarray(labels)
    for label in np.unique(labelled):
        members = np.flatnonzero(labelled == label)
        count = min(max(1, round(share * len(members))), len(members) - 1)
        chosen[members[fixed_order(len(members), "holdout", str(label))[:count]]] = True
    if not chosen.any():
        raise UserError(
            f"The {len(labels)} training sample(s) are too few for data.holdout; add some, or leave it out."
        )
    return chosen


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
    sample. With `keep_repeats`, it is cut into consecutive parts instead, so that one worker decodes an image for
    all of its repeats. A seed comes from the place in the epoch, not the index, so that those repeats differ.
    """

    def __init__(
        self,
        order: EpochOrder,
        current_step: Callable[[], int],
        rank: int = 0,
        ranks: int = 1,
        accumulation: int = 1,
        keep_repeats: bool = False,
    ) -> None:
        self._order, self._current_step, self._keep_repeats = order, current_step, keep_repeats
        self._rank, self._ranks, self._parts = rank, ranks, ranks * accumulation

    def __len__(self) -> int:
        return self._order.steps_per_epoch * self._order.batch_size // self._ranks

    def __iter__(self) -> Iterator[tuple[int, int]]:
        order = self._order
        epoch, first_step = divmod(self._current_step(), order.steps_per_epoch)
        batches = order.batches(epoch)
        for step in range(first_step, len(batches)):
            for part in range(self._rank, self._parts, self._ranks):
                for place in self._places(part):
                    yield int(batches[step, place]), derive_seed("sample", order.seed, epoch, step, place)

    def _places(self, part: int) -> Sequence[int]:
        """A micro-batch's places in the global batch."""
        repeats, size = self._order.repeats, self._order.batch_size // self._parts
        # In a smaller micro-batch, mixup could not avoid pairing two repeats.
        if not self._keep_repeats or repeats == 1 or size < 2 * repeats:
            return range(part, self._order.batch_size, self._parts)
        # Mixup pairs the first row with the last. With the second half reversed, all pairs lie half a batch apart.
        places, middle = range(part * size, (part + 1) * size), (size + 1) // 2
        return [*places[:middle], *reversed(places[middle:])]


class SeededSamples(Dataset[Any]):
    """Lets an ordinary dataset be indexed by `RankSampler`'s (index, seed), so that workers agree on a sample."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __getitem__(self, draw: tuple[int, int]) -> Any:
        index, seed = draw
        seed_all(seed)
        return self.samples[index]

    def fingerprint(self) -> str:
        """Tells datasets apart by their length and a few samples."""
        count = len(self.samples)
        probed = np.linspace(0, count - 1, min(_PROBED_SAMPLES, count), dtype=int).tolist()
        return digest([count, hash_samples(self[index, 0] for index in probed)])


def hash_samples(samples: Iterable[Any]) -> str:
    """A hash of tensors, arrays, numbers and strings, in any nesting of tuples, lists and dicts."""
    content = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Mapping):
            add(list(value.items()))
        elif isinstance(value, list | tuple):
            for part in value:
                add(part)
        elif isinstance(value, torch.Tensor | np.ndarray):
            tensor = torch.as_tensor(value).detach().contiguous()
            content.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            content.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
        elif value is None or isinstance(value, int | float | str | bytes | np.generic):
            content.update(f"{value!s};".encode(errors="surrogateescape"))
        else:
            raise UserError(f"A sample holds a {type(value).__name__}; return tensors, numbers or strings.")

    for sample in samples:
        add(sample)
    return content.hexdigest()[:16]
