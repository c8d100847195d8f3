"""Attacks images until they fall, and gives each one's place in the batch to the next image.

A `Search` is the mathematics of such an attack, and a `Pool` runs it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from robust_attention.robustness.attacks.runner import Target, image_generators, margins, require_within_budget

# Tensors with one row for each image. A search's state has `images`, `labels`, the `inputs` to try next, and the
# number of the `stage` that made them. One that uses gradients also has `no_gradient`, true until it has had one.
State = dict[str, Tensor]

_STANDARD_ERRORS = 4
CLEAN = "clean"  # the stage of an image that the model gets wrong with no attack


@dataclass(frozen=True, kw_only=True)
class Search:
    """The images of one batch may be at different steps, so every counter is a tensor in the state."""

    uses_gradients: ClassVar[bool] = True

    budget: float
    norm: str = "Linf"

    @property
    def stages(self) -> list[str]:
        raise NotImplementedError

    def start(self, target: Target, logits: Tensor) -> State:
        """For images that the model gets right. `logits` are those of the clean images."""
        raise NotImplementedError

    def step(self, state: State, logits: Tensor) -> tuple[State, Tensor]:
        """From the logits of `state["inputs"]`: what changes in the state, and which images it has finished with."""
        raise NotImplementedError


def first_state(target: Target, inputs: Tensor) -> State:
    """With `stage` and `step` at 0."""
    zeros = torch.zeros_like(target.labels)
    return {"images": target.images, "labels": target.labels, "inputs": inputs, "stage": zeros, "step": zeros}


def take(state: State, rows: Tensor | slice) -> State:
    return {name: values[rows] for name, values in state.items()}


class Fate(NamedTuple):
    """What an attack found of one image."""

    broken_by: str | None  # the stage; None if it survived
    prediction: int  # where it fell, or else its label; -1 if the logits were not finite
    no_gradient: bool | None  # None if no step was taken along a gradient
    clean_margin: float
    lowest_margin: float
    forward_passes: int
    backward_passes: int


class Pool:
    """`add` batches, and `drain` it at the end. Both yield each image's index and fate as it becomes known.

    It holds less than two batches. An image survives only if the model is right when it is clean and at every step.

    Args:
        is_random: whether the model draws random numbers. An image then falls only if a fresh draw is wrong too.
        draws: of a random model, whose logits and gradients are averaged.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        search: Search,
        batch_size: int,
        seed: int,
        is_random: bool = False,
        draws: int = 1,
    ) -> None:
        self._model, self._search, self._seed, self._is_random = model, search, seed, is_random
        self._draws = draws if is_random else 1
        self._batch_size = max(1, batch_size // self._draws)  # Each draw keeps its activations for the backward pass.
        self._state: State = {}

    def add(self, images: Tensor, labels: Tensor, indices: Sequence[int]) -> Iterator[tuple[int, Fate]]:
        with torch.no_grad():
            logits = self._model(images)
        wrong, margin = _predictions(logits) != labels, self._clean_margin(images, labels, logits)
        verdicts = zip(indices, wrong.tolist(), _predictions(logits).tolist(), strict=True)
        fates = {
            index: Fate(CLEAN, answer, None, 0, 0, self._draws, 0) for index, is_wrong, answer in verdicts if is_wrong
        }
        if standing := [index for index in indices if index not in fates]:
            right = ~wrong
            target = Target(
                self._model, images[right], labels[right], image_generators(self._seed, standing, images.device)
            )
            new = self._search.start(target, logits[right]) | {
                "index": labels.new_tensor(standing),
                "clean_margin": margin[right],
                "lowest_margin": margin[right],
                "tries": torch.zeros_like(target.labels),
                "confirmations": torch.zeros_like(target.labels),
            }
            self._state = _join(self._state, new)
        yield from fates.items()
        while self._count >= self._batch_size:
            yield from self._advance().items()

    @torch.no_grad()
    def _clean_margin(self, images: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        """With several draws, the lowest that their mean would reach by chance, so that noise is not progress."""
        further = (self._model(images) for _ in range(self._draws - 1))
        drawn = torch.stack([margins(one, labels).nan_to_num(0) for one in (logits, *further)])
        if self._draws == 1:
            return drawn[0]
        return drawn.mean(0) - _STANDARD_ERRORS * drawn.std(0) / self._draws**0.5

    def drain(self) -> Iterator[tuple[int, Fate]]:
        while self._count:
            yield from self._advance().items()

    @property
    def _count(self) -> int:
        return len(self._state.get("index", ()))

    def _advance(self) -> dict[int, Fate]:
        """Takes steps with the first batch of images, until some leave it."""
        batch, waiting = (take(self._state, rows) for rows in (slice(self._batch_size), slice(self._batch_size, None)))
        while True:
            with torch.set_grad_enabled(self._search.uses_gradients):
                tried = batch | {"inputs": batch["inputs"].detach().requires_grad_(self._search.uses_gradients)}
                logits = torch.stack([self._model(tried["inputs"]) for _ in range(self._draws)]).mean(0)
                changes, finished = self._search.step(tried, logits)
            logits = logits.detach()
            batch = tried | {name: values.detach() for name, values in changes.items()}
            batch["tries"] = batch["tries"] + 1
            batch["lowest_margin"] = batch["lowest_margin"].fmin(margins(logits, batch["labels"]).nan_to_num(0))
            fallen = _predictions(logits) != batch["labels"]
            if self._is_random:
                batch["confirmations"] = batch["confirmations"] + fallen
                fallen = self._confirmed(tried, fallen)
            leaving = fallen | finished
            if leaving.any():
                break
        rows = leaving.nonzero()[:, 0]
        require_within_budget(tried["inputs"][rows], tried["images"][rows], self._search.budget, self._search.norm)
        self._state = _join(take(batch, (~leaving).nonzero()[:, 0]), waiting)
        return self._fates(
            batch | {"stage": tried["stage"], "fallen": fallen, "prediction": _predictions(logits)}, rows
        )

    @torch.no_grad()
    def _confirmed(self, tried: State, fallen: Tensor) -> Tensor:
        rows = fallen.nonzero()[:, 0]
        if not len(rows):
            return fallen
        return fallen.index_copy(0, rows, _predictions(self._model(tried["inputs"][rows])) != tried["labels"][rows])

    def _fates(self, batch: State, rows: Tensor) -> dict[int, Fate]:
        columns = {name: values[rows].tolist() for name, values in batch.items() if values.ndim == 1}
        fates, uses_gradients = {}, self._search.uses_gradients
        for values in zip(*columns.values(), strict=True):
            image = dict(zip(columns, values, strict=True))
            passes, took_a_step = image["tries"] * self._draws, uses_gradients and image["tries"] > 1
            fates[image["index"]] = Fate(
                broken_by=self._search.stages[image["stage"]] if image["fallen"] else None,
                prediction=image["prediction"] if image["fallen"] else image["labels"],
                no_gradient=image["no_gradient"] if took_a_step else None,
                clean_margin=image["clean_margin"],
                lowest_margin=image["lowest_margin"],
                forward_passes=self._draws + passes + image["confirmations"],
                backward_passes=passes if uses_gradients else 0,
            )
        return fates


def _predictions(logits: Tensor) -> Tensor:
    return logits.argmax(1).where(logits.isfinite().all(1), -1)


def _join(first: State, second: State) -> State:
    if not first or not len(first["index"]):
        return second
    return {name: torch.cat([values, second[name]]) for name, values in first.items()}
