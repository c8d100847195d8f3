"""Runs trials on a model, and turns their outcomes into records."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from scipy.stats import binom

from robust_attention.errors import UserError
from robust_attention.hardware import allowing_tf32, environment, now
from robust_attention.hashing import digest
from robust_attention.models import Model
from robust_attention.models.behaviour import is_random
from robust_attention.models.blocks import describe_attention
from robust_attention.models.cost import model_cost
from robust_attention.models.kernel_choice import choose_kernels
from robust_attention.robustness.attacks.comparison import peers_of, with_warnings, worst_cases
from robust_attention.robustness.cell_queue import CellQueue, QueuedCell, sharing_keys
from robust_attention.robustness.checkpoint import LoadedCheckpoint
from robust_attention.robustness.stored_cells import StoredCells
from robust_attention.robustness.trials import Cell, ClassificationOutcome, EvalContext, Outcome, Trial
from robust_attention.runs.metrics import declarations
from robust_attention.runs.records import (
    AT_CHANCE,
    MISLED_QUERIES,
    RANDOM_MODEL,
    Record,
    ResultStore,
    protocol_hash,
    with_meaningful_metrics,
)
from robust_attention.runs.titles import score_title

log = logging.getLogger(__name__)


class Evaluator:
    """Scores one model. Cells are saved as they end, so starting again repeats none. Every rank takes part.

    Args:
        queue: one that is shared with other models' evaluators, so that their cells can share a pass.
    """

    def __init__(
        self, loaded: LoadedCheckpoint, store: ResultStore, context: EvalContext, queue: CellQueue | None = None
    ) -> None:
        self._loaded, self._store, self._context, self._ranks = loaded, store, context, context.ranks
        self._queue = queue or CellQueue(context)
        device = context.ranks.device
        self._ranks.broadcast(lambda: store.require_owner(loaded.run))
        if loaded.identity is not None:
            self._ranks.broadcast(partial(store.add_identity, loaded.identity))
        self._model = loaded.model.to(device).eval().requires_grad_(False)
        self._choose_kernels(self._model, alone=self._queue.is_empty)
        self._head = loaded.run | {"cost": model_cost(self._model, device)}
        self._environment = environment(device)
        self.cells_scored = self.cells_reused = 0
        self._is_random = any(self._ranks.all_gather(lambda: is_random(self._model, device)))
        self._stored = StoredCells(loaded, store, context.dtype, context.tf32, self._is_random)
        self._planned: list[tuple[Trial, list[str]]] = []  # each with its cells' keys
        self._queued: dict[str, QueuedCell] = {}
        self._finished: dict[str, dict[str, Any]] = {}  # a cell's `outcome`, and the `environment` that scored it

    @property
    def backends(self) -> list[str]:
        return describe_attention(self._model, self._ranks.device, self._context.dtype)

    def run(self, trials: Sequence[Trial]) -> list[Record]:
        self.plan(trials)
        return self.finish()

    def plan(self, trials: Sequence[Trial]) -> None:
        """Finds the stored cells, and queues the others."""
        for source in dict.fromkeys(trial.source for trial in trials if trial.source is not None):
            self._choose_kernels(source, alone=False)
        self._planned = [(trial, [self._plan(trial, cell) for cell in trial.cells]) for trial in trials]
        for queued in self._queued.values():
            self._queue.add(queued)

    def finish(self) -> list[Record]:
        """The planned trials' records, then the earlier ones that they cast doubt on, and their worst cases."""
        records = []
        try:
            for trial, keys in self._planned:
                for key in keys:
                    if key not in self._finished:
                        self._queue.score(self._queued[key])
                finished = {cell.name: self._finished[key] for cell, key in zip(trial.cells, keys, strict=True)}
                records.append(self._record(trial, finished))
                self._ranks.broadcast(partial(self._save, records[-1]))
        finally:
            self._queue.remove_model(self._model)
            self._queued.clear()
        return self._ranks.broadcast(lambda: self._compare_attacks(records))

    def _choose_kernels(self, model: Model, *, alone: bool) -> None:
        with allowing_tf32(self._context.tf32):
            choose_kernels(model, self._ranks, self._context.dtype, training=False, alone=alone)

    def _plan(self, trial: Trial, cell: Cell) -> str:
        """Returns the cell's key."""
        key, saved = self._ranks.broadcast(lambda: (self._stored.key(trial, cell), self._stored.find(trial, cell)))
        if key in self._finished or key in self._queued:
            return key
        if saved is not None and self._loaded.reuses_scores:
            self._finished[key] = saved
            self.cells_reused += 1
            return key
        main = cell.outcome_type.main_metric
        title = score_title({"suite": trial.suite, "protocol": trial.protocol, "main_metric": main})
        if len(trial.cells) > 1:
            title += f": {cell.name}"
        remember = self._ranks.together(lambda: None if self._ranks.index else cell.watch_data())
        save = partial(self._save_cell, trial, cell, key, remember)
        sharing = self._ranks.broadcast(lambda: sharing_keys(trial, cell, self._model))
        if self._is_random:  # In a shared pass, its draws would depend on the other cells.
            sharing = None, None
        self._queued[key] = QueuedCell(cell, self._model, trial.suite, title, save, trial.seed, *sharing)
        return key

    def _save_cell(
        self, trial: Trial, cell: Cell, key: str, remember: Callable[[Outcome], None] | None, outcome: Outcome
    ) -> None:
        if remember is not None:
            remember(outcome)
        scored_in = self._environment | {"attention": self.backends, "time": now()}
        fresh: dict[str, Any] = {"outcome": outcome.stored(), "environment": scored_in, "gradients_enabled": True}
        if (picture := outcome.picture) is not None:
            name = f"{trial.suite}/{cell.name.replace('/', '-')}" if not cell.reference else f"clean/{cell.name}"
            fresh["picture"] = self._ranks.broadcast(lambda: self._store.write_picture(f"{name}-{key[:8]}", picture))
        self._ranks.broadcast(lambda: self._store.write_cell(key, fresh))
        self._finished[key] = fresh
        self.cells_scored += 1

    def _record(self, trial: Trial, finished: dict[str, dict[str, Any]]) -> Record:
        outcomes = {cell.name: cell.outcome_type(**finished[cell.name]["outcome"]) for cell in trial.cells}
        counted = {cell.name: outcomes[cell.name] for cell in trial.cells if not cell.reference}
        protocol = trial.protocol | {"data": digest({name: one.data for name, one in counted.items()}, 8)}
        if self._context.dtype != torch.float32:
            protocol["autocast"] = str(self._context.dtype).removeprefix("torch.")
        if self._context.tf32:
            protocol["tf32"] = True
        for outcome in counted.values():
            protocol |= outcome.protocol
        weights = dict(self._loaded.weights)
        if edit := weights.pop("edited_code", None):
            protocol["edited_variant"] = edit
        if self._is_random and trial.seed and "seed" not in protocol:
            protocol["model_seed"] = trial.seed
        weights["chosen_on_scored_split"] = bool(weights.get("chosen_by")) and trial.on_chosen_split
        if weights.get("chosen_by") and trial.chosen_metrics:
            weights["chosen_on_metrics"] = list(trial.chosen_metrics)
        warnings = [text for outcome in outcomes.values() for text in outcome.warnings()]
        if self._is_random:
            warnings.append(_random_warning(trial))
        population = self._ranks.broadcast(trial.cells[0].population) if "threat" in protocol else None
        metrics = trial.metrics(outcomes)
        if not metrics:
            raise UserError(f"The suite {trial.suite} gives no metric; return one or more from its outcome's metrics.")
        main, declared = trial.cells[0].outcome_type.main_metric, declarations(list(metrics))
        record = {
            "suite": trial.suite,
            "metrics": metrics,
            "main_metric": main if main in metrics else next(iter(metrics)),
            **({"declared_metrics": declared} if declared else {}),
            "samples": sum(outcome.samples for outcome in counted.values()),
            "protocol": protocol,
            "partial": bool(trial.missing),
            "missing": trial.missing,
            "notes": [*trial.notes, *self._loaded.remarks, *_calibration_notes(counted.values(), metrics)],
            "warnings": [*trial.warnings, *dict.fromkeys(warnings), *_chance_warnings(trial, outcomes)],
            **({"class_guess": trial.class_guess} if trial.class_guess else {}),
            **({"population": population} if population else {}),
            "weights": weights,
            "cells": {
                name: outcome.summary()
                | ({} if name in counted else {"reference": True})
                | ({"picture": finished[name]["picture"]} if "picture" in finished[name] else {})
                for name, outcome in outcomes.items()
            },
            **trial.details(outcomes),
            "per_sample": {name: outcome.per_sample() for name, outcome in outcomes.items()},
            "requested": now(),
            "environment": max((finished[name]["environment"] for name in counted), key=lambda one: one["time"]),
        }
        return with_meaningful_metrics(cast(Record, record))

    def _save(self, record: Record) -> None:
        with self._store.updating(self._head):
            self._store.add_record(record)
            if "threat" in record["protocol"]:
                for peer in with_warnings(peers_of(record, self._store.records())):
                    self._store.write_record(peer)

    def _compare_attacks(self, records: list[Record]) -> list[Record]:
        shown = {_key(record): record for record in records}
        attacks = [record for record in records if "threat" in record["protocol"]]
        if attacks:
            with self._store.updating(self._head):
                saved = self._store.records()
                for peers in (peers_of(record, saved) for record in attacks):
                    shown |= {_key(peer): peer for peer in peers if peer["warnings"] or _key(peer) in shown}
                    for worst in worst_cases(peers):
                        self._store.write_record(worst)
                        shown[_key(worst)] = worst
        return list(shown.values())


def _calibration_notes(outcomes: Iterable[Outcome], metrics: dict[str, float]) -> list[str]:
    is_accuracy = "top1" in metrics and "clean_top1" not in metrics  # An attack on text has no ECE.
    if is_accuracy and "ece" not in metrics and all(isinstance(one, ClassificationOutcome) for one in outcomes):
        return ["Cells that an earlier release stored have no ECE; delete the run's cells/ to score them again."]
    return []


def _random_warning(trial: Trial) -> str:
    if trial.uses_queries:
        return f"{RANDOM_MODEL}, which {MISLED_QUERIES}, so this score is too high. Use pgd, or a transfer attack."
    return f"{RANDOM_MODEL}, so this score is one draw. The seed, the batch size and the devices decide which."


def _chance_warnings(trial: Trial, outcomes: dict[str, Outcome]) -> list[str]:
    """A guess at the classes' order is probably wrong if even the least disturbed samples score at chance."""
    found = [(one.metrics.get("clean_top1", one.metrics.get("top1")), one.samples) for one in outcomes.values()]
    scores = [(top1, samples) for top1, samples in found if top1 is not None]
    if trial.class_guess is None or not scores:
        return []
    top1, samples = max(scores)
    # A wrong order may still leave a few classes in their place.
    chance = min(1 / trial.protocol["classes"] + 0.01, 1)
    if round(top1 / 100 * samples) > binom.ppf(0.999, samples, chance):
        return []
    text = f"Top-1 is {top1:.2f}, {AT_CHANCE}, so the guessed order of the labels is probably wrong. {trial.guess_fix}"
    log.warning("%s", text)
    return [text]


def _key(record: Record) -> tuple[str, str]:
    return record["suite"], protocol_hash(record)
