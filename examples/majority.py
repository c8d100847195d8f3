"""A task in one file: name the most frequent symbol of a made-up sequence.

python train.py plugins=examples/majority.py task=majority attention=rpc suite=scrambled
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

from robust_attention import register_backbone, register_metric, register_suite, register_task
from robust_attention.attention import AttentionLayer, Site
from robust_attention.models import Backbone, BackboneConfig
from robust_attention.models.blocks import Block, Extras, run_blocks
from robust_attention.robustness.suites import DatasetSuite
from robust_attention.tasks import Task, TaskDataModule, TaskModule

SYMBOLS, LENGTH = 4, 15


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """The `data.*` options."""

    train_size: int = 1024
    val_size: int = 256

    def split(self, name: str) -> TensorDataset:
        size, seed = (self.train_size, 0) if name == "train" else (self.val_size, 1)
        symbols = torch.randint(SYMBOLS, (size, LENGTH), generator=torch.Generator().manual_seed(seed))
        return TensorDataset(symbols, one_hot(symbols, SYMBOLS).sum(1).argmax(1))


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(BackboneConfig):
    """The `model.*` options."""

    width: int = 32
    depth: int = 2
    heads: int = 2

    def site(self, layer: int) -> Site:
        return Site(self.heads, self.width // self.heads, LENGTH, layer)


@register_backbone("sequence_encoder")
class SequenceEncoder(Backbone):
    """A transformer that takes any attention variant, and classifies the mean of its tokens."""

    config_class = EncoderConfig

    def __init__(self, shape: EncoderConfig, outputs: int, attention: Mapping[str, Any]) -> None:
        super().__init__(shape, outputs, attention)
        self.embedding = nn.Embedding(SYMBOLS, shape.width)
        layers = (AttentionLayer(shape.site(layer), self.plan) for layer in range(shape.depth))
        self.blocks = nn.ModuleList(Block(layer, mlp_ratio=2, dropout=0.1) for layer in layers)
        self.head = nn.Linear(shape.width, outputs)

    def forward_with_extras(self, symbols: Tensor) -> tuple[Tensor, Extras]:
        tokens, extras = run_blocks(self.blocks, self.embedding(symbols))
        return self.head(tokens.mean(1)), extras

    def example_input(self) -> Tensor:
        return torch.zeros(1, LENGTH, dtype=torch.int64)


def errors(logits: Tensor, labels: Tensor) -> Tensor:
    return 100.0 * (logits.argmax(1) != labels)


class MajorityModule(TaskModule):
    monitored = "val/error"
    lower_is_better = True

    @staticmethod
    def objective(network: Backbone, symbols: Tensor, labels: Tensor) -> tuple[Tensor, Extras]:
        logits, extras = network.forward_with_extras(symbols)
        return cross_entropy(logits.float(), labels), extras

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        logits, labels = self.model(batch[0]).float(), batch[1]
        return {"val/loss": cross_entropy(logits, labels, reduction="none"), "val/error": errors(logits, labels)}


@register_task("majority")
class Majority(Task):
    """Name the most frequent symbol."""

    backbone = "sequence_encoder"
    data_config = Sequences
    module_class = MajorityModule
    defaults = {"batch_size": 64, "data": {"workers": 0}, "trainer": {"max_epochs": 5}}  # noqa: RUF012

    def datamodule(self, trainer: Any, parent: Any) -> TaskDataModule:
        return TaskDataModule(trainer, self.data.split("train"), self.data.split("val"), outputs=SYMBOLS)


register_metric("error", title="error rate", lower_is_better=True)


@register_suite("clean")
class Clean(DatasetSuite):
    """The validation sequences as they are."""

    tasks = ("majority",)

    def dataset(self, subject: Any) -> TensorDataset:
        return subject.data.split("val")

    def score_batch(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"error": errors(model(batch[0]), batch[1])}


@register_suite("scrambled")
@dataclass(frozen=True, kw_only=True)
class Scrambled(Clean):
    """The same, with a share of the symbols drawn again."""

    share: float = 0.2

    def dataset(self, subject: Any) -> TensorDataset:
        symbols, labels = super().dataset(subject).tensors
        generator = torch.Generator().manual_seed(self.seed)
        redrawn = torch.rand(symbols.shape, generator=generator) < self.share
        noise = torch.randint(SYMBOLS, symbols.shape, generator=generator)
        return TensorDataset(noise.where(redrawn, symbols), labels)
