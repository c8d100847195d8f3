"""Scores the evaluations of one model or several. Cells that read the same images share a pass."""

import logging
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from robust_attention.errors import UserError, explain
from robust_attention.printing import time_left
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.scoring import Request, score_cells
from robust_attention.robustness.trials import Cell, EvalContext, Outcome, Trial
from robust_attention.runs.records import Record
from robust_attention.runs.titles import score_title

log = logging.getLogger(__name__)

# A pass is saved when it ends, so these bound the work that an interruption loses.
_MOST_DISTORTIONS, _MOST_CELLS = 16, 96
_SECONDS_BEFORE_ESTIMATE, _SECONDS_WORTH_AN_ESTIMATE = 15, 30


@dataclass(frozen=True, eq=False)
class _WaitingCell:
    evaluation: Evaluation
    trial: Trial
    cell: Cell
    samples_key: str | None = None  # equal for cells that can share a pass
    inputs_key: str | None = None  # among those, equal for cells whose models get the same pixels

    @property
    def title(self) -> str:
        trial, main = self.trial, self.cell.outcome_type.main_metric
        title = score_title({"suite": trial.suite, "protocol": trial.protocol, "main_metric": main})
        return f"{title}: {self.cell.name}" if len(trial.cells) > 1 else title

    @property
    def request(self) -> Request:
        evaluation = self.evaluation
        progress = evaluation.progress_folder(self.trial, self.cell)
        return Request(self.cell, evaluation.model, self.title, evaluation.is_random, progress)


class Evaluator:
    """`add` each evaluation, and then `finish` each. Cells are saved as they end, so starting again repeats none.

    Every rank makes the same calls.
    """

    def __init__(self, context: EvalContext) -> None:
        self.context = context
        self._waiting: list[_WaitingCell] = []
        self._shares_among_models = True
        self._seconds: dict[str, float] = defaultdict(float)  # by suite, as are the next two
        self._scored: Counter[str] = Counter()
        self._estimated: set[str] = set()

    def run(self, evaluation: Evaluation) -> list[Record]:
        self.add(evaluation)
        return self.finish(evaluation)

    def add(self, evaluation: Evaluation) -> None:
        waiting = []
        for trial, cell in evaluation.start(self.context, alone=not self._waiting):
            keys = None
            if not evaluation.is_random:  # In a shared pass, its draws would depend on the other cells.
                keys = self.context.ranks.broadcast(partial(cell.sharing_keys, evaluation.model, trial))
            waiting.append(_WaitingCell(evaluation, trial, cell, *(keys or ())))
        self._waiting += waiting

    def finish(self, evaluation: Evaluation) -> list[Record]:
        """Its trials' records, then the earlier ones that they cast doubt on, and their worst cases."""
        records = []
        try:
            for trial in evaluation.trials:
                while first := next((one for one in self._waiting if one.trial is trial), None):
                    for scored, outcome in self._score_pass(first):
                        scored.evaluation.save_cell(scored.trial, scored.cell, outcome)
                        self._waiting.remove(scored)
                records.append(evaluation.save_record(trial))
        finally:
            self._waiting = [one for one in self._waiting if one.evaluation is not evaluation]
        return evaluation.save_worst_cases(records)

    def _score_pass(self, first: _WaitingCell) -> list[tuple[_WaitingCell, Outcome]]:
        """Scores a cell, along with those that can share its pass."""
        groups = self._groups_with(first)
        cells, start, suite = [one for group in groups for one in group], time.monotonic(), first.trial.suite
        requests = [[one.request for one in group] for group in groups]
        title = first.title if len(cells) == 1 else f"{first.title} and {len(cells) - 1} more"

        def on_progress(share: float) -> None:
            self._log_expected_time(suite, time.monotonic() - start, share * len(cells))

        try:
            outcomes = score_cells(requests, self.context, title, first.trial.seed, on_progress)
        except Exception as error:
            alone = all(one.evaluation is first.evaluation for one in cells)
            # After any other error, the ranks may be at different places.
            if alone or (self.context.ranks.count > 1 and not isinstance(error, UserError)):
                raise
            log.info("The models are now scored one at a time, since together they failed: %s", explain(error))
            self._shares_among_models = False
            return []
        self._seconds[suite] += time.monotonic() - start
        self._scored[suite] += len(cells)
        for group in groups:
            models = len({one.evaluation for one in group})
            whose = f", for {models} models" if models > 1 else ""
            log.info("Scored %s on %s %s%s.", group[0].title, f"{outcomes[0].samples:,}", first.cell.unit, whose)
        return list(zip(cells, outcomes, strict=True))

    def _groups_with(self, first: _WaitingCell) -> list[list[_WaitingCell]]:
        """The cells of its pass, grouped by their inputs."""
        groups = {first.inputs_key: [first]}
        if first.samples_key is not None:
            for one in self._waiting:
                is_allowed = self._shares_among_models or one.evaluation is first.evaluation
                if one is not first and one.samples_key == first.samples_key and is_allowed:
                    groups.setdefault(one.inputs_key, []).append(one)
        most = min(_MOST_DISTORTIONS, max(1, _MOST_CELLS // max(map(len, groups.values()))))
        return list(groups.values())[:most]

    def _log_expected_time(self, suite: str, seconds: float, cells_done: float) -> None:
        """Says once for each suite how long it will take. The arguments are of the pass that is under way."""
        seconds += self._seconds[suite]
        if suite in self._estimated or seconds < _SECONDS_BEFORE_ESTIMATE:
            return
        waiting = sum(one.trial.suite == suite for one in self._waiting)
        left = time_left(seconds, self._scored[suite] + cells_done, waiting - cells_done)
        if left.total_seconds() >= _SECONDS_WORTH_AN_ESTIMATE:
            self._estimated.add(suite)
            log.info("Expected time: %s needs about %s more, for %s cell(s).", suite, left, f"{waiting:,}")
