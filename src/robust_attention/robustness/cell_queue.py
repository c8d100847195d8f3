"""The cells that an evaluation has yet to score, and which of them share a pass."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from robust_attention.errors import UserError, explain
from robust_attention.hardware import allowing_tf32
from robust_attention.hashing import digest
from robust_attention.printing import time_left
from robust_attention.robustness.passes import PixelCell, Request, score_together
from robust_attention.robustness.trials import Cell, EvalContext, Outcome, Trial
from robust_attention.runs.settings import canonical

log = logging.getLogger(__name__)

# A pass is saved when it ends, so these bound the work that an interruption loses.
_MOST_DISTORTIONS, _MOST_CELLS = 16, 96
_SECONDS_BEFORE_ESTIMATE, _SECONDS_WORTH_AN_ESTIMATE = 15, 30


@dataclass(frozen=True, eq=False)
class QueuedCell:
    cell: Cell
    model: Any
    suite: str
    title: str
    save: Callable[[Outcome], None]
    seed: int  # of what the model draws
    samples_key: str | None  # equal for cells that can share a pass
    inputs_key: str | None  # among those, equal for cells whose models get the same pixels


def sharing_keys(trial: Trial, cell: Cell, model: Any) -> tuple[str | None, str | None]:
    """A cell's `samples_key` and `inputs_key`."""
    if not isinstance(cell, PixelCell) or cell.attack is not None:
        return None, None
    inputs: list[Any] | None = None if cell.distort is None and cell.distort_batch is None else [cell.options]
    samples = [cell.samples_identity(model), trial.suite]
    if "plugin" in trial.protocol:
        # A plug-in's options may leave out something that it takes from the model, so its pixels are compared too.
        inputs = [cell.options, trial.protocol, cell.name, cell.first_inputs(model)]
        if getattr(cell, "crop", None) is not None:
            samples.append(inputs)
    return digest(canonical(samples)), digest(canonical(inputs))


class CellQueue:
    """Holds the cells of one model, or of several. Every rank makes the same calls."""

    def __init__(self, context: EvalContext) -> None:
        self._context = context
        self._waiting: list[QueuedCell] = []
        self._shares_among_models = True
        self._seconds: dict[str, float] = defaultdict(float)  # by suite, as are the next two
        self._scored: Counter[str] = Counter()
        self._estimated: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def add(self, queued: QueuedCell) -> None:
        self._waiting.append(queued)

    def remove_model(self, model: Any) -> None:
        self._waiting = [one for one in self._waiting if one.model is not model]

    def score(self, first: QueuedCell) -> None:
        """Scores and saves a cell, along with those that can share its pass."""
        groups = self._pass_of(first)
        try:
            self._score(groups)
        except Exception as error:
            alone = all(one.model is first.model for group in groups for one in group)
            # After any other error, the ranks may be at different places.
            if alone or (self._context.ranks.count > 1 and not isinstance(error, UserError)):
                raise
            log.info("The models are now scored one at a time, since together they failed: %s", explain(error))
            self._shares_among_models = False
        if first in self._waiting:
            self.score(first)

    def _pass_of(self, first: QueuedCell) -> list[list[QueuedCell]]:
        """Groups of cells with the same inputs."""
        groups = {first.inputs_key: [first]}
        if first.samples_key is not None:
            for one in self._waiting:
                is_allowed = self._shares_among_models or one.model is first.model
                if one is not first and one.samples_key == first.samples_key and is_allowed:
                    groups.setdefault(one.inputs_key, []).append(one)
        most = min(_MOST_DISTORTIONS, max(1, _MOST_CELLS // max(map(len, groups.values()))))
        return list(groups.values())[:most]

    def _score(self, groups: list[list[QueuedCell]]) -> None:
        cells, start = [one for group in groups for one in group], time.monotonic()
        first = cells[0]
        title = first.title if len(cells) == 1 else f"{first.title} and {len(cells) - 1} more"

        def on_progress(share: float) -> None:
            self._estimate(first.suite, time.monotonic() - start, share * len(cells))

        context = replace(self._context, seed=first.seed, on_progress=on_progress)
        try:
            with allowing_tf32(context.tf32):
                if len(cells) == 1:
                    outcomes = [first.cell.score(first.model, context, title)]
                else:
                    requests = [
                        [Request(cast(PixelCell, one.cell), one.model, one.title) for one in group] for group in groups
                    ]
                    outcomes = score_together(requests, context, title)
        except torch.OutOfMemoryError as error:
            size = context.batch_size
            fix = f"run eval with batch_size={size // 2}" if size > 1 else "run eval with trainer.precision=bf16-mixed"
            raise UserError(
                f"The device ran out of memory in {title}; {fix}. The weights and the finished cells are kept."
            ) from error
        self._seconds[first.suite] += time.monotonic() - start
        for one, outcome in zip(cells, outcomes, strict=True):
            one.save(outcome)
            self._waiting.remove(one)
            self._scored[one.suite] += 1
        for group in groups:
            models = len({id(one.model) for one in group})
            whose = f", for {models} models" if models > 1 else ""
            log.info("Scored %s on %s %s%s.", group[0].title, f"{outcomes[0].samples:,}", first.cell.unit, whose)

    def _estimate(self, suite: str, seconds: float, cells_done: float) -> None:
        """Says once for each suite how long it will take. The arguments are of the pass that is under way."""
        seconds += self._seconds[suite]
        if suite in self._estimated or seconds < _SECONDS_BEFORE_ESTIMATE:
            return
        waiting = sum(one.suite == suite for one in self._waiting)
        left = time_left(seconds, self._scored[suite] + cells_done, waiting - cells_done)
        if left.total_seconds() >= _SECONDS_WORTH_AN_ESTIMATE:
            self._estimated.add(suite)
            log.info("Expected time: %s needs about %s more, for %s cell(s).", suite, left, f"{waiting:,}")
