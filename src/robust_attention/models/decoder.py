"""The causal transformer of the WikiText-103 experiments: post-norm, with sinusoids and a tied adaptive softmax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from robust_attention import limits
from robust_attention.attention import AttentionLayer, Site
from robust_attention.data.text.words import END, Vocabulary, Windows, split_lines, tokenise
from robust_attention.errors import UserError
from robust_attention.models.adaptive_softmax import AdaptiveSoftmax
from robust_attention.models.base import Backbone, BackboneConfig, Model, register_backbone
from robust_attention.models.blocks import Block, Extras, host_modules, run_blocks
from robust_attention.options import (
    Count,
    Positive,
    ShareBelowOne,
    require,
    require_multiple,
)

_INIT_STD = 0.02
_WINDOWS_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(BackboneConfig):
    """The `model.*` options; the defaults are the small published model's."""

    context: Count = 256
    width: Count = 128
    depth: Count = 16
    heads: Count = 8
    mlp_ratio: Positive = 16.0
    dropout: ShareBelowOne = 0.1
    attention_dropout: ShareBelowOne = 0.0
    cutoffs: Sequence[Count] = (20_000, 40_000, 200_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_multiple("model.width", self.width, "model.heads", self.heads)
        limits.require_at_most("model.context", self.context, limits.TOKENS, "give fewer tokens")
        if list(self.cutoffs) != sorted(set(self.cutoffs)):
            raise UserError(f"model.cutoffs is {self.cutoffs}; give a rising list, such as [2000,10000].")

    def site(self, layer: int) -> Site:
        return Site(self.heads, self.width // self.heads, self.context, layer, causal=True)


class LanguageModel(Model):
    """A decoder together with its vocabulary."""

    reads = "text"
    default_task = "wikitext103"

    def __init__(self, network: Backbone, vocabulary: Vocabulary) -> None:
        super().__init__(network)
        self.vocabulary = vocabulary

    def stored(self) -> dict[str, Any]:
        # One text, which loads far sooner than a list of a quarter of a million.
        return {"vocabulary": "\n".join(self.vocabulary.words)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], build: Callable[[int], Backbone]) -> Self:
        vocabulary = Vocabulary(stored["vocabulary"].split("\n"))
        return cls(build(len(vocabulary)), vocabulary)

    def run_example(self, device: torch.device) -> None:
        """On one whole context of the most frequent word."""
        tokens = torch.zeros(1, self.network.shape.context, dtype=torch.int64, device=device)
        self.network.losses(tokens, tokens)

    def probe_input(self, device: torch.device) -> Tensor:
        return torch.randint(len(self.vocabulary), (1, min(self.network.shape.context, 8))).to(device)

    def head_rows(self, source: "LanguageModel") -> None:
        if source.vocabulary.fingerprint != self.vocabulary.fingerprint:
            raise UserError("init_from names a model with another vocabulary; train on the text that it was made from.")

    def forward(self, tokens: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        """log p of each next word, [B, N, V], from token ids [B, N]."""
        return self.network(tokens, key_padding_mask)

    def encode(self, text: str) -> Tensor:
        """Token ids, with `<eos>` after every line and `<unk>` for a word that the model lacks."""
        tokens = (token for line in split_lines(text.removeprefix("\ufeff")) for token in tokenise(line))
        return torch.tensor(list(self.vocabulary.encode(tokens)), dtype=torch.int64)

    @torch.no_grad()
    def score(self, text: str, stride: int | None = None) -> Tensor:
        """log p of each token of `encode(text)`. The first is predicted as the start of a line.

        A text longer than the context is scored in disjoint segments, or in windows `stride` apart.
        """
        context, device = self.network.shape.context, self.network.embedding.weight.device
        if stride is not None and require("stride", stride, Count) > context:
            raise UserError(f"stride is {stride}, which would skip tokens; give at most the context, {context}.")
        if not isinstance(text, str) or not text.removeprefix("\ufeff"):
            raise UserError("score takes one text; give a word or more.")
        stream = np.concatenate([[self.vocabulary.ids[END]], self.encode(text).numpy()])
        batches = DataLoader(Windows(stream, context, stride or context), _WINDOWS_AT_ONCE, generator=torch.Generator())
        return -torch.cat(
            [self.network.losses(inputs.to(device), targets.to(device))[0] for inputs, targets in batches]
        )

    def perplexity(self, text: str, stride: int | None = None) -> float:
        return (-self.score(text, stride).double().mean()).exp().item()


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """All sines, then all cosines."""
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


@register_backbone("decoder")
class Decoder(Backbone):
    """Takes token ids [B, N], and a `key_padding_mask` that is true at padding."""

    config_class = DecoderConfig
    model_class = LanguageModel

    def __init__(self, shape: DecoderConfig, words: int, attention: Mapping[str, Any]) -> None:
        super().__init__(shape, words, attention)
        self.embedding = nn.Embedding(words, shape.width)
        self.drop = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(
            Block(
                AttentionLayer(shape.site(layer), self.plan, bias=False, dropout=shape.attention_dropout),
                shape.mlp_ratio,
                shape.dropout,
                post_norm=True,
                activation=nn.ReLU,
                norm_eps=1e-5,
            )
            for layer in range(shape.depth)
        )
        self.head = AdaptiveSoftmax(shape.width, words, shape.cutoffs)

        nn.init.normal_(self.head.cluster_weight, std=_INIT_STD)
        for module in host_modules(self):
            if isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm):
                nn.init.normal_(module.weight, mean=float(isinstance(module, nn.LayerNorm)), std=_INIT_STD)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    @property
    def label(self) -> str:
        return f"lm{self.shape.depth}x{self.shape.width}"

    def features(self, tokens: Tensor, key_padding_mask: Tensor | None = None) -> tuple[Tensor, Extras]:
        """Positions count up over the real tokens, so neither padding nor later tokens move them."""
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.shape[1] > self.shape.context:
            raise UserError(f"Give token ids as [B, N] with N at most {self.shape.context}; score() takes a text.")
        mask = key_padding_mask
        if mask is not None and (mask.dtype, mask.shape) != (torch.bool, tokens.shape):
            raise UserError(f"key_padding_mask must be booleans of shape {list(tokens.shape)}, true at padding.")
        if key_padding_mask is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        else:
            positions, tokens = (~key_padding_mask).cumsum(1) - 1, tokens.masked_fill(key_padding_mask, 0)
        x = self.embedding(tokens) * self.shape.width**0.5
        x = self.drop(x + sinusoids(positions, self.shape.width).to(x.dtype))
        x, extras = run_blocks(self.blocks, x, key_padding_mask)
        return self.drop(x), extras

    def losses(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        """−log p of each target that is not negative, as one flat tensor."""
        hidden, extras = self.features(tokens)
        scored = targets >= 0
        return self.head.losses(hidden[scored], self.embedding.weight, targets[scored]), extras

    def forward(self, tokens: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        """log p of each next word, [B, N, V]."""
        return self.head(self.features(tokens, key_padding_mask)[0], self.embedding.weight)
