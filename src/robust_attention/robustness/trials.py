"""What a suite asks to have scored. A trial becomes one record, and a cell is one pass over some data.

A cell says what data it reads (`samples`), what is done with a batch (`step`), and what that adds up to (`outcome`).
`scoring.py` has the loop that runs it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from PIL import Image
from torch import Tensor

from robust_attention.data.sampling import fixed_order
from robust_attention.distributed.collectives import Ranks
from robust_attention.models import Model

_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class EvalContext:
    """Where cells are scored, and at what precision."""

    ranks: Ranks
    batch_size: int = 128
    workers: int = 0
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    is_random: bool = False  # whether the model that `wrap` gets draws random numbers
    progress: Path | None = None  # a folder in which that cell may keep unfinished work


class Subset(NamedTuple):
    """The same samples for every model. A smaller subset of one seed lies within a larger one."""

    samples: int
    seed: int

    def indices(self, count: int) -> np.ndarray:
        return np.sort(fixed_order(count, "subset", self.seed)[: self.samples])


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
    ece: float | None = None  # an attack on text has none
    predictions: str | None = None  # from `pack_predictions`

    @property
    def samples(self) -> int:
        return len(self.correct)

    @property
    def calibration(self) -> dict[str, float]:
        return {} if self.ece is None else {"ece": self.ece}

    def per_sample(self) -> dict[str, Any]:
        predictions = {} if self.predictions is None else {"predictions": self.predictions}
        return {"correct": self.correct, **predictions, "indices": self.indices, "population": self.population}


def calibration_error(confidence: Any, correct: Any) -> float:
    """The expected calibration error, in percent, from each sample's highest probability and whether it was right."""
    from torchmetrics.functional.classification import binary_calibration_error

    # A sample that is not finite is wrong, and must not look well calibrated for that.
    # torchmetrics would put a confidence of exactly 1 into a sixteenth bin.
    below_one = torch.as_tensor(confidence, dtype=torch.float64).nan_to_num(1).clamp(max=1 - 1e-7)
    return 100 * binary_calibration_error(below_one, torch.as_tensor(correct).long(), n_bins=_CALIBRATION_BINS).item()


@dataclass(frozen=True, kw_only=True)
class Cell:
    outcome_type: ClassVar[type[Outcome]]
    unit: ClassVar[str]
    batch_size: ClassVar[int | None] = None  # None: the evaluation's
    uses_workers: ClassVar[bool] = True
    summed: ClassVar[Collection[str]] = ()  # the results of `step` that are added up, and not kept for each sample

    name: str
    reference: bool = False  # scored for comparison, and left out of the trial's mean
    distort: Callable[[Tensor, int], Tensor] | None = None  # changes an image, given its index, in the loader's workers

    def samples(self, model: Any) -> Any:
        """A map-style dataset."""
        raise NotImplementedError

    def indices(self) -> Sequence[Any]:
        """Those of the samples that are scored, in the order of `outcome`'s values."""
        raise NotImplementedError

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return apply_to_collection(batch, Tensor, Tensor.to, device)

    def inputs(self, batch: Any) -> Any:
        """What `step` is given of a batch on the device. It is made once for all models that share the pass."""
        return batch

    def wrap(self, model: Any, context: EvalContext) -> Any:
        """What `step` is given as its model. It is made once for the pass."""
        return model

    def attacked_inputs(self, model: Any, inputs: Any, context: EvalContext) -> tuple["Cell", Any]:
        """Runs its attack, if it has one. The cell and the inputs that it returns then score what the attack made."""
        return self, inputs

    def step(self, model: Any, inputs: Any, context: EvalContext) -> Mapping[str, Any]:
        """For each name, a tensor or a list with a value for each sample. It runs under `no_grad` and autocast."""
        raise NotImplementedError

    def finish(self, model: Any) -> Mapping[str, Any]:
        """Further values for all of this rank's samples, from work that outlasts a batch."""
        return {}

    def next_pass(self, values: Mapping[str, Any]) -> "Cell | None":
        """A cell that goes on from this one's values, and gives the outcome in its place. None if it is done."""
        return None

    def outcome(self, values: Mapping[str, Any], title: str) -> Outcome:
        """From what `step` gave on all ranks, with NumPy arrays for tensors."""
        raise NotImplementedError

    def sharing_keys(self, model: Any, trial: "Trial") -> tuple[str, str] | None:
        """The first is equal for cells with the same `samples`, and the second for those with the same `inputs` too.

        None for a cell that needs a pass of its own.
        """
        return None

    def identity(self, model: Any) -> Any:
        """All that the outcome depends on, as plain data, but for the weights and what `data_stamp` covers."""
        raise NotImplementedError

    def data_stamp(self) -> Any:
        """Changes whenever one of its files may have. None if `identity` covers the content of its samples."""
        return None

    def read_data_hash(self) -> str:
        """With a `data_stamp`: the outcome's `data`, without running a model."""
        raise NotImplementedError

    def population(self) -> str | None:
        """A digest of all samples of its data, also of those that a limit leaves out."""
        return None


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
