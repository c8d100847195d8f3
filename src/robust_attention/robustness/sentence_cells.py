"""Cells of labelled sentences, as they are or under DeepWordBug."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from robust_attention.data.text.labelled import LabelledTexts
from robust_attention.hashing import digest
from robust_attention.models import TextClassifier
from robust_attention.robustness.attacks.deepwordbug import Attacked, Predict, Sample, deepwordbug
from robust_attention.robustness.calibration import calibration_error
from robust_attention.robustness.trials import Cell, ClassificationOutcome, EvalContext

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

    def per_sample(self) -> dict[str, Any]:
        return {"correct": self.correct, "indices": self.indices, "population": self.population}


@dataclass(frozen=True, kw_only=True, eq=False)
class SentenceCell(Cell):
    outcome_type = SentenceOutcome
    unit = "samples"

    data: LabelledTexts
    rows: Sequence[int]  # each sample's class, among the model's
    indices: Sequence[int]  # of the samples that are scored
    max_tokens: int
    attack: Mapping[str, int] | None = None  # DeepWordBug's options
    has_cut_samples: bool = False

    def identity(self, model: TextClassifier) -> Any:
        inputs = [self.data.fingerprint, digest([self.rows, self.indices]), digest(asdict(model.tokenizer))]
        # A cell that an earlier release stored has also attacked the words beyond the cut.
        only_seen = ["seen words"] if self.attack is not None and self.has_cut_samples else []
        return [*inputs, self.max_tokens, self.attack, *only_seen]

    def score(self, model: TextClassifier, context: EvalContext, title: str) -> SentenceOutcome:
        shares = context.ranks.all_gather(lambda: self._run(model, context, title))
        found = {index: one for share in shares for index, one in share.items()}
        correct, finite, queries, confidence = zip(*(found[index] for index in self.indices), strict=True)
        return SentenceOutcome(
            data=digest([[self.data.texts[index], self.data.labels[index]] for index in self.indices]),
            non_finite=finite.count(False),
            correct="".join("1" if right else "0" for right in correct),
            indices=None if len(self.indices) == len(self.data) else list(self.indices),
            population=self.data.fingerprint,
            queries=None if self.attack is None else [count for count in queries if count],
            ece=calibration_error(confidence, correct) if self.attack is None else None,
        )

    def _run(self, model: TextClassifier, context: EvalContext, title: str) -> dict[int, tuple[Any, ...]]:
        """For each of this rank's samples: whether it is right and finite, an attack's queries, and the confidence."""
        own = self.indices[context.ranks.index :: context.ranks.count]
        own = sorted(own, key=lambda index: sum(map(len, self.data.texts[index])))  # Less padding.
        batches = [own[start : start + context.batch_size] for start in range(0, len(own), context.batch_size)]
        predict, found = partial(self._predict, model, context), {}
        for batch in context.with_progress(batches, title, len(batches)):
            samples, labels = [self.data.texts[index] for index in batch], [self.rows[index] for index in batch]
            probabilities = predict(samples)
            finite = probabilities.isfinite().all(1).tolist()
            correct, queries = (probabilities.argmax(1) == torch.tensor(labels)).tolist(), [0] * len(batch)
            if self.attack is not None:
                attacked = self._attack(model, predict, batch, self.attack)
                correct, queries = [one.is_right for one in attacked], [one.queries * one.was_right for one in attacked]
            confidence = probabilities.amax(1).tolist()
            for row, index in enumerate(batch):
                found[index] = correct[row] and finite[row], finite[row], queries[row], confidence[row]
        return found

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

    @torch.no_grad()
    def _predict(self, model: TextClassifier, context: EvalContext, samples: list[Sample]) -> Tensor:
        encoded = model.tokenizer.encode(samples, self.max_tokens)
        order = sorted(range(len(samples)), key=lambda row: -len(encoded[row].ids))
        parts, start = [], 0
        while start < len(order):
            longest = max(len(encoded[order[start]].ids), _TOKENS_FOR_EACH_SAMPLE)
            rows = order[start : start + max(1, context.batch_size * _TOKENS_FOR_EACH_SAMPLE // longest)]
            with torch.autocast(context.ranks.device.type, context.dtype, enabled=context.dtype != torch.float32):
                parts.append(model.logits([encoded[row] for row in rows]))
            start += len(rows)
        # In float64, so that probabilities near 1 can still be told apart.
        return torch.cat(parts).cpu().double().softmax(1)[torch.tensor(order).argsort()]
