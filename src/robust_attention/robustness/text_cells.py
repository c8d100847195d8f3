"""Cells of running text, which a language model is scored on in windows."""

import math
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

    ids: np.ndarray
    context: int
    stride: int
    bos: int | None = None  # starts each window

    def identity(self, model: LanguageModel) -> Any:
        return [fingerprint(self.ids), self.context, self.stride, *([] if self.bos is None else [self.bos])]

    def score(self, model: LanguageModel, eval_context: EvalContext, title: str) -> TextOutcome:
        shares = eval_context.ranks.all_gather(lambda: self._run(model, eval_context, title))
        tokens, loss = sum(count for count, _ in shares), sum(total for _, total in shares)
        if not loss / tokens < math.log(np.finfo(float).max):
            raise UserError(
                f"The loss on {title} is not finite; score other weights, or use trainer.precision=32-true."
            )
        return TextOutcome(data=fingerprint(self.ids), non_finite=0, tokens=tokens, loss=loss)

    @torch.no_grad()
    def _run(self, model: LanguageModel, eval_context: EvalContext, title: str) -> tuple[int, float]:
        windows, device = Windows(self.ids, self.context, self.stride, self.bos), eval_context.ranks.device
        at_once = max(1, _MOST_TARGETS_AT_ONCE // self.stride)
        tokens, loss = 0, 0.0
        for inputs, targets in eval_context.own_batches(windows, range(len(windows)), title):
            for part in zip(inputs.to(device).split(at_once), targets.to(device).split(at_once), strict=True):
                with torch.autocast(device.type, eval_context.dtype, enabled=eval_context.dtype != torch.float32):
                    losses, _ = model.network.losses(*part)
                tokens, loss = tokens + len(losses), loss + losses.cpu().double().sum().item()
        return tokens, loss
