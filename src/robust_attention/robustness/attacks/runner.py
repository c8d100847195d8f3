"""Carries an attack out on a batch, in the right space and against the right model, and checks its budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robust_attention.hashing import derive_seed
from robust_attention.models.classifier import ImageModel
from robust_attention.robustness.attacks.target import Target

NORMS = {"L1": 1.0, "L2": 2.0, "Linf": torch.inf}
# Foolbox needs finite bounds. No normalised pixel comes near these.
_UNBOUNDED = (-1e4, 1e4)


@dataclass(frozen=True, kw_only=True)
class AttackRunner:
    perturb: Callable[[Target, float], Tensor]
    norm: str
    budget: float
    seed: int
    check_gradients: bool = False
    normalised: bool = False
    source: ImageModel | None = None  # for a transfer attack

    def __call__(self, model: Any, images: Tensor, labels: Tensor, indices: list[int]) -> tuple[Tensor, Tensor | None]:
        if self.source is not None:
            model = model.around(self.source.to(images.device).requires_grad_(False))
        generators = [torch.Generator(images.device).manual_seed(derive_seed("attack", self.seed, i)) for i in indices]
        target = Target(model, images, labels, generators)
        flat = ~target.gradient(images).flatten(1).any(1) if self.check_gradients else None
        if not self.normalised:
            return self._within_budget(target), flat

        # The RPC authors' protocol: the budget is on normalised values, nothing is clipped, and the attack
        # pushes away from the model's own prediction.
        def to_pixels(inputs: Tensor) -> Tensor:
            return inputs * model.model.std + model.model.mean

        with torch.no_grad():
            predicted = torch.where(labels < 0, labels, model(images).argmax(1))  # Unlabelled pixels stay so.
        inputs = model.model.normalise(images)
        target = Target(lambda x: model(to_pixels(x)), inputs, predicted, generators, _UNBOUNDED)
        return to_pixels(self._within_budget(target)), flat

    def _within_budget(self, target: Target) -> Tensor:
        found = self.perturb(target, self.budget)
        change = (found.double() - target.images.double()).flatten(1)
        size = torch.linalg.vector_norm(change, NORMS[self.norm], dim=1).max().item()
        low, high = target.bounds
        if not (size <= self.budget * 1.001 + 1e-6 and low - 1e-6 <= found.min() and found.max() <= high + 1e-6):
            raise RuntimeError(f"The attack left its {self.norm} budget of {self.budget:g} ({size:g}), or the range.")
        return found
