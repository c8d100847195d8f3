"""A text classifier's accuracy: on the validation split, under DeepWordBug, and on AdvGLUE."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from robust_attention.data.text.labelled import LabelledTexts, from_rows, require_labels
from robust_attention.data.text.tables import numbered
from robust_attention.errors import GETTING_THE_DATA, UserError, first_line, some_of
from robust_attention.files import read_text
from robust_attention.options import Count, Name, OneOrMore
from robust_attention.robustness.cells.sentences import SentenceCell
from robust_attention.robustness.subject import SentenceSubject
from robust_attention.robustness.suites.base import Suite, register_suite
from robust_attention.robustness.trials import Trial

# GLUE's names for the labels 0, 1, … of each part of AdvGLUE.
_ADVGLUE = {
    "sst2": ("negative", "positive"),
    "qqp": ("not_duplicate", "duplicate"),
    "mnli": ("entailment", "neutral", "contradiction"),
    "mnli-mm": ("entailment", "neutral", "contradiction"),
    "qnli": ("entailment", "not_entailment"),
    "rte": ("entailment", "not_entailment"),
}


@dataclass(frozen=True, kw_only=True)
class SentenceSuite(Suite):
    tasks: ClassVar[Collection[str]] = ("text_classification",)

    def trial(
        self,
        subject: SentenceSubject,
        data: LabelledTexts,
        labels: tuple[Any, str],
        attack: dict[str, int] | None = None,
    ) -> Trial:
        """`labels` is the value and the key of the option that says which label each of the model's classes has."""
        (given, key), classes = labels, list(subject.model.classes)
        rows, order = data.rows_in(classes, given, key)
        are_numbers = all(name.isdecimal() for name in classes)
        if given is None and are_numbers and (subject.trained_on is None or data.names):
            order = "The model's classes have only numbers, so each is taken for the data's label of that number."
        if given is None and not subject.is_own_data and len(data.classes) < len(classes):
            listed = some_of(classes, 10).replace(", ", ",")
            raise UserError(
                f"{data.origin} has {len(data.classes)} label(s), and the model {len(classes)} classes; give data of "
                f"the model's task, or if this is some, confirm it with {key}=[{listed}]."
            )
        if subject.reads_pairs not in (None, is_pair := len(data.texts[0]) == 2):
            raise UserError(
                f"{data.origin} has {'pairs' if is_pair else 'single sentences'}, which the model was not trained on; "
                "give data of the model's task."
            )
        indices, (limit, missing) = self.chosen(len(data)), self.limits(len(data))
        protocol: dict[str, Any] = {"classes": len(subject.model.classes), **(attack or {}), **limit}
        notes = [text for text in (order, data.remark) if text]
        if given is not None and list(map(str, given)) != classes:
            protocol["labels"] = list(map(str, given))
        encoded = subject.model.tokenizer.encode([data.texts[index] for index in indices], subject.max_tokens)
        if cut := sum(sample.is_truncated for sample in encoded):
            protocol["max_tokens"] = subject.max_tokens
            if attack is not None:
                protocol["words"] = "seen"
            notes.append(f"{cut:,} of {len(indices):,} samples are cut to data.max_tokens={subject.max_tokens}.")
        cell = SentenceCell(
            name=self.name,
            data=data,
            classes=classes,
            rows=rows,
            chosen=indices,
            max_tokens=subject.max_tokens,
            attack=attack,
        )
        warnings = ["The scored split is the training data."] if data.fingerprint == subject.trained_on else []
        return Trial(
            suite=self.name,
            protocol=protocol,
            cells=[cell],
            missing=missing,
            notes=notes,
            warnings=warnings,
            class_guess=order,
            guess_fix=f"Give {key}=[...], with the data's label for each of the model's classes.",
            uses_queries=attack is not None,
        )

    def validation_trial(self, subject: SentenceSubject, attack: dict[str, int] | None = None) -> Trial:
        trial = self.trial(subject, subject.data.validation(), (subject.data.labels, "data.labels"), attack)
        protocol = {"split": subject.data.split_title, **trial.protocol}
        return replace(trial, protocol=protocol, on_chosen_split=subject.same_split)


@register_suite("clean")
class CleanSentences(SentenceSuite):
    def trials(self, subject: SentenceSubject) -> list[Trial]:
        return [self.validation_trial(subject)]


@register_suite("deepwordbug")
@dataclass(frozen=True, kw_only=True)
class DeepWordBug(SentenceSuite):
    max_edits: OneOrMore[Count]

    def trials(self, subject: SentenceSubject) -> list[Trial]:
        limits = self.each("max_edits")
        return [self.validation_trial(subject, {"max_edits": edits, "seed": self.seed}) for edits in limits]


@register_suite("advglue")
@dataclass(frozen=True, kw_only=True)
class AdvGLUE(SentenceSuite):
    """Wang et al., arXiv:2111.02840. Its sentences were made against other models, so it measures transfer."""

    root: Name | None
    part: Literal["sst2", "qqp", "mnli", "mnli-mm", "qnli", "rte"]
    labels: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels is not None:
            require_labels(self.key("labels"), self.labels)

    def trials(self, subject: SentenceSubject) -> list[Trial]:
        data, classes = self._read(), subject.model.classes
        if len(classes) != len(data.names):
            raise UserError(
                f"AdvGLUE's {self.part} has {len(data.names)} classes, and the model {len(classes)}; "
                f"set {self.key('part')} to the model's task."
            )
        trial = self.trial(subject, data, (self.labels, self.key("labels")))
        return [replace(trial, protocol={"part": self.part, **trial.protocol})]

    def _read(self) -> LabelledTexts:
        root = Path(str(self.root)).expanduser()
        file = next(filter(Path.is_file, (root, root / "dev.json", root / "dev" / "dev.json")), None)
        if self.root is None or file is None:
            raise UserError(
                f"AdvGLUE's dev.json is not in {self.key('root')} ({self.root}); set that to its folder. "
                f"{GETTING_THE_DATA}"
            )
        try:
            content = json.loads(read_text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{file} is no JSON ({first_line(error)}); fetch it again.") from error
        if not isinstance(content, dict) or not isinstance(content.get(self.part), list):
            raise UserError(f"{file} has no list of items under '{self.part}'; give AdvGLUE's dev.json.")
        return from_rows(str(file), numbered(content[self.part], "item"), {"label": _ADVGLUE[self.part]})
