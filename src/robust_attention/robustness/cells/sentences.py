"""Cells of labelled sentences, as they are or under DeepWordBug."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_attention.data.text.labelled import LabelledTexts
from robust_attention.hashing import digest
from robust_attention.models import TextClassifier
from robust_attention.robustness.attacks.deepwordbug import Attacked, Predict, Sample, deepwordbug
from robust_attention.robustness.trials import Cell, ClassificationOutcome, EvalContext, calibration_error
from robust_attention.runs.records import pack_predictions

_TOKENS_FOR_EACH_SAMPLE = 64  # A batch of longer samples has fewer.


@dataclass(frozen=True, kw_only=True)
class SentenceOutcome(ClassificationOutcome):
    queries: list[int] | None = None  # of an attack, on each sample that was right without it

    @property
    def metrics(self) -> dict[str, float]:
        right = self.correct.count("1")
        metrics = {"top1": 100 * right / self.samples, **self.calibration}
        if self.queries:
            metrics["success_rate"] = 100 * (1 - right / len(self.queries))
            metrics["queries"] = fmean(self.queries)
        if self.queries is not None:
            metrics["clean_top1"] = 100 * len(self.queries) / self.samples
        return metrics


@dataclass(frozen=True, kw_only=True, eq=False)
class SentenceCell(Cell):
    outcome_type = SentenceOutcome
    unit = "samples"
    uses_workers = False

    data: LabelledTexts
    classes: Sequence[str]  # the model's
    rows: Sequence[int]  # each sample's class, among those
    chosen: Sequence[int]  # the samples that are scored
    max_tokens: int
    attack: Mapping[str, int] | None = None  # DeepWordBug's options

    def identity(self, model: TextClassifier) -> Any:
        samples = [self.data.fingerprint, digest([self.rows, self.chosen])]
        return [*samples, digest(asdict(model.tokenizer)), self.max_tokens, self.attack]

    def population(self) -> str:
        return self.data.fingerprint

    def samples(self, model: TextClassifier) -> range:
        """Only their numbers, since an attack edits the texts before they are tokenised."""
        return range(len(self.data))

    def indices(self) -> list[int]:
        """By length, so that a batch needs little padding."""
        return sorted(self.chosen, key=lambda index: sum(map(len, self.data.texts[index])))

    def to_device(self, batch: Tensor, device: torch.device) -> list[int]:
        return batch.tolist()

    def attacked_inputs(self, model: TextClassifier, inputs: list[int], context: EvalContext) -> tuple[Cell, Any]:
        if self.attack is None:
            return self, inputs
        attacked = self._attack(model, partial(self._predict, model, context.batch_size), inputs, self.attack)
        texts = list(self.data.texts)
        for index, one in zip(inputs, attacked, strict=True):
            texts[index] = one.sample
        return replace(self, data=replace(self.data, texts=texts), attack=None), inputs

    def step(self, model: TextClassifier, inputs: list[int], context: EvalContext) -> dict[str, Tensor]:
        predict = partial(self._predict, model, context.batch_size)
        probabilities = predict([self.data.texts[index] for index in inputs])
        finite = probabilities.isfinite().all(1)
        prediction = probabilities.argmax(1)
        correct = prediction == torch.tensor([self.rows[index] for index in inputs])
        found = {"finite": finite, "confidence": probabilities.amax(1)}
        if self.attack is not None:
            attacked = self._attack(model, predict, inputs, self.attack)
            correct = torch.tensor([one.is_right for one in attacked])
            prediction = torch.tensor([one.prediction for one in attacked])
            found["queries"] = torch.tensor([one.queries * one.was_right for one in attacked])
        return found | {"correct": correct & finite, "prediction": prediction.where(finite, -1)}

    def outcome(self, values: Mapping[str, Any], title: str) -> SentenceOutcome:
        order = np.argsort(self.indices())
        correct = values["correct"][order]
        return SentenceOutcome(
            data=digest([[self.data.texts[index], self.data.labels[index]] for index in self.chosen]),
            non_finite=int((~values["finite"]).sum()),
            correct="".join(np.where(correct, "1", "0")),
            indices=None if len(self.chosen) == len(self.data) else list(self.chosen),
            predictions=pack_predictions(
                self.classes, (self.rows[at] for at in self.chosen), values["prediction"][order]
            ),
            population=self.data.fingerprint,
            queries=None if self.attack is None else [int(count) for count in values["queries"][order] if count],
            ece=calibration_error(values["confidence"][order], correct) if self.attack is None else None,
        )

    def _attack(
        self, model: TextClassifier, predict: Predict, batch: Sequence[int], options: Mapping[str, int]
    ) -> list[Attacked]:
        tokenizer, samples, seen = model.tokenizer, [], []
        for *first, last in (self.data.texts[index] for index in batch):
            # An edit may move later words into view, so some are kept. Each query would tokenise the rest in vain.
            kept = tokenizer.seen_characters([last], 2 * self.max_tokens + sum(map(len, first)))
            samples.append((*first, last[:kept]))
            seen.append(tokenizer.seen_characters([*first, last], self.max_tokens))
        labels = [self.rows[index] for index in batch]
        return deepwordbug(predict, samples, labels, batch, unknown=tokenizer.unknown, seen=seen, **options)

    def _predict(self, model: TextClassifier, batch_size: int, samples: list[Sample]) -> Tensor:
        encoded = model.tokenizer.encode(samples, self.max_tokens)
        order = sorted(range(len(samples)), key=lambda row: -len(encoded[row].ids))
        parts, start = [], 0
        while start < len(order):
            longest = max(len(encoded[order[start]].ids), _TOKENS_FOR_EACH_SAMPLE)
            rows = order[start : start + max(1, batch_size * _TOKENS_FOR_EACH_SAMPLE // longest)]
            parts.append(model.logits([encoded[row] for row in rows]))
            start += len(rows)
        # In float64, so that probabilities near 1 can still be told apart.
        return torch.cat(parts).cpu().double().softmax(1)[torch.tensor(order).argsort()]
