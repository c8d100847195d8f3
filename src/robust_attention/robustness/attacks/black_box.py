"""Attacks that need no gradients: SPSA and Square."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from robust_attention.robustness.attacks.pool import Search, State, first_state, take
from robust_attention.robustness.attacks.runner import Target, lengths, margins, project


def spsa(target: Target, eps: float, *, steps: int, probes: int, probe_size: float, lr: float) -> Tensor:
    """Uesato et al., arXiv:1802.05666: Adam on a gradient that is estimated from the logits alone.

    Each probe is two queries. An image is left alone once the model is fooled.
    """
    inputs, found = target.images.clone(), target.images.clone()
    optimiser = torch.optim.Adam([inputs], lr=lr)
    standing = (target.margin(inputs) >= 0).nonzero()[:, 0]
    for _ in range(steps):
        if not len(standing):
            break
        part = target.part(standing)
        inputs.grad = torch.zeros_like(inputs)
        inputs.grad[standing] = _estimate_gradient(part, inputs[standing], probes, probe_size)
        optimiser.step()
        inputs.copy_(target.project(inputs, eps))
        found[standing] = inputs[standing]
        standing = standing[part.margin(inputs[standing]) >= 0]
    return found


def _estimate_gradient(target: Target, inputs: Tensor, probes: int, probe_size: float) -> Tensor:
    total = torch.zeros_like(inputs)
    for _ in range(probes):
        direction = torch.where(target.uniform() < 0.5, -1.0, 1.0)
        ahead, behind = (target.margin(inputs + sign * probe_size * direction) for sign in (1, -1))
        total += (ahead - behind).nan_to_num(0, 0, 0).view(-1, 1, 1, 1) * direction
    return total / (2 * probe_size * probes)


# The square's area halves after these many of 10,000 queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_L2_STEP = 0.3  # a share of the budget


@dataclass(frozen=True, kw_only=True)
class SquareSearch(Search):
    """The L∞ Square Attack (Andriushchenko et al., arXiv:1912.00049): a random search that needs only logits.

    In L2 it is a plainer search than the paper's. It adds each square to the change, and scales that to the budget.
    """

    uses_gradients = False

    queries: int
    first_share: float = 0.8  # of the image, covered by the first squares
    bounds: tuple[float, float] = (0.0, 1.0)

    @property
    def stages(self) -> list[str]:
        return ["square"]

    def start(self, target: Target, logits: Tensor) -> State:
        _, channels, height, width = target.images.shape
        size = self.budget if self.norm == "Linf" else self.budget / (channels * height * width) ** 0.5
        stripes = torch.where(target.uniform(channels, 1, width) < 0.5, -size, size)
        inputs = self._project(target.images + stripes, target.images)
        return first_state(target, inputs) | {
            "best": inputs,
            "best_margin": torch.full_like(logits[:, 0], torch.inf),
            "draws": target.uniform(self.queries, 2 + channels),  # of each query: a square's place, and its signs
        }

    def step(self, state: State, logits: Tensor) -> tuple[State, Tensor]:
        margin = margins(logits, state["labels"])
        best = torch.where((margin < state["best_margin"]).view(-1, 1, 1, 1), state["inputs"], state["best"])
        step = state["step"] + 1
        draws = state["draws"][torch.arange(len(step), device=step.device), step.clamp(max=self.queries - 1)]
        inputs = self._repaint(state["images"], best, step, draws)
        changes = {"inputs": inputs, "best": best, "best_margin": state["best_margin"].fmin(margin), "step": step}
        return changes, step == self.queries

    def _repaint(self, images: Tensor, best: Tensor, step: Tensor, draws: Tensor) -> Tensor:
        """Moves one square of each image to the edge of the budget, with one sign for each channel."""
        height, width = images.shape[2:]
        sides = _sides(self.queries, self.first_share, height, width, images.device)[step, None]

        def span(length: int, draw: Tensor) -> Tensor:
            offset = torch.arange(length, device=draw.device) - (draw[:, None] * (length - sides + 1)).long()
            return (offset >= 0) & (offset < sides)

        inside = span(height, draws[:, 0])[:, None, :, None] & span(width, draws[:, 1])[:, None, None]
        change = torch.where(draws[:, 2:, None, None] < 0.5, -self.budget, self.budget)
        if self.norm == "L2":
            patch = inside * change
            moved = best - images + patch * (_L2_STEP * self.budget / lengths(patch))
            return self._project(images + moved * (self.budget / lengths(moved)), images)
        one, other = (torch.where(inside, (images + c).clamp(*self.bounds), best) for c in (change, -change))
        # A square that already has those signs would waste the query.
        return torch.where((one == best).flatten(1).all(1).view(-1, 1, 1, 1), other, one)

    def _project(self, inputs: Tensor, images: Tensor) -> Tensor:
        return project(inputs, images, self.budget, self.norm, self.bounds)


@lru_cache(maxsize=4)
def _sides(queries: int, first_share: float, height: int, width: int, device: torch.device) -> Tensor:
    """The side of each query's square."""
    shares = (first_share / 2 ** bisect_left(_HALVINGS, query * 10_000 // queries) for query in range(queries + 1))
    sides = [min(max(round((share * height * width) ** 0.5), 1), height, width) for share in shares]
    return torch.tensor(sides, device=device)


@torch.no_grad()
def square(target: Target, eps: float, *, queries: int, first_share: float) -> Tensor:
    """The images that `SquareSearch` ends with, for an attack that scores them on another model or scale."""
    search = SquareSearch(budget=eps, queries=queries, first_share=first_share, bounds=target.bounds)
    found, logits = target.images.clone(), target.model(target.images)
    state = search.start(target, logits) | {"row": torch.arange(len(found), device=found.device)}
    state = take(state, margins(logits, target.labels) >= 0)
    while len(state["row"]):
        changes, finished = search.step(state, target.model(state["inputs"]))
        state |= changes
        found[state["row"]] = state["best"]
        if (leaving := finished | (state["best_margin"] < 0)).any():
            state = take(state, ~leaving)
    return found
