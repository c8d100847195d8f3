"""Text models together with their tokenizer: a classifier, and a causal language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from robust_attention.errors import UserError
from robust_attention.models.base import Backbone, Model
from robust_attention.models.hf.tokenizer import Encoded, Sentences, Tokenizer

_EXAMPLE_TOKENS = 128


class TextClassifier(Model):
    """From a list of sentences, or of pairs, to logits [B, classes]."""

    reads = "sentences"
    default_task = "text_classification"

    def __init__(self, network: nn.Module, classes: Sequence[str], max_tokens: int) -> None:
        super().__init__(network)
        self.classes, self.max_tokens = tuple(classes), max_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self.network.shape.text_tokenizer

    def forward(self, texts: Sequence[str | Sentences]) -> Tensor:  # type: ignore[override]
        if isinstance(texts, str | Tensor) or not texts:
            raise UserError('A text classifier takes a list of sentences or of pairs; write model(["a sentence"]).')
        samples = [[text] if isinstance(text, str) else text for text in texts]
        return self.logits(self.tokenizer.encode(samples, self.max_tokens))

    def logits(self, samples: Sequence[Encoded]) -> Tensor:
        return self.network(self.tokenizer.padded(samples).to(next(self.parameters()).device))

    def stored(self) -> dict[str, Any]:
        return {"classes": list(self.classes), "max_tokens": self.max_tokens}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], build: Callable[[int], Backbone]) -> Self:
        return cls(build(len(stored["classes"])), stored["classes"], stored["max_tokens"])

    def run_example(self, device: torch.device) -> None:
        """On one sentence of 128 tokens, or of `max_tokens` if that is less."""
        self.logits(self.tokenizer.encode([["a " * _EXAMPLE_TOKENS]], min(self.max_tokens, _EXAMPLE_TOKENS)))

    def probe_input(self, device: torch.device) -> list[str]:
        return ["One sentence, which tells two models apart.", "And another."]

    def head_rows(self, source: "TextClassifier") -> list[int] | None:
        known = {name.casefold(): row for row, name in enumerate(source.classes)}
        names = [name.casefold() for name in self.classes]
        if known.keys() >= set(names):
            return [known[name] for name in names]
        # As in scoring, the labels 0, 1, … stand for the other side's classes in their order.
        places = [str(row) for row in range(len(names))]
        for numbered, named in ((names, list(known)), (list(known), names)):
            if numbered == places and len(named) == len(places) and not any(map(str.isdecimal, named)):
                return list(range(len(names)))
        return None


class SubwordLanguageModel(Model):
    """From token ids [B, N] to the logits of each next token, [B, N, V]."""

    reads = "subwords"
    default_task = "wikitext103"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.network.shape.text_tokenizer

    @property
    def vocabulary(self) -> NoReturn:
        raise UserError("This suite needs a model of whole words; score a Hugging Face model on clean or word_swap.")

    def stored(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.fingerprint}

    def run_example(self, device: torch.device) -> None:
        """On one whole context."""
        self(torch.zeros(1, self.network.shape.context, dtype=torch.int64, device=device))

    def probe_input(self, device: torch.device) -> Tensor:
        return torch.randint(len(self.tokenizer), (1, 8)).to(device)
