"""Word-level language modelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchmetrics import MeanMetric

from robust_attention.core.text import Windows
from robust_attention.data.corpus import Corpus
from robust_attention.data.sampling import EpochOrder, seed_cpu
from robust_attention.data.tokens import TokenStream, encode, encode_for_training
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.models import LanguageModel
from robust_attention.models.adaptive_softmax import mark_tails_dynamic, tail_rows
from robust_attention.models.blocks import Extras
from robust_attention.models.decoder import Decoder, DecoderConfig
from robust_attention.models.parents import Parent
from robust_attention.training.module import TaskModule
from robust_attention.training.optimiser import EmaOptions, RateOptions
from robust_attention.training.trainer import TrainerConfig


@dataclass(frozen=True, kw_only=True)
class LanguageRecipe:
    """Making one checks every option, and reads no data."""

    task: str
    shape: DecoderConfig
    attention: Mapping[str, Any]
    data: Corpus
    optimiser: RateOptions
    ema: EmaOptions

    def __post_init__(self) -> None:
        self.shape.plan(self.attention).variants(self.shape.site)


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


class LanguageModelling(TaskModule):
    model: LanguageModel
    monitored = "val/perplexity"
    lower_is_better = True

    def __init__(self, recipe: LanguageRecipe, launch: TrainerConfig, parent: Parent | None = None) -> None:
        texts, context, batch = (recipe.data.train(), recipe.data.validation()), recipe.shape.context, launch.batch.size
        train, vocabulary = encode_for_training(texts[0])
        validation = Windows(encode(texts[1], vocabulary).ids, context, context)
        segments = (len(train.ids) - 1) // context
        if segments < batch:
            raise UserError(
                f"{texts[0].name} has {len(train.ids):,} tokens, and one batch of {batch} × {context} needs "
                f"{batch * context + 1:,}; lower batch_size or model.context."
            )
        order = EpochOrder(segments, batch, launch.seed, step_limit=launch.step_limit)
        seed_cpu(derive_seed("weights", launch.seed))
        model = LanguageModel(Decoder(recipe.shape, len(vocabulary), recipe.attention), vocabulary)
        super().__init__(
            model,
            _Segments(train, context),
            order,
            validation,
            len(validation),
            recipe.optimiser,
            recipe.ema,
            launch,
            parent,
        )
        self.summary = (
            f"{len(train.ids):,} training and {len(validation.tokens):,} validation tokens; "
            f"a vocabulary of {len(vocabulary):,}, cut at {model.network.head.edges[1:-1]}"
        )
        self.settings |= {
            "task": recipe.task,
            "data": {"fingerprint": train.fingerprint, "vocabulary": vocabulary.fingerprint},
        }
        self.collate = partial(_with_tail_rows, model.network.head.edges, launch.compilation.enabled)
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
        if self.launch.compilation.enabled:
            mark_tails_dynamic(batch[2:])
        return self.objective(self.model.network, *batch)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._validation_loss.update(self.model.network.losses(*batch)[0])

    def validation_metrics(self) -> dict[str, float]:
        loss = self._validation_loss.compute()
        self._validation_loss.reset()
        return {"val/loss": loss.item(), "val/perplexity": loss.double().exp().item()}
