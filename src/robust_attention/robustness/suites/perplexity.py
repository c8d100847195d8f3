"""A language model's perplexity on the test split, as it is and under Word Swap."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from robust_attention.core.text import END, UNKNOWN, Vocabulary, Windows, tokenise, whole_lines
from robust_attention.core.validation import require_integer, require_number
from robust_attention.data.hub import split_name
from robust_attention.data.sampling import fixed_order
from robust_attention.data.tokens import encode, fingerprint
from robust_attention.data.wikitext import why_not_comparable
from robust_attention.errors import UserError
from robust_attention.models import LanguageModel
from robust_attention.robustness.subject import TextSubject
from robust_attention.robustness.suites.base import Suite, register_suite
from robust_attention.robustness.trials import Cell, EvalContext, Outcome, Trial

# The Word Swap attack of the Elliptical Attention paper (arXiv:2406.13770), with a seed.


REPLACEMENT = "AAA"


class Swapped(NamedTuple):
    """For each token: its id, whether it is a word, and whether it was swapped."""

    ids: np.ndarray
    words: np.ndarray
    swapped: np.ndarray


def swap_words(lines: Iterable[str], vocabulary: Vocabulary, rate: float, seed: int) -> Swapped:
    """Each line loses max(1, ⌊rate × words⌋) of its words that are no stop words. Punctuation is no word."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    spared = ENGLISH_STOP_WORDS | {UNKNOWN, REPLACEMENT.lower()}
    ids: list[int] = []
    words: list[bool] = []
    swapped: list[bool] = []
    for number, tokens in enumerate(map(tokenise, whole_lines(lines))):
        is_word = [token != END and any(map(str.isalnum, token)) for token in tokens]
        open_to_it = [place for place, token in enumerate(tokens) if is_word[place] and token.lower() not in spared]
        order = fixed_order(len(open_to_it), "word_swap", seed, number)
        chosen = {open_to_it[index] for index in order[: max(1, int(rate * sum(is_word)))]}
        ids += vocabulary.encode(REPLACEMENT if place in chosen else token for place, token in enumerate(tokens))
        words += is_word
        swapped += (place in chosen for place in range(len(tokens)))
    return Swapped(np.array(ids, np.int32), np.array(words), np.array(swapped))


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

    def identity(self, model: LanguageModel) -> Any:
        return [fingerprint(self.ids), self.context, self.stride]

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
        windows, device = Windows(self.ids, self.context, self.stride), eval_context.ranks.device
        at_once = max(1, _MOST_TARGETS_AT_ONCE // self.stride)
        tokens, loss = 0, 0.0
        for inputs, targets in eval_context.own_batches(windows, range(len(windows)), title):
            for part in zip(inputs.to(device).split(at_once), targets.to(device).split(at_once), strict=True):
                with torch.autocast(device.type, eval_context.dtype, enabled=eval_context.dtype != torch.float32):
                    losses, _ = model.network.losses(*part)
                tokens, loss = tokens + len(losses), loss + losses.cpu().double().sum().item()
        return tokens, loss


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
        longest = subject.model.network.shape.context
        context = self.context or longest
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
            on_chosen_split=split == split_name(subject.chosen_split),
        )


@register_suite("clean")
class CleanText(TextSuite):
    def trials(self, subject: TextSubject) -> list[Trial]:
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
