"""Classification of sentences or pairs, by fine-tuning a model of Hugging Face."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robust_attention.data.text.labelled import TextData
from robust_attention.errors import UserError
from robust_attention.models import Backbone, TextClassifier
from robust_attention.models.blocks import Extras
from robust_attention.models.hf.backbones import HFTextClassifier
from robust_attention.models.hf.tokenizer import Encoded, TokenBatch, Tokenizer
from robust_attention.models.parents import Parent
from robust_attention.robustness.subject import SentenceSubject
from robust_attention.runs.identity import was_chosen_on
from robust_attention.tasks.base import Task, register_task, require_same_training_data
from robust_attention.training.config import TaskConfig
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig


class SentenceDataModule(TaskDataModule):
    def __init__(self, options: TextData, tokenizer: Tokenizer, config: TrainerConfig) -> None:
        train, self._holdout = options.train(), options.holdout
        self.max_tokens, self._train = options.max_tokens or tokenizer.longest, train
        self.classes = train.classes if options.labels is None else list(map(str, options.labels))
        if len(self.classes) < 2 or len(self.classes) == len(train) > 20:
            raise UserError(f"{train.origin} has {len(self.classes):,} different label(s); check data.label_column.")
        splits = []
        for data in (train, options.validation()):
            if len(data.texts[0]) != len(train.texts[0]):
                raise UserError(f"Only one of {train.origin} and {data.origin} has pairs; set data.text_columns.")
            rows, _ = data.rows_in(self.classes, options.labels, "data.labels")
            splits.append(list(zip(tokenizer.encode(data.texts, self.max_tokens), rows, strict=True)))
        super().__init__(config, splits[0], splits[1], len(self.classes))
        self.collate = self.validation_collate = partial(_padded, tokenizer)
        cut = sum(sample.is_truncated for sample, _ in splits[0])
        self.summary += f" of {self.outputs:,} classes; {cut:,} of the former are cut to {self.max_tokens} tokens"
        self.summary += "".join(f". {data.remark}" for data in (train, options.validation()) if data.remark)

    def settings(self) -> dict[str, Any]:
        data = {"fingerprint": self._train.fingerprint, "pairs": len(self._train.texts[0]) == 2}
        return {
            "data": data | {"classes": self.classes, "max_tokens": self.max_tokens, "holdout": self._holdout or None}
        }

    def train_hashes(self) -> None:
        return None


def _padded(tokenizer: Tokenizer, samples: Sequence[tuple[Encoded, int]]) -> list[Tensor]:
    tokens, labels = zip(*samples, strict=True)
    return [*tokenizer.padded(tokens), torch.tensor(labels)]


class SentenceModule(TaskModule):
    monitored = "val/top1"
    lower_is_better = False

    @staticmethod
    def objective(network: Any, ids: Tensor, types: Tensor, real: Tensor, labels: Tensor) -> tuple[Tensor, Extras]:
        logits, extras = network.forward_with_extras(TokenBatch(ids, types, real))
        return cross_entropy(logits.float(), labels), extras

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> dict[str, Tensor]:
        *tokens, labels = batch
        logits = self.network(TokenBatch(*tokens)).float()
        losses = cross_entropy(logits, labels, reduction="none")
        return {"val/loss": losses, "val/top1": 100.0 * (logits.argmax(1) == labels)}


@register_task("text_classification")
class TextClassification(Task):
    backbone = HFTextClassifier.architecture
    data_config = TextData
    module_class = SentenceModule
    eval_options = ("root", "val_split", "holdout", "text_columns", "label_column", "labels", "max_tokens")

    def __init__(self, config: TaskConfig) -> None:
        model = {key: value for key, value in config.model.items() if (key, value) != ("image_size", None)}
        super().__init__(replace(config, model=model))  # `model=hf` also has the options of an image model.

    def _choose_backbone(self, name: object) -> type[Backbone]:
        """`model=hf` stands for the classifier of either input."""
        return super()._choose_backbone(self.backbone if name == "hf" else name)

    def datamodule(self, trainer: TrainerConfig, parent: Parent | None) -> SentenceDataModule:
        return SentenceDataModule(self.data, self.shape.text_tokenizer, trainer)

    def model(self, network: Backbone, data: SentenceDataModule) -> TextClassifier:
        return TextClassifier(network, data.classes, data.max_tokens)

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> SentenceSubject:
        data = cls.data_config(**cls.data_options(trained, changes))
        if data.holdout:
            require_same_training_data(trained, data.train().fingerprint)
        same_split = was_chosen_on(trained, lambda: data.validation().hashes())
        is_own_data = bool(trained) and Path(str(data.root)).resolve() == Path(str(trained.get("root"))).resolve()
        is_own_data |= bool(trained) and "root" not in changes
        return SentenceSubject(model, data, same_split, trained.get("fingerprint"), trained.get("pairs"), is_own_data)

    @classmethod
    def validation_hashes(cls, subject: SentenceSubject) -> np.ndarray:
        return subject.data.validation().hashes()
