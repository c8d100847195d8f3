"""Runs trials on a model, and turns their outcomes into records."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch

from robust_attention.hashing import digest
from robust_attention.models.blocks import describe_attention
from robust_attention.provenance import environment
from robust_attention.robustness.candidate import Candidate
from robust_attention.robustness.cost import model_cost
from robust_attention.robustness.hidden_gradients import cross_examine
from robust_attention.robustness.records import Record, ScoreBook, protocol_hash
from robust_attention.robustness.scoring import Scorer
from robust_attention.robustness.titles import score_title
from robust_attention.robustness.trials import Cell, Outcome, Trial
from robust_attention.settings import canonical

log = logging.getLogger(__name__)


class Evaluation:
    """Each cell is saved as it ends, so starting again repeats none. Every rank takes part."""

    def __init__(self, candidate: Candidate, book: ScoreBook, scorer: Scorer, *, on_chosen_split: bool) -> None:
        """`on_chosen_split`: whether this validation split is the one that the run validated on."""
        self._candidate, self._book, self._scorer = candidate, book, scorer
        self._on_chosen_split = on_chosen_split
        self._ranks = scorer.ranks
        self._ranks.on_first(lambda: book.require_owner(candidate.run))
        self._model = candidate.model.to(scorer.ranks.device).eval().requires_grad_(False)
        self._head = candidate.run | {"cost": model_cost(self._model)}
        self._environment = environment(scorer.ranks.device)
        self.cells_scored = self.cells_reused = 0
        self._seen: set[str] = set()

    def describe(self) -> list[str]:
        return describe_attention(self._model, self._ranks.device, self._scorer.dtype)

    def run(self, trials: Sequence[Trial]) -> list[Record]:
        """The trials' records, and those derived from them."""
        records = []
        for trial in trials:
            record = self._record(trial, {cell.name: self._outcome(trial, cell) for cell in trial.cells})
            self._ranks.on_first(lambda: self._save(record))  # noqa: B023  (called at once)
            records.append(record)
        return self._ranks.on_first(lambda: self._as_saved(records))

    def _outcome(self, trial: Trial, cell: Cell) -> Outcome:
        images = cell.images()

        def look_up() -> tuple[str, Outcome | None]:
            model = [self._candidate.weights["hash"], self._model.classes, asdict(self._model.preprocessing)]
            key = digest(canonical([model, images.stamp(), cell.subset, cell.options, str(self._scorer.dtype)]), 24)
            return key, self._book.read_cell(key)

        key, outcome = self._ranks.on_first(look_up)
        self.cells_reused += outcome is not None and key not in self._seen
        self._seen.add(key)
        if outcome is not None:
            return outcome
        title = score_title(trial.suite, trial.protocol) + f": {cell.name}" * (len(trial.cells) > 1)
        fresh = self._scorer.score(self._model, cell, images, title)
        self._ranks.on_first(lambda: self._book.write_cell(key, fresh))
        self.cells_scored += 1
        log.info("Scored %s on %s images.", title, f"{fresh.samples:,}")
        return fresh

    def _record(self, trial: Trial, outcomes: dict[str, Outcome]) -> Record:
        counted = {cell.name: outcomes[cell.name] for cell in trial.cells if not cell.reference}
        protocol = trial.protocol | {"data": digest({name: one.data for name, one in counted.items()}, 8)}
        if self._scorer.dtype != torch.float32:
            protocol["autocast"] = str(self._scorer.dtype).removeprefix("torch.")
        weights = self._candidate.weights
        chosen_here = bool(weights.get("chosen_by")) and trial.on_validation and self._on_chosen_split
        broken = sum(outcome.non_finite for outcome in outcomes.values())
        return {
            "suite": trial.suite,
            "metrics": trial.metrics(outcomes),
            "samples": sum(outcome.samples for outcome in counted.values()),
            "protocol": protocol,
            "partial": bool(trial.missing),
            "missing": trial.missing,
            "notes": trial.notes,
            "warnings": [f"The logits of {broken:,} images were not finite; they count as wrong."] * bool(broken),
            "weights": weights | {"chosen_on_scored_split": chosen_here},
            "cells": {cell.name: _cell_summary(cell, outcomes[cell.name]) for cell in trial.cells},
            "per_sample": {name: _per_sample(outcome) for name, outcome in outcomes.items()},
            "created": datetime.now(UTC).isoformat(timespec="microseconds"),
            "environment": self._environment,
        }

    def _save(self, record: Record) -> None:
        with self._book.updating(self._head):
            self._book.write_record(record)
            if "threat" in record["protocol"]:
                for changed in cross_examine(record, self._book.records()):
                    self._book.write_record(changed)

    def _as_saved(self, records: list[Record]) -> list[Record]:
        """Later attacks add warnings to earlier ones, and a worst case over them."""
        wanted = {(record["suite"], protocol_hash(record)) for record in records}
        started = min(record["created"] for record in records)
        own = [one for one in self._book.records() if _same_weights(one["weights"], self._candidate.weights)]
        worst = {
            one["protocol"]["eps"]: one for one in own if one["suite"] == "worst_case" and one["created"] >= started
        }
        return [one for one in own if (one["suite"], protocol_hash(one)) in wanted] + list(worst.values())


def _same_weights(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return all(a.get(key) == b.get(key) for key in ("hash", "chosen_by"))


def _cell_summary(cell: Cell, outcome: Outcome) -> dict[str, Any]:
    summary: dict[str, Any] = {"samples": outcome.samples} | ({} if cell.keep_confidence else outcome.accuracy)
    if outcome.zero_gradients is not None:
        summary["zero_gradients"] = outcome.zero_gradients
    return summary | ({"reference": True} if cell.reference else {})


def _per_sample(outcome: Outcome) -> dict[str, Any]:
    found = {"correct": outcome.correct} if outcome.confidence is None else {"confidence": outcome.confidence}
    return {**found, "indices": outcome.indices, "population": outcome.population}
