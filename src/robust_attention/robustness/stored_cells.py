"""Finds the cells that a run has already scored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from robust_attention.hashing import digest
from robust_attention.robustness.checkpoint import LoadedCheckpoint
from robust_attention.robustness.trials import Cell, Trial
from robust_attention.runs.records import ResultStore
from robust_attention.runs.settings import canonical

log = logging.getLogger(__name__)

# A key's length tells which kind it is. The keys of format version 1 need a look at every file of the data.
_KEY_LENGTH, _OLD_KEY_LENGTH = 32, 24


@dataclass(frozen=True)
class StoredCells:
    loaded: LoadedCheckpoint
    store: ResultStore
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    is_random: bool = False  # whether the model draws random numbers

    def key(self, trial: Trial, cell: Cell) -> str:
        return self._key(trial, cell, cell.identity(self.loaded.model), _KEY_LENGTH)

    def find(self, trial: Trial, cell: Cell, adopt: bool = True) -> dict[str, Any] | None:
        """Its `outcome` and `environment`, if it is stored and its data has not changed since.

        With `adopt`, a cell that is found under an old key gets today's too.
        """
        key = self.key(trial, cell)
        stored = self._read(key, cell)
        is_old = stored is None and bool(self._old_cells)
        if is_old and (identity := cell.old_identity(self.loaded.model, set(self._old_cells.values()))) is not None:
            stored = self._read(self._key(trial, cell, identity, _OLD_KEY_LENGTH), cell)
        if stored is None or _may_lack_gradients(stored) or not cell.has_data_of(stored["outcome"]):
            return None
        if is_old and adopt:
            self.store.write_cell(key, stored)
        return stored

    def cover(self, trials: Sequence[Trial]) -> bool:
        """Whether an evaluation would find nothing left to do. It writes nothing into the run."""
        weights = self.loaded.weights["hash"]
        recorded = {record["suite"] for record in self.store.records() if record["weights"]["hash"] == weights}
        return all(
            trial.suite in recorded and all(self.find(trial, cell, adopt=False) for cell in trial.cells)
            for trial in trials
        )

    def _key(self, trial: Trial, cell: Cell, identity: Any, length: int) -> str:
        weights = self.loaded.weights
        how = [weights["hash"], self.loaded.backend, "tf32" if self.tf32 else str(self.dtype)]
        how += filter(None, [weights.get("edited_code"), self.loaded.plugin_helpers])
        if self.is_random:
            how.append({"seed": trial.seed})
        if "plugin" in trial.protocol:  # A plug-in's cells may have equal identities, so add their names.
            how.append([trial.suite, trial.protocol, cell.name])
        return digest(canonical([*how, identity]), length)

    def _read(self, key: str, cell: Cell) -> dict[str, Any] | None:
        stored = self.store.read_cell(key)
        if stored is not None:
            try:
                cell.outcome_type(**stored["outcome"]).summary()
            except (TypeError, KeyError, AttributeError, ZeroDivisionError):
                log.warning("Left out: %s is incomplete, so that cell is scored again.", self.store.cell_file(key))
                return None
        return stored

    @cached_property
    def _old_cells(self) -> dict[str, str]:
        """The fingerprint of each old cell's data, by its key."""
        found = {key: self.store.read_cell(key) for key in self.store.cell_keys() if len(key) == _OLD_KEY_LENGTH}
        return {key: stored["outcome"].get("population", "") for key, stored in found.items() if stored is not None}


def _may_lack_gradients(stored: dict[str, Any]) -> bool:
    """Before cells stored `gradients_enabled`, a caller's `inference_mode` could switch an attack's gradients off."""
    outcome = stored["outcome"]
    samples = len(outcome.get("correct") or outcome.get("correct_pixels") or ())
    return "gradients_enabled" not in stored and outcome.get("zero_gradients") == samples
