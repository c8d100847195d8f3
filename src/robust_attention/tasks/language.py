"""Word-level language modelling."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchmetrics import MeanMetric

from robust_attention.data.text.corpus import Corpus, Text
from robust_attention.data.text.tokens import TokenStream, encode, encode_for_training
from robust_attention.data.text.words import Windows, whole_lines
from robust_attention.errors import UserError
from robust_attention.models import Backbone, LanguageModel
from robust_attention.models.adaptive_softmax import cluster_edges, mark_tails_dynamic, tail_rows
from robust_attention.models.blocks import Extras
from robust_attention.models.decoder import Decoder, DecoderConfig
from robust_attention.models.parents import Parent
from robust_attention.robustness.subject import TextSubject
from robust_attention.runs.identity import hashes_of, was_chosen_on
from robust_attention.tasks.base import Task, register_task
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig


class _Segments(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by `RankSampler`'s (index, seed). Each process maps the file for itself."""

    def __init__(self, stream: TokenStream, context: int) -> None:
        self._stream, self._context = stream, context

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self._stream.ids, self._context, self._context)

    def __getitem__(self, draw: tuple[int, int]) -> tuple[Tensor, Tensor]:
        return self._windows[draw[0]]


def _with_tail_rows(edges: Sequence[int], padded: bool, samples: Any) -> list[Tensor]:
    """Finding each tail's rows on the device would make every step wait for it."""
    tokens, targets = default_collate(samples)
    return [tokens, targets, *tail_rows(edges, targets.flatten(), padded)]


class TextDataModule(TaskDataModule):
    takes_seeds = True

    def __init__(self, corpus: Corpus, shape: DecoderConfig, config: TrainerConfig) -> None:
        texts, context, batch = (corpus.train(), corpus.validation()), shape.context, config.batch.size
        self.tokens, self.vocabulary = train, vocabulary = encode_for_training(texts[0])
        validation = Windows(encode(texts[1], vocabulary).ids, context, context)
        segments = (len(train.ids) - 1) // context
        if segments < batch:
            raise UserError(
                f"{texts[0].name} has {len(train.ids):,} tokens, and one batch of {batch} × {context} needs "
                f"{batch * context + 1:,}; lower batch_size or model.context."
            )
        sizes = segments, len(validation)
        super().__init__(config, _Segments(train, context), validation, len(vocabulary), sizes=sizes)
        edges = cluster_edges(len(vocabulary), shape.cutoffs)
        self.collate = partial(_with_tail_rows, edges, config.compilation.enabled)
        self.summary = (
            f"{len(train.ids):,} training and {len(validation.tokens):,} validation tokens; "
            f"a vocabulary of {len(vocabulary):,}, cut at {edges[1:-1]}"
        )

    def settings(self) -> dict[str, Any]:
        return {"data": {"fingerprint": self.tokens.fingerprint, "vocabulary": self.vocabulary.fingerprint}}

    def train_hashes(self) -> None:
        return None


class LanguageModule(TaskModule):
    model: LanguageModel
    monitored = "val/perplexity"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._validation_loss = MeanMetric(nan_strategy="disable")

    @staticmethod
    def objective(network: Decoder, tokens: Tensor, targets: Tensor, *tail_rows: Tensor) -> tuple[Tensor, Extras]:
        """Every target counts."""
        hidden, extras = network.features(tokens)
        rows = tail_rows or None
        return network.head.losses(
            hidden.flatten(0, 1), network.embedding.weight, targets.flatten(), rows
        ).mean(), extras

    def loss(self, batch: Sequence[Tensor]) -> tuple[Tensor, Extras]:
        if self.config.compilation.enabled:
            mark_tails_dynamic(batch[2:])
        return self.objective(self.model.network, *batch)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._validation_loss.update(self.model.network.losses(*batch)[0])

    def validation_metrics(self) -> dict[str, float]:
        loss = self._validation_loss.compute()
        self._validation_loss.reset()
        return {"val/loss": loss.item(), "val/perplexity": loss.double().exp().item()}


@register_task("wikitext103")
class LanguageModelling(Task):
    backbone = "decoder"
    data_config = Corpus
    module_class = LanguageModule
    eval_options = ("root", "val_split", "test_split")

    def datamodule(self, trainer: TrainerConfig, parent: Parent | None) -> TextDataModule:
        return TextDataModule(self.data, self.shape, trainer)

    def model(self, network: Backbone, data: TextDataModule) -> LanguageModel:
        return LanguageModel(network, data.vocabulary)

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> TextSubject:
        corpus = cls.data_config(**cls.data_options(trained, changes))

        def chose_weights(text: Text) -> bool:
            return was_chosen_on(trained, partial(_line_hashes, text))

        return TextSubject(model, corpus, chose_weights, trained.get("fingerprint"))

    @classmethod
    def validation_hashes(cls, subject: TextSubject) -> np.ndarray:
        return _line_hashes(subject.data.validation())


def _line_hashes(text: Text) -> np.ndarray:
    lines = (line.split() for line in whole_lines(text.lines()))
    return hashes_of(" ".join(words).encode() for words in lines if words)
