"""A language model's perplexity on the test split, as it is and under Word Swap."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from robust_attention.data.hub import split_name
from robust_attention.data.text.tokens import encode, fingerprint
from robust_attention.data.text.wikitext import why_not_comparable
from robust_attention.data.text.words import UNKNOWN
from robust_attention.errors import UserError
from robust_attention.models import SubwordLanguageModel
from robust_attention.options import require_integer, require_number
from robust_attention.robustness.attacks.word_swap import REPLACEMENT, swap_words, swap_words_in_text
from robust_attention.robustness.subject import TextSubject
from robust_attention.robustness.suites.base import Suite, register_suite
from robust_attention.robustness.suites.subwords import subword_trial
from robust_attention.robustness.text_cells import TextCell
from robust_attention.robustness.trials import Outcome, Trial


class _Perplexities(Trial):
    def metrics(self, outcomes: Mapping[str, Outcome]) -> dict[str, float]:
        metrics = super().metrics(outcomes)
        for cell in self.cells:
            if cell.reference:
                metrics[f"{cell.name}_perplexity"] = outcomes[cell.name].metrics["perplexity"]
        return metrics


@dataclass(frozen=True, kw_only=True)
class TextSuite(Suite):
    tasks: ClassVar[Collection[str]] = ("wikitext103",)

    context: int | None
    stride: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("context", "stride"):
            if getattr(self, option) is not None:
                require_integer(self.key(option), getattr(self, option))

    def cell(self, subject: TextSubject, name: str, ids: np.ndarray, reference: bool = False) -> TextCell:
        shape = subject.model.network.shape
        context, longest = self.context or shape.context, getattr(shape, "longest_context", shape.context)
        if context > longest:
            raise UserError(f"{self.key('context')} is {context}, but the model's is {longest}; give at most that.")
        if (self.stride or context) > context:
            raise UserError(f"{self.key('stride')} is {self.stride}, which would skip tokens; give at most {context}.")
        limited = ids if self.samples is None else ids[: self.samples + 1]
        return TextCell(name=name, ids=limited, context=context, stride=self.stride or context, reference=reference)

    def trial(self, subject: TextSubject, cells: list[TextCell], protocol: dict[str, Any], notes: list[str]) -> Trial:
        vocabulary, scored, split = subject.model.vocabulary, cells[0], split_name(subject.data.test_split)
        test = encode(subject.data.test(), vocabulary)
        tokens = len(test.ids)
        doubt = why_not_comparable(test, len(vocabulary))
        warnings = [doubt] if doubt else []
        if test.fingerprint == subject.trained_on:
            warnings.append("The scored split is the training text; set data.test_split to another.")
        counted = f"The {split} split has {tokens:,} tokens; the first has no context, and is not scored."
        if lacking := int((test.ids == vocabulary.ids[UNKNOWN]).sum()) - test.written_unknowns:
            counted += f" {lacking:,} of them are not in the vocabulary, and count as {UNKNOWN}."
        return _Perplexities(
            suite=self.name,
            protocol={
                "split": split,
                "tokens": len(scored.ids),
                "context": scored.context,
                "stride": scored.stride,
                "vocabulary_size": len(vocabulary),
                "vocabulary": vocabulary.fingerprint,
                **protocol,
            },
            cells=cells,
            missing=[f"a limit of the first {self.samples:,} tokens"] if len(scored.ids) < tokens else [],
            notes=[counted, *notes],
            warnings=warnings,
            on_chosen_split=subject.was_chosen_on(subject.data.test()),
        )


@register_suite("clean")
class CleanText(TextSuite):
    def trials(self, subject: TextSubject) -> list[Trial]:
        if isinstance(subject.model, SubwordLanguageModel):
            return [subword_trial(self, subject, {"test": subject.data.test().lines()}, {})]
        test, validation = (
            encode(text, subject.model.vocabulary) for text in (subject.data.test(), subject.data.validation())
        )
        cells = [self.cell(subject, "test", test.ids), self.cell(subject, "validation", validation.ids, reference=True)]
        split = split_name(subject.data.val_split)
        trial = self.trial(
            subject, cells, {"validation_split": split, "validation_data": fingerprint(cells[1].ids)}, []
        )
        if validation.fingerprint == subject.trained_on:
            trial.warnings.append("The validation split is the training text; set data.val_split to another.")
        if subject.was_chosen_on(subject.data.validation()):
            trial = replace(trial, chosen_metrics=["validation_perplexity"])
        return [trial]


@register_suite("word_swap")
@dataclass(frozen=True, kw_only=True)
class WordSwap(TextSuite):
    rate: float | Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rates()

    def _rates(self) -> list[float]:
        return self.each("rate", lambda key, rate: require_number(key, rate, "(0, 1)"))

    def trials(self, subject: TextSubject) -> list[Trial]:
        if isinstance(subject.model, SubwordLanguageModel):
            return [self._subword_trial(subject, rate) for rate in self._rates()]
        text, vocabulary, trials = subject.data.test(), subject.model.vocabulary, []
        clean = self.cell(subject, "clean", encode(text, vocabulary).ids, reference=True)
        for rate in self._rates():
            attacked = swap_words(text.lines(), vocabulary, rate, self.seed)
            cell = self.cell(subject, "swapped", attacked.ids)
            swapped, words = (int(flags[: len(cell.ids)].sum()) for flags in (attacked.swapped, attacked.words))
            reached = round(swapped / max(words, 1), 6)
            notes = [f"Word swap replaced {swapped:,} of {words:,} words ({reached:.2%}), targets included."]
            if REPLACEMENT not in vocabulary.ids:
                notes.append(f"The vocabulary lacks {REPLACEMENT}, so it is {UNKNOWN}, which may be easier to predict.")
            protocol = {"rate": rate, "rate_reached": reached, "swapped": swapped, "seed": self.seed}
            trials.append(self.trial(subject, [cell, clean], protocol, notes))
        return trials

    def _subword_trial(self, subject: TextSubject, rate: float) -> Trial:
        text = subject.data.test()
        texts = {"swapped": swap_words_in_text(text.lines(), rate, self.seed), "clean": text.lines()}
        return subword_trial(self, subject, texts, {"rate": rate, "seed": self.seed})
