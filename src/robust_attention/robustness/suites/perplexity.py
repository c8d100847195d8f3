"""A language model's perplexity on the test split, as it is and under Word Swap."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from robust_attention.data.hub import split_name
from robust_attention.data.text.tokens import encode, fingerprint
from robust_attention.data.text.wikitext import why_not_comparable
from robust_attention.data.text.words import UNKNOWN, whole_lines
from robust_attention.errors import UserError
from robust_attention.models import SubwordLanguageModel
from robust_attention.options import Count, InnerShare, OneOrMore
from robust_attention.robustness.attacks.word_swap import REPLACEMENT, swap_words, swap_words_in_text
from robust_attention.robustness.cells.text import TextCell
from robust_attention.robustness.subject import TextSubject
from robust_attention.robustness.suites.base import Suite, register_suite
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

    context: Count | None
    stride: Count | None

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


@dataclass(frozen=True, kw_only=True)
class _SubwordTrial(Trial):
    words: int  # in the text of its first cell

    def metrics(self, outcomes: Mapping[str, Any]) -> dict[str, float]:
        scored, *references = (cell.name for cell in self.cells)
        try:
            metrics = outcomes[scored].metrics | {"word_perplexity": math.exp(outcomes[scored].loss / self.words)}
        except OverflowError:
            raise UserError("The perplexity per word is not finite; give a text with spaces between words.") from None
        return metrics | {f"{name}_perplexity": outcomes[name].metrics["perplexity"] for name in references}


def _subword_trial_of(suite: Any, subject: Any, texts: Mapping[str, Iterable[str]], protocol: dict[str, Any]) -> Trial:
    """`texts` has the lines of each cell. The first is scored, and the others are references."""
    if subject.data.val_split is not None:
        raise UserError("A Hugging Face language model is scored on one split; name it with data.test_split.")
    tokenizer, split, words, tokens = subject.model.tokenizer, split_name(subject.data.test_split), 0, 0
    cells: list[TextCell] = []
    for name, lines in texts.items():
        text = "".join(line.removesuffix("\n") + "\n" for line in whole_lines(lines))
        ids, ends = tokenizer.encode_text(text)
        if len(ids) < 2:
            raise UserError(f"The {split} split has fewer than two tokens; give a longer text.")
        cell = suite.cell(subject, name, np.array(ids, np.int32), reference=bool(cells))
        cells.append(replace(cell, bos=tokenizer.bos) if len(cell.ids) > cell.context + 1 else cell)
        if len(cells) == 1:
            scored = text if len(cells[0].ids) == len(ids) else text[: ends[len(cells[0].ids) - 1]]
            words, tokens = max(len(scored.split()) + scored.count("\n"), 1), len(ids)
    return _SubwordTrial(
        suite=suite.name,
        protocol={
            "split": split,
            "tokens": len(cells[0].ids),
            "words": words,
            "context": cells[0].context,
            "stride": cells[0].stride,
            "vocabulary_size": len(tokenizer),
            "tokenizer": tokenizer.fingerprint,
            **({} if cells[0].bos is None else {"bos": True}),
            **protocol,
        },
        cells=cells,
        words=words,
        missing=[f"a limit of the first {suite.samples:,} tokens"] if len(cells[0].ids) < tokens else [],
        notes=[
            f"The {len(cells[0].ids):,} tokens make {words:,} words, with each line's end as one. "
            "Only the perplexity per word compares across tokenizers."
        ],
    )


@register_suite("clean")
class CleanText(TextSuite):
    def trials(self, subject: TextSubject) -> list[Trial]:
        if isinstance(subject.model, SubwordLanguageModel):
            return [_subword_trial_of(self, subject, {"test": subject.data.test().lines()}, {})]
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
    rate: OneOrMore[InnerShare]

    def trials(self, subject: TextSubject) -> list[Trial]:
        if isinstance(subject.model, SubwordLanguageModel):
            return [self._subword_trial(subject, rate) for rate in self.each("rate")]
        text, vocabulary, trials = subject.data.test(), subject.model.vocabulary, []
        clean = self.cell(subject, "clean", encode(text, vocabulary).ids, reference=True)
        for rate in self.each("rate"):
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
        return _subword_trial_of(self, subject, texts, {"rate": rate, "seed": self.seed})
