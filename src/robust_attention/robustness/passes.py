"""Scores many cells and models in one pass over some images, each of which is decoded and distorted once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from robust_attention.caching import cached_json
from robust_attention.data.images.cropping import distorted
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.loading import make_loader
from robust_attention.data.reading import read_all
from robust_attention.data.sampling import fixed_order, hash_samples
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.robustness.trials import Cell, EvalContext, Outcome
from robust_attention.runs.identity import data_digest

# From uint8 [3, H, W] and the image's index to uint8 [3, H, W]. Runs in the loader's workers.
Distortion = Callable[[Tensor, int], Tensor]
# The same for a batch and its indices. Runs on the scoring device, and must leave its input as it is.
BatchDistortion = Callable[[Tensor, list[int]], Tensor]
# From a model, images in [0, 1], labels and the images' indices to attacked images and, if gradients were
# taken, which images had none.
Attack = Callable[[nn.Module, Tensor, Tensor, list[int]], tuple[Tensor, Tensor | None]]


class Subset(NamedTuple):
    """The same images for every model. A smaller subset of one seed lies within a larger one."""

    samples: int
    seed: int

    def indices(self, count: int) -> np.ndarray:
        return np.sort(fixed_order(count, "subset", self.seed)[: self.samples])


class Tally(Protocol):
    """One rank's scores of one model on one cell."""

    def add(self, inputs: Tensor, targets: Tensor, *details: Tensor) -> None:
        """Takes images in [0, 1] and their targets on the device, and the rest of their samples on the CPU."""

    def result(self) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class PixelCell(Cell):
    """A cell of images. `options` must tell its distortion and attack from any other."""

    batch_size: ClassVar[int | None] = None  # None: the evaluation's

    subset: Subset | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    distort: Distortion | None = None
    distort_batch: BatchDistortion | None = None
    attack: Attack | None = None

    def samples(self, model: Any) -> Dataset[Any]:
        """Each sample is the undistorted uint8 pixels, the target, the index, and whatever else its tally takes."""
        raise NotImplementedError

    def samples_identity(self, model: Any) -> Any:
        """Plain data that is equal for cells whose `samples` and `indices` are."""
        raise NotImplementedError

    def data(self) -> LabelledImages | SegmentationDataset:
        raise NotImplementedError

    def checksums(self) -> Callable[[int], int]:
        """From a sample's index to its part of the outcome's `data`."""
        raise NotImplementedError

    def indices(self) -> list[int]:
        count = len(self.data())
        return list(range(count)) if self.subset is None else self.subset.indices(count).tolist()

    def has_data_of(self, outcome: Mapping[str, Any]) -> bool:
        def read() -> str:
            task = "Reading %s images once, to reuse the scores that are stored for them."
            return f"{sum(read_all(self.checksums(), self.indices(), task)) % 2**64:016x}"

        return outcome["data"] == _cached_checksum(self._files(), read)

    def watch_data(self) -> Callable[[Outcome], None]:
        files = self._files()

        def remember(outcome: Outcome) -> None:
            _cached_checksum(files, lambda: outcome.data)

        return remember

    def _files(self) -> list[Any]:
        return [self.data().take(np.array(self.indices())).stamp(), self.subset]

    def population(self) -> str:
        return data_digest(self.data().hashes())

    def tally(self, model: Any, context: EvalContext) -> Tally:
        raise NotImplementedError

    def outcome(self, shares: list[Any], title: str) -> Outcome:
        """From the `result` of each rank's tally."""
        raise NotImplementedError

    def first_inputs(self, model: Any) -> str:
        """A hash of the first images as the model would get them."""
        samples, indices = self.samples(model), self.indices()[:2]
        return hash_samples(_distorted(samples[index], self.distort)[0] for index in indices)

    def score(self, model: Any, context: EvalContext, title: str) -> Any:
        return score_together([[Request(self, model, title)]], context, title)[0]


def _cached_checksum(files: list[Any], compute: Callable[[], str]) -> str:
    """A set is read once until one of its files changes, however many runs have scored it."""
    return cached_json("checksums", files, "check the files", lambda: {"data": compute()})["data"]


class Request(NamedTuple):
    cell: PixelCell
    model: Any
    title: str


def score_together(groups: Sequence[Sequence[Request]], context: EvalContext, title: str) -> list[Outcome]:
    """The outcome of each request, in order. All have the same samples, and those of a group the same distortion."""
    requests = [request for group in groups for request in group]
    shares = context.ranks.all_gather(lambda: _run(groups, context, title))
    return [
        request.cell.outcome([share[place] for share in shares], request.title)
        for place, request in enumerate(requests)
    ]


def _run(groups: Sequence[Sequence[Request]], context: EvalContext, title: str) -> list[Any]:
    first, device = groups[0][0], context.ranks.device
    own = first.cell.indices()[context.ranks.index :: context.ranks.count]
    size = first.cell.batch_size or context.batch_size
    tallies = [[request.cell.tally(request.model, context) for request in group] for group in groups]

    # The groups that the workers do not distort all take one and the same batch.
    cells = [group[0].cell for group in groups]
    takers = [[place] for place, cell in enumerate(cells) if cell.distort is not None]
    if undistorted := [place for place, cell in enumerate(cells) if cell.distort is None]:
        takers.append(undistorted)
    batches = _Batches(
        first.cell.samples(first.model),
        [own[start : start + size] for start in range(0, len(own), size)],
        [cells[places[0]].distort for places in takers],
    )
    loader = make_loader(batches, None, None, context.workers, device)
    for number, (pixels, targets, index, *details) in context.with_progress(loader, title, batches.count):
        pixels, targets = (x.to(device, non_blocking=True) for x in (pixels, targets))
        for place in takers[number]:
            distort = cells[place].distort_batch
            inputs = (pixels if distort is None else distort(pixels, index.tolist())).float() / 255
            for tally in tallies[place]:
                tally.add(inputs, targets, index, *details)
    return [tally.result() for group in tallies for tally in group]


@dataclass(frozen=True)
class _Batches(IterableDataset[tuple[int, Any]]):
    """Each batch under each distortion, with that distortion's number. One worker makes all forms of a batch."""

    samples: Dataset[Any]
    batches: list[list[int]]
    distortions: list[Distortion | None]

    @property
    def count(self) -> int:
        return len(self.batches) * len(self.distortions)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        worker = get_worker_info()
        for indices in self.batches if worker is None else self.batches[worker.id :: worker.num_workers]:
            samples = [self.samples[index] for index in indices]
            for number, distort in enumerate(self.distortions):
                yield number, default_collate([_distorted(sample, distort) for sample in samples])


def _distorted(sample: tuple[Any, ...], distort: Distortion | None) -> tuple[Any, ...]:
    if distort is None:
        return sample
    pixels, target, index, *details = sample
    return distorted(distort, pixels.clone(), index), target, index, *details  # It may work in place.
