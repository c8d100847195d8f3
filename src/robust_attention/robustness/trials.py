"""What a suite asks to have scored. A trial becomes one record; a cell is one pass over some data."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, ClassVar

import torch
from PIL import Image
from torch.utils.data import Dataset

from robust_attention.data.loading import make_loader
from robust_attention.distributed.collectives import Ranks
from robust_attention.hashing import derive_seed
from robust_attention.models import Model
from robust_attention.printing import with_progress
from robust_attention.seeding import seed_all


@dataclass(frozen=True)
class EvalContext:
    ranks: Ranks
    batch_size: int = 128
    workers: int = 0
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    seed: int = 0  # of what a model draws
    on_progress: Callable[[float], None] | None = None  # is told what share of a pass is done

    def own_batches(self, samples: Dataset[Any], indices: Sequence[Any], title: str) -> Iterable[Any]:
        """This rank's share of those samples. None is repeated to even out the ranks."""
        own = indices[self.ranks.index :: self.ranks.count]
        loader = make_loader(samples, own, self.batch_size, self.workers, self.ranks.device)
        return self.with_progress(loader, title, len(loader))

    def with_progress(self, batches: Iterable[Any], title: str, total: int) -> Iterator[Any]:
        """Also seeds the random generators for each batch, so that a model that draws gets one score."""
        shown = batches if self.ranks.index else with_progress(batches, title, total)
        for done, batch in enumerate(shown, 1):
            seed_all(derive_seed("scoring", self.seed, self.ranks.index, done), self.ranks.device)
            yield batch
            if self.on_progress is not None and not self.ranks.index:
                self.on_progress(done / total)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a cell found, in fields that JSON can hold."""

    main_metric: ClassVar[str | None] = None  # the one that plots and attacks are about; by default the first

    data: str  # a hash of what was scored
    non_finite: int
    picture: Image.Image | None = None  # saved as a file of its own

    def stored(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self) if one.name != "picture"}

    @property
    def samples(self) -> int:
        raise NotImplementedError

    @property
    def metrics(self) -> dict[str, float]:
        raise NotImplementedError

    @property
    def protocol(self) -> dict[str, Any]:
        """What the record's protocol gains from what was found in the data."""
        return {}

    def summary(self) -> dict[str, Any]:
        return {"samples": self.samples, **self.metrics}

    def per_sample(self) -> dict[str, Any]:
        return {}

    def warnings(self) -> list[str]:
        if not self.non_finite:
            return []
        return [f"The logits of {self.non_finite:,} samples were not finite; they count as wrong."]


@dataclass(frozen=True, kw_only=True)
class ClassificationOutcome(Outcome):
    """Keeps which samples were classified correctly."""

    main_metric = "top1"

    correct: str  # "1" or "0" for each sample scored
    indices: list[int] | None  # those samples' places among all; None if all were scored
    population: str  # the fingerprint of all
    ece: float | None = None  # a cell that an earlier release stored has none

    @property
    def samples(self) -> int:
        return len(self.correct)

    @property
    def calibration(self) -> dict[str, float]:
        return {} if self.ece is None else {"ece": self.ece}


@dataclass(frozen=True, kw_only=True)
class Cell:
    outcome_type: ClassVar[type[Outcome]]
    unit: ClassVar[str]

    name: str
    reference: bool = False  # scored for comparison, and left out of the trial's mean

    def identity(self, model: Any) -> Any:
        """All that the outcome depends on, as plain data, but for the weights and what `has_data_of` checks."""
        raise NotImplementedError

    def old_identity(self, model: Any, populations: Collection[str]) -> Any:
        """Its identity in format version 1, or None if no old cell can be this one.

        `populations` has the fingerprints of the data in the run's old cells, which spares a look at every file.
        """
        return self.identity(model)

    def has_data_of(self, outcome: Mapping[str, Any]) -> bool:
        """Whether a stored cell with this identity really scored this cell's data."""
        return True

    def watch_data(self) -> Callable[[Outcome], None] | None:
        """Called before it is scored. The result is given the outcome, which spares `has_data_of` a second reading."""
        return None

    def population(self) -> str | None:
        """A digest of all samples of its data, also of those that a limit leaves out."""
        return None

    def score(self, model: Any, context: EvalContext, title: str) -> Outcome:
        """Called on every rank, and the same on all."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Scores are comparable when their suite and protocol are equal."""

    suite: str
    protocol: dict[str, Any]
    cells: Sequence[Cell]
    missing: list[str] = field(default_factory=list)  # what keeps it from being the whole benchmark
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    on_chosen_split: bool = False  # whether its data derives from the split that chose `best.ckpt`
    class_guess: str | None = None  # how its classes were identified, if that is a guess
    source: Model | None = None  # another model that its cells run, as a transfer attack does
    guess_fix: str = "Name the classes by their WordNet ids."  # what replaces `class_guess` with knowledge
    chosen_metrics: Sequence[str] = ()  # those that are of the split that chose `best.ckpt`, if only some are
    uses_queries: bool = False  # whether it is an attack that goes by the model's answers
    seed: int = 0  # of its suite

    def metrics(self, outcomes: Mapping[str, Outcome]) -> dict[str, float]:
        scored = [outcomes[cell.name].metrics for cell in self.cells if not cell.reference]
        shared = [name for name in scored[0] if all(name in metrics for metrics in scored)]
        return {name: fmean(metrics[name] for metrics in scored) for name in shared}

    def details(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        """Further fields of the record."""
        return {}
