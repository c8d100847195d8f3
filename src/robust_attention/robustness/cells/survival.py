"""Cells for the attacks that stop at an image's first wrong answer: `pgd`, `square` and `cascade`."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robust_attention.robustness.attacks.black_box import SquareSearch
from robust_attention.robustness.attacks.gradient_searches import (
    CHECK,
    CHECK_QUERIES,
    SQUARE,
    are_gradients_hiding,
    images_to_check,
)
from robust_attention.robustness.attacks.pool import CLEAN, Fate, Pool, Search
from robust_attention.robustness.cells.images import ImageCell, ImageOutcome
from robust_attention.robustness.trials import Cell, EvalContext, Trial
from robust_attention.runs import schemas
from robust_attention.runs.folder import read_versioned, unless_damaged, write_versioned

_SECONDS_BETWEEN_SAVES = 10


@dataclass(frozen=True, kw_only=True)
class SurvivalOutcome(ImageOutcome):
    broken: dict[str, int]  # how many images each stage broke
    passes: dict[str, int]  # of one image through the model, forward and backward
    with_gradient: int  # the images whose gradient was followed; `zero_gradients` counts among those

    @property
    def metrics(self) -> dict[str, float]:
        """Top-5 and calibration would depend on where the attack happened to stop."""
        return {"top1": 100 * self.correct.count("1") / self.samples}

    def summary(self) -> dict[str, Any]:
        gradients = {"with_gradient": self.with_gradient} if self.with_gradient else {}
        return super().summary() | gradients | {"broken": self.broken, "passes": self.passes}


class _ResumablePool:
    """One rank's part of a pass. It saves the fates as it goes, and skips the images whose fates were saved."""

    def __init__(self, pool: Pool, folder: Path | None) -> None:
        self._pool = pool
        self._keys: dict[int, str] = {}  # by index. A key has the image's checksum, so an edited image has no fate.
        self._found: dict[str, Fate] = {}
        self._saved: dict[str, Fate] = {}
        self._file = None if folder is None else folder / f"{uuid.uuid4().hex}.json"
        self._saved_at = time.monotonic()
        for file in folder.glob("[!.]*.json") if folder is not None else ():
            content = unless_damaged(partial(read_versioned, file, schemas.StoredFates)) or {"fates": {}}
            self._saved |= {key: Fate(**fate) for key, fate in content["fates"].items()}

    def add(self, images: Tensor, labels: Tensor, indices: list[int], checksums: list[int]) -> None:
        self._keys |= {index: f"{index}:{checksum}" for index, checksum in zip(indices, checksums, strict=True)}
        if rows := [row for row, index in enumerate(indices) if self._keys[index] not in self._saved]:
            self._keep(self._pool.add(images[rows], labels[rows], [indices[row] for row in rows]))

    def fates(self) -> list[Fate]:
        """In the order in which the images were added."""
        self._keep(self._pool.drain())
        known = self._saved | self._found
        return [known[key] for key in self._keys.values()]

    def _keep(self, fates: Iterable[tuple[int, Fate]]) -> None:
        for index, fate in fates:
            self._found[self._keys[index]] = fate
            if self._file is not None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                write_versioned(self._file, {"fates": {key: one._asdict() for key, one in self._found.items()}})
                self._saved_at = time.monotonic()


@dataclass(frozen=True, kw_only=True)
class SurvivalCell(ImageCell):
    """Runs one search on all of its images."""

    outcome_type = SurvivalOutcome

    search: Search
    seed: int
    draws: int = 1  # of a random model, which are averaged

    def sharing_keys(self, model: Any, trial: Trial) -> None:
        return None

    def wrap(self, model: Any, context: EvalContext) -> Any:
        pool = Pool(
            super().wrap(model, context), self.search, context.batch_size, self.seed, context.is_random, self.draws
        )
        return _ResumablePool(pool, context.progress and context.progress / self.name)

    def step(self, model: Any, inputs: Any, context: EvalContext) -> dict[str, Tensor]:
        pool: _ResumablePool = model  # from `wrap`
        images, labels, indices, checksums, oriented = inputs
        with torch.autocast(images.device.type, enabled=False):  # The wrapped model has its own.
            pool.add(images, labels, indices.tolist(), checksums.tolist())
        return {"checksum": checksums, "oriented": oriented}

    def finish(self, model: _ResumablePool) -> dict[str, list[Fate]]:
        fates = model.fates()
        return {"fate": fates} if fates else {}

    def outcome(self, values: Mapping[str, Any], title: str) -> SurvivalOutcome:
        fates: list[Fate] = values["fate"]
        broken = Counter(fate.broken_by for fate in fates)
        flat = [fate.no_gradient for fate in fates if fate.no_gradient is not None]
        return SurvivalOutcome(
            **self.shared_fields(values, (fate.prediction for fate in fates)),
            correct="".join("0" if fate.broken_by else "1" for fate in fates),
            non_finite=sum(fate.prediction < 0 for fate in fates),
            zero_gradients=sum(flat) if flat else None,
            with_gradient=len(flat),
            broken={stage: broken[stage] for stage in (CLEAN, *self.search.stages, *broken) if stage is not None},
            passes={
                "forward": sum(fate.forward_passes for fate in fates),
                "backward": sum(fate.backward_passes for fate in fates),
            },
        )


@dataclass(frozen=True, kw_only=True)
class CascadeCell(SurvivalCell):
    """After its search, it checks some survivors without gradients. If that does better, it goes on to all of them."""

    queries: int  # for each survivor, once the check has found hidden gradients

    def next_pass(self, values: Mapping[str, Any]) -> Cell | None:
        places = images_to_check(values["fate"])
        return self.square(CHECK, CHECK_QUERIES, places, values) if places else None

    def square(self, stage: str, queries: int, places: list[int], values: Mapping[str, Any]) -> "_SquareCell":
        search = SquareSearch(budget=self.search.budget, norm=self.search.norm, queries=queries)
        return _SquareCell(
            name=stage,
            images=self.images,
            search=search,
            seed=self.seed,
            draws=self.draws,
            cascade=self,
            places=places,
            earlier=values,
        )


@dataclass(frozen=True, kw_only=True)
class _SquareCell(SurvivalCell):
    """A later pass of a cascade, over some of its survivors."""

    cascade: CascadeCell
    places: list[int]  # of its images among the cascade's
    earlier: Mapping[str, Any]  # the cascade's values so far

    def indices(self) -> list[int]:
        all_indices = self.cascade.indices()
        return [all_indices[place] for place in self.places]

    def next_pass(self, values: Mapping[str, Any]) -> Cell | None:
        before = [self.earlier["fate"][place] for place in self.places]
        if self.name != CHECK or not are_gradients_hiding(before, values["fate"]):
            return None
        merged = self._merged(values)
        survivors = [place for place, fate in enumerate(merged["fate"]) if fate.broken_by is None]
        return self.cascade.square(SQUARE, self.cascade.queries, survivors, merged) if survivors else None

    def outcome(self, values: Mapping[str, Any], title: str) -> SurvivalOutcome:
        outcome = self.cascade.outcome(self._merged(values), title)
        return replace(outcome, broken=outcome.broken | {one: outcome.broken.get(one, 0) for one in (CHECK, self.name)})

    def _merged(self, values: Mapping[str, Any]) -> dict[str, Any]:
        fates = list(self.earlier["fate"])
        for place, later in zip(self.places, values["fate"], strict=True):
            fates[place] = fates[place]._replace(
                broken_by=self.name if later.broken_by else None,
                prediction=later.prediction,
                forward_passes=fates[place].forward_passes + later.forward_passes,
            )
        return {**self.earlier, "fate": fates}
