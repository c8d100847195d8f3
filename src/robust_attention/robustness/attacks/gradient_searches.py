"""The searches that follow gradients until an image falls: PGD, and the cascade with its check for hidden gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robust_attention.robustness.attacks.pool import Fate, Search, State, first_state
from robust_attention.robustness.attacks.runner import Target, input_gradient, lengths, noise, project

VERSION = 1  # of the cascade, in its protocol. Raise it with any change that can change a score.
CHECK, SQUARE = "check", "square"  # its gradient-free stages: on a few survivors, and then on all
CHECK_QUERIES, _CHECKED_IMAGES = 50, 16


@dataclass(frozen=True, kw_only=True)
class PGDSearch(Search):
    """It visits the same points as `runner.pgd`."""

    steps: int
    step_size: float  # a share of the budget
    random_start: bool

    @property
    def stages(self) -> list[str]:
        return ["pgd"]

    def start(self, target: Target, logits: Tensor) -> State:
        state = first_state(target, noise(target, self.budget) if self.random_start else target.images)
        return state | {"no_gradient": torch.ones_like(target.labels, dtype=torch.bool)}

    def step(self, state: State, logits: Tensor) -> tuple[State, Tensor]:
        gradient = input_gradient(cross_entropy(logits, state["labels"], reduction="sum"), state["inputs"])
        moved = state["inputs"].detach() + self.step_size * self.budget * gradient.sign()
        changes = {
            "inputs": project(moved, state["images"], self.budget),
            "step": state["step"] + 1,
            "no_gradient": state["no_gradient"] & ~gradient.flatten(1).any(1),
        }
        return changes, state["step"] == self.steps


@dataclass(frozen=True, kw_only=True)
class MarginSearch(Search):
    """Lowers the margin to each of the likeliest wrong classes in turn, with a step size that falls from 2 budgets.

    It moves on to the next class early when the gradient says that this one is out of reach.
    """

    targets: int
    steps: int  # for each target, at most
    patience: float = 8  # A class is out of reach if the margin to it is this many times what the gradient promises.

    @property
    def stages(self) -> list[str]:
        return [f"target {rank + 1}" for rank in range(self.targets)]

    def start(self, target: Target, logits: Tensor) -> State:
        ones = torch.ones_like(logits[:, 0])
        return first_state(target, target.images) | {
            "targets": logits.scatter(1, target.labels[:, None], -torch.inf).topk(self.targets).indices,
            "no_gradient": ones.bool(),
            "margin": ones,  # at the step before, as is the next
            "reach": ones,
            "correction": ones,
        }

    def step(self, state: State, logits: Tensor) -> tuple[State, Tensor]:
        images, inputs, stage, step = state["images"], state["inputs"].detach(), state["stage"], state["step"]
        target = state["targets"].gather(1, stage[:, None])
        margin = (logits.gather(1, state["labels"][:, None]) - logits.gather(1, target))[:, 0]
        gradient = input_gradient(-margin.sum(), state["inputs"])
        stride = self.budget * (gradient.sign() if self.norm == "Linf" else gradient / lengths(gradient))

        # How much further the margin could fall within the budget, if the model were linear from here on.
        reach = (gradient * ((images + stride).clamp(0, 1) - inputs)).sum((1, 2, 3))
        # A model that detaches some paths has gradients that are too small. An image's first step shows by how much.
        achieved = ((state["margin"] - margin) / state["reach"]).nan_to_num(1).clamp(min=1)
        correction = torch.where((stage == 0) & (step == 1), achieved, state["correction"])
        is_first_step = (stage == 0) & (step == 0)
        moves_on = ((margin > self.patience * correction * reach) & ~is_first_step) | (step == self.steps)

        size = 2 * (1 - step.view(-1, 1, 1, 1) / self.steps) ** 2
        moved = project(inputs + size * stride, images, self.budget, self.norm)
        changes = {
            "inputs": torch.where(moves_on.view(-1, 1, 1, 1), images, moved),
            "stage": stage + moves_on,
            "step": torch.where(moves_on, 0, step + 1),
            "no_gradient": state["no_gradient"] & ~gradient.flatten(1).any(1),
            "margin": margin,
            "reach": reach,
            "correction": correction,
        }
        return changes, changes["stage"] == self.targets


def images_to_check(fates: Sequence[Fate]) -> list[int]:
    """The places of the survivors whose margins the gradients lowered least."""
    survivors = [place for place, fate in enumerate(fates) if fate.broken_by is None]
    survivors.sort(key=lambda place: _progress(fates[place]))
    return sorted(survivors[:_CHECKED_IMAGES])


def are_gradients_hiding(with_gradients: Sequence[Fate], without: Sequence[Fate]) -> bool:
    """Whether a short gradient-free search broke an image, or got half as far as the gradients on a quarter of them.

    On models with honest gradients it gets about a fifth as far.
    """
    pairs = [(own, other) for own, other in zip(with_gradients, without, strict=True) if _progress(other) > 0]
    close = sum(2 * _progress(other) > _progress(own) for own, other in pairs)
    return any(other.broken_by for _, other in pairs) or 4 * close >= len(without)


def _progress(fate: Fate) -> float:
    return fate.clean_margin - fate.lowest_margin
