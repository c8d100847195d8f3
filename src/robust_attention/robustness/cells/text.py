"""Cells of running text, which a language model is scored on in windows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robust_attention.data.text.tokens import fingerprint
from robust_attention.data.text.words import Windows
from robust_attention.errors import UserError
from robust_attention.models import LanguageModel
from robust_attention.robustness.trials import Cell, EvalContext, Outcome

# Windows are cheap to cut, but their logits are large: 128 of 256 tokens would take 2.6 GB for the head alone.
_MOST_TARGETS_AT_ONCE = 8192


@dataclass(frozen=True, kw_only=True)
class TextOutcome(Outcome):
    main_metric = "perplexity"

    tokens: int
    loss: float  # summed, in nats

    @property
    def samples(self) -> int:
        return self.tokens

    @property
    def metrics(self) -> dict[str, float]:
        return {"perplexity": math.exp(self.loss / self.tokens)}


@dataclass(frozen=True, kw_only=True, eq=False)
class TextCell(Cell):
    outcome_type = TextOutcome
    unit = "tokens"
    summed = ("tokens", "loss")

    ids: np.ndarray
    context: int
    stride: int
    bos: int | None = None  # starts each window

    def identity(self, model: LanguageModel) -> Any:
        return [fingerprint(self.ids), self.context, self.stride, self.bos]

    def samples(self, model: Any = None) -> Windows:
        return Windows(self.ids, self.context, self.stride, self.bos)

    def indices(self) -> range:
        return range(len(self.samples()))

    def step(self, model: LanguageModel, inputs: Any, context: EvalContext) -> dict[str, float]:
        tokens, targets = (part.split(max(1, _MOST_TARGETS_AT_ONCE // self.stride)) for part in inputs)
        losses = torch.cat([model.network.losses(*part)[0] for part in zip(tokens, targets, strict=True)])
        return {"tokens": len(losses), "loss": losses.cpu().double().sum().item()}

    def outcome(self, values: Mapping[str, Any], title: str) -> TextOutcome:
        if not values["loss"] / values["tokens"] < math.log(np.finfo(float).max):
            raise UserError(
                f"The loss on {title} is not finite; score other weights, or use trainer.precision=32-true."
            )
        return TextOutcome(data=fingerprint(self.ids), non_finite=0, tokens=values["tokens"], loss=values["loss"])
