"""A language model together with its vocabulary."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from robust_attention.errors import UserError
from robust_attention.models.decoder import Decoder
from robust_attention.options import require_integer
from robust_attention.vocabulary import END, Vocabulary, split_lines, tokenise
from robust_attention.windows import Windows

_WINDOWS_AT_ONCE = 16


class LanguageModel(nn.Module):
    def __init__(self, network: Decoder, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.network, self.vocabulary = network, vocabulary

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
        if stride is not None and require_integer("stride", stride) > context:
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
