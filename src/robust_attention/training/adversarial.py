"""Attacks a classifier while it trains, with the PGD that scores it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from robust_attention.models import ImageClassifier
from robust_attention.robustness.attacks.runner import Target, pgd
from robust_attention.runs.titles import spell_budget
from robust_attention.training.config import AdversarialConfig

# The steps together could cross the budget's box 1.25 times, as in Madry et al., arXiv:1706.06083. A single step is
# that of Wong et al., arXiv:2001.03994. Both are in units of the budget.
_PATH_LENGTH, _LONGEST_STEP = 2.5, 1.25


class _TrainingBatch(Target):
    def uniform(self, *shape: int) -> Tensor:
        """One draw for the whole batch, from the generator that is seeded for each step."""
        return torch.rand(len(self.images), *(shape or self.images.shape[1:]), device=self.images.device)


def _logits(model: ImageClassifier, images: Tensor) -> Tensor:
    return model(images).float()


def _step_size(steps: int) -> float:
    return min(_PATH_LENGTH / steps, _LONGEST_STEP)


class Adversary:
    def __init__(self, config: AdversarialConfig, model: ImageClassifier, dtype: torch.dtype, epochs: float) -> None:
        """`epochs` is the length of the run."""
        self._config, self._model, self._dtype, self._epochs = config, model, dtype, epochs
        # At the full budget from its first step, a small model may stay at chance for most of its run.
        self._warmup = epochs / 2 if config.warmup_epochs is None else config.warmup_epochs
        self._training_forward: Callable[..., Tensor] = _logits

    def __str__(self) -> str:
        budget = f"{spell_budget(self._config.eps)} after {self._warmup:.3g} warm-up epochs"
        too_short = ", which this run is too short to reach" if self._warmup > self._epochs else ""
        return f"{self._config.steps} step(s) of PGD, at {budget}{too_short}"

    def compile(self) -> None:
        """Without CUDA graphs, which would overwrite the outputs of the micro-batch before."""
        self._training_forward = torch.compile(_logits)

    def for_training(self, images: Tensor, targets: Tensor, epochs_done: float) -> Tensor:
        """Takes and returns normalised images. `epochs_done` counts this step, so that its budget is above 0."""
        eps, warmup = self._config.eps, self._warmup
        if epochs_done < warmup:
            eps *= epochs_done / warmup
        pixels = (images * self._model.std + self._model.mean).clamp(0, 1)  # Erasing's noise may lie outside.
        attacked = self._attack(self._training_forward, pixels, targets, eps, self._config.steps, random_start=True)
        return self._model.normalise(attacked)

    def for_validation(self, images: Tensor, labels: Tensor) -> Tensor:
        """For images in [0, 1]. It draws nothing, so its score does not depend on the batch or the number of ranks."""
        return self._attack(_logits, images, labels, self._config.eps, self._config.val_steps, random_start=False)

    def _attack(
        self,
        forward: Callable[..., Tensor],
        images: Tensor,
        targets: Tensor,
        eps: float,
        steps: int,
        random_start: bool,
    ) -> Tensor:
        target = _TrainingBatch(partial(self._under_autocast, forward), images, targets, ())
        # Lightning's autocast would also cover the attack's backward passes.
        with _frozen(self._model), torch.autocast(images.device.type, enabled=False), torch.no_grad():
            return pgd(target, eps, steps=steps, step_size=_step_size(steps), random_start=random_start)

    def _under_autocast(self, forward: Callable[..., Tensor], images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return forward(self._model, images)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """The model as it is scored: no dropout, no update of BatchNorm's statistics, and no gradients of weights."""
    training = [module for module in model.modules() if module.training]
    trainable = [weight for weight in model.parameters() if weight.requires_grad]

    def switch(on: bool) -> None:
        for module in training:
            module.training = on
        for weight in trainable:
            weight.requires_grad_(on)

    switch(False)
    try:
        yield
    finally:
        switch(True)
