"""One model's evaluation: which of its cells are stored, and the records that their outcomes make."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from scipy.stats import binom

from robust_attention.caching import cached_json
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError
from robust_attention.hardware import allowing_tf32, environment, now
from robust_attention.hashing import digest
from robust_attention.models.behaviour import is_random
from robust_attention.models.blocks import describe_attention
from robust_attention.models.cost import model_cost
from robust_attention.models.kernel_choice import choose_kernels
from robust_attention.robustness.attacks.comparison import peers_of, with_warnings, worst_cases
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.trials import Cell, EvalContext, Outcome, Trial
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
from robust_attention.runs.settings import canonical, differences

log = logging.getLogger(__name__)

_CELL_FORMAT = 2  # Cells are a cache. Raise this when a stored outcome would no longer be right.


class Evaluation:
    """Every rank makes the same calls, and rank 0 reads and writes the files."""

    def __init__(self, loaded: LoadedCheckpoint, store: ResultStore, trials: Sequence[Trial]) -> None:
        self.loaded, self.store, self.trials, self.model = loaded, store, trials, loaded.model
        self.is_random = False  # whether the model draws random numbers
        self.cells_scored = self.cells_reused = 0
        self._keys: dict[tuple[int, str], str] = {}  # by a trial's id and a cell's name
        self._finished: dict[str, dict[str, Any]] = {}  # by key: a cell's `outcome`, and the `environment` of that
        self._stamps: dict[str, Any] = {}  # by key: of a cell's files, before it was scored

    def all_recorded(self, dtype: torch.dtype, tf32: bool) -> bool:
        """Whether these weights have each trial's record at that precision, whatever has happened to the data since."""
        records = [one for one in self.store.records() if one["weights"]["hash"] == self.loaded.weights["hash"]]
        unless_given = {"subset": None, "autocast": None, "tf32": None} | _precision_protocol(dtype, tf32)
        return all(
            any(one["suite"] == trial.suite and _has(one["protocol"], unless_given | trial.protocol) for one in records)
            for trial in self.trials
        )

    def all_cached(self, dtype: torch.dtype, tf32: bool) -> bool:
        """Whether it would find nothing left to do at that precision. This runs no model, and writes nothing."""
        self._context = EvalContext(Ranks(torch.device("cpu")), dtype=dtype, tf32=tf32)
        self.is_random = self.store.has_random_model()
        cells = ((self._key(trial, cell), cell) for trial in self.trials for cell in trial.cells)
        return self.all_recorded(dtype, tf32) and all(self._stored_cell(key, cell) for key, cell in cells)

    def start(self, context: EvalContext, *, alone: bool) -> list[tuple[Trial, Cell]]:
        """Puts the model on its device, and returns the cells that are not stored, each once.

        Args:
            alone: whether no other model is waiting to be scored.
        """
        self._context, ranks, loaded = context, context.ranks, self.loaded
        ranks.broadcast(lambda: self.store.require_owner(loaded.run))
        if loaded.identity is not None:
            ranks.broadcast(partial(self.store.add_identity, loaded.identity))
        self.model.to(ranks.device).eval().requires_grad_(False)
        with allowing_tf32(context.tf32):
            choose_kernels(self.model, ranks, context.dtype, training=False, alone=alone)
            for source in dict.fromkeys(trial.source for trial in self.trials if trial.source is not None):
                choose_kernels(source, ranks, context.dtype, training=False, alone=False)
        self._head = loaded.run | {"cost": model_cost(self.model, ranks.device)}
        self._environment = environment(ranks.device)
        self.is_random = any(ranks.all_gather(lambda: is_random(self.model, ranks.device)))
        return [(trial, cell) for trial in self.trials for cell in trial.cells if self._needs_scoring(trial, cell)]

    @property
    def backends(self) -> list[str]:
        return describe_attention(self.model, self._context.ranks.device, self._context.dtype)

    def _needs_scoring(self, trial: Trial, cell: Cell) -> bool:
        ranks = self._context.ranks
        key = self._keys[id(trial), cell.name] = ranks.broadcast(lambda: self._key(trial, cell))
        if key in self._finished or key in self._stamps:  # An earlier trial has the same cell.
            return False
        if self.loaded.reuses_scores and (stored := ranks.broadcast(lambda: self._stored_cell(key, cell))):
            self._finished[key] = stored
            self.cells_reused += 1
            return False
        self._stamps[key] = ranks.broadcast(cell.data_stamp)
        return True

    def _key(self, trial: Trial, cell: Cell) -> str:
        loaded, context = self.loaded, self._context
        key = {
            "format": _CELL_FORMAT,
            "weights": loaded.weights["hash"],
            "code": [loaded.weights.get("edited_code"), loaded.plugin_helpers, loaded.backend],
            "precision": "tf32" if context.tf32 else str(context.dtype),
            "seed": trial.seed if self.is_random else None,
            # A plug-in's cells may have equal identities.
            "plugin": [trial.suite, trial.protocol, cell.name] if "plugin" in trial.protocol else None,
            "cell": cell.identity(self.model),
        }
        return digest(canonical(key), 32)

    def _stored_cell(self, key: str, cell: Cell) -> dict[str, Any] | None:
        """None unless it is whole, and its data has not changed since."""
        stored = self.store.read_cell(key)
        if stored is None:
            return None
        try:
            cell.outcome_type(**stored["outcome"]).summary()
        except (TypeError, KeyError, AttributeError, ZeroDivisionError):
            log.warning("Left out: %s is incomplete, so that cell is scored again.", self.store.cell_file(key))
            return None
        stamp = cell.data_stamp()
        if stamp is not None and _cached_data_hash(stamp, cell.read_data_hash) != stored["outcome"]["data"]:
            return None
        return stored

    def progress_folder(self, trial: Trial, cell: Cell) -> Path | None:
        """Where a cell keeps unfinished work. None if this model's scores are never reused."""
        return self.store.progress_folder(self._keys[id(trial), cell.name]) if self.loaded.reuses_scores else None

    def save_cell(self, trial: Trial, cell: Cell, outcome: Outcome) -> None:
        key = self._keys[id(trial), cell.name]

        def write() -> dict[str, Any]:
            if self._stamps[key] is not None:
                _cached_data_hash(self._stamps[key], lambda: outcome.data)
            scored_in = self._environment | {"attention": self.backends, "time": now()}
            stored: dict[str, Any] = {"outcome": outcome.stored(), "environment": scored_in}
            if outcome.picture is not None:
                name = f"clean/{cell.name}" if cell.reference else f"{trial.suite}/{cell.name.replace('/', '-')}"
                stored["picture"] = self.store.write_picture(f"{name}-{key[:8]}", outcome.picture)
            self.store.write_cell(key, stored)
            return stored

        self._finished[key] = self._context.ranks.broadcast(write)
        self.cells_scored += 1

    def save_record(self, trial: Trial) -> Record:
        """Of a trial whose cells are finished. An attack's record may also bring warnings into those of others."""
        record = self._record(trial)

        def write() -> None:
            with self.store.updating(self._head):
                self.store.add_record(record)
                if "threat" in record["protocol"]:
                    for peer in with_warnings(peers_of(record, self.store.records())):
                        self.store.write_record(peer)

        self._context.ranks.broadcast(write)
        return record

    def save_worst_cases(self, records: list[Record]) -> list[Record]:
        """Returns those records, the earlier ones that they cast doubt on, and the attacks' worst cases."""

        def write() -> list[Record]:
            shown = {_score_key(record): record for record in records}
            if attacks := [record for record in records if "threat" in record["protocol"]]:
                with self.store.updating(self._head):
                    saved = self.store.records()
                    for peers in (peers_of(record, saved) for record in attacks):
                        shown |= {_score_key(one): one for one in peers if one["warnings"] or _score_key(one) in shown}
                        for worst in worst_cases(peers):
                            self.store.write_record(worst)
                            shown[_score_key(worst)] = worst
            return list(shown.values())

        return self._context.ranks.broadcast(write)

    def _record(self, trial: Trial) -> Record:
        finished = {cell.name: self._finished[self._keys[id(trial), cell.name]] for cell in trial.cells}
        outcomes = {cell.name: cell.outcome_type(**finished[cell.name]["outcome"]) for cell in trial.cells}
        counted = {cell.name: outcomes[cell.name] for cell in trial.cells if not cell.reference}
        protocol = trial.protocol | {"data": digest({name: one.data for name, one in counted.items()}, 8)}
        protocol |= _precision_protocol(self._context.dtype, self._context.tf32)
        for outcome in counted.values():
            protocol |= outcome.protocol
        weights = dict(self.loaded.weights)
        if edit := weights.pop("edited_code", None):
            protocol["edited_variant"] = edit
        if self.is_random and trial.seed and "seed" not in protocol:
            protocol["model_seed"] = trial.seed
        weights["chosen_on_scored_split"] = bool(weights.get("chosen_by")) and trial.on_chosen_split
        if weights.get("chosen_by") and trial.chosen_metrics:
            weights["chosen_on_metrics"] = list(trial.chosen_metrics)
        warnings = [text for outcome in outcomes.values() for text in outcome.warnings()]
        if self.is_random:
            warnings.append(_random_warning(trial))
        population = self._context.ranks.broadcast(trial.cells[0].population) if "threat" in protocol else None
        metrics = trial.metrics(outcomes)
        if not metrics:
            raise UserError(f"The suite {trial.suite} gives no metric; return one or more from its outcome's metrics.")
        main = trial.cells[0].outcome_type.main_metric
        declared = declarations(metrics) if "plugin" in protocol else {}
        record = {
            "suite": trial.suite,
            "metrics": metrics,
            "main_metric": main if main in metrics else next(iter(metrics)),
            **({"declared_metrics": declared} if declared else {}),
            "samples": sum(outcome.samples for outcome in counted.values()),
            "protocol": protocol,
            "partial": bool(trial.missing),
            "missing": trial.missing,
            "notes": [*trial.notes, *self.loaded.remarks],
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


def _precision_protocol(dtype: torch.dtype, tf32: bool) -> dict[str, Any]:
    protocol: dict[str, Any] = {} if dtype == torch.float32 else {"autocast": str(dtype).removeprefix("torch.")}
    return protocol | {"tf32": True} if tf32 else protocol


def _has(recorded: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """A record's protocol also has what was found while scoring, which a trial's lacks."""
    return not differences({key: recorded.get(key) for key in wanted}, wanted)


def _cached_data_hash(stamp: Any, compute: Callable[[], str]) -> str:
    """A set is read once until one of its files changes, however many runs have scored it."""
    return cached_json("checksums", stamp, "check the files", lambda: {"data": compute()})["data"]


def _random_warning(trial: Trial) -> str:
    if trial.uses_queries:
        return f"{RANDOM_MODEL}, which {MISLED_QUERIES}, so this score is too high. Use cascade."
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


def _score_key(record: Record) -> tuple[str, str]:
    return record["suite"], protocol_hash(record)
