"""A model's tokenizer, in a form that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.models.hf.loading import reading
from robust_attention.runs.weight_source import WeightSource

Sentences = Sequence[str]  # one, or a pair


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]  # which sentence of a pair each token is of
    is_truncated: bool


class TokenBatch(NamedTuple):
    """Each is [B, N], padded on the right."""

    ids: Tensor
    types: Tensor
    real: Tensor

    def to(self, device: torch.device) -> "TokenBatch":
        return TokenBatch(*(tensor.to(device) for tensor in self))


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # the JSON of the `tokenizers` library
    pad_id: int
    unknown: str
    has_types: bool  # whether the model takes `token_type_ids`
    longest: int

    @classmethod
    def read(cls, source: WeightSource, config: Any) -> Self:
        with reading(source, "tokenizer") as transformers:
            own = transformers.AutoTokenizer.from_pretrained(source.location, config=config, trust_remote_code=False)
            backend = own.backend_tokenizer
            if backend.get_vocab_size() <= len(own.all_special_ids):  # Without files, it makes an empty one.
                raise FileNotFoundError("it has no vocabulary")
        backend.no_padding()
        backend.no_truncation()
        positions = getattr(config, "max_position_embeddings", own.model_max_length)
        if "roberta" in config.model_type:  # Its positions start after the padding's id.
            positions -= config.pad_token_id + 1
        candidates = getattr(config, "pad_token_id", None), own.pad_token_id, own.eos_token_id, 0
        return cls(
            backend.to_str(),
            next(one for one in candidates if one is not None),
            own.unk_token or "<unk>",
            "token_type_ids" in own.model_input_names and getattr(config, "type_vocab_size", 0) > 1,
            min(own.model_max_length, positions),
        )

    @cached_property
    def _backend(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_str(self.definition)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._backend.get_vocab())

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, samples: Sequence[Sentences], max_tokens: int) -> list[Encoded]:
        """With the model's special tokens. The longer sentence of a pair is cut first."""
        least = self._backend.num_special_tokens_to_add(True) + 2
        if not least <= max_tokens <= self.longest:
            raise UserError(f"data.max_tokens is {max_tokens:,}; for this model, give {least} to {self.longest:,}.")
        self._backend.no_truncation()
        inputs = [sample[0] if len(sample) == 1 else tuple(sample) for sample in samples]
        found = self._backend.encode_batch_fast(inputs)
        encoded = [Encoded(one.ids or [self.pad_id], one.type_ids or [0], False) for one in found]
        self._backend.enable_truncation(max_tokens)
        for index in (index for index, one in enumerate(encoded) if len(one.ids) > max_tokens):
            cut = self._backend.encode(*samples[index])
            encoded[index] = Encoded(cut.ids, cut.type_ids, True)
        return encoded

    @cached_property
    def bos(self) -> int | None:
        """The token that it puts in front of every text, if it does."""
        self._backend.no_truncation()
        found = self._backend.encode("a")
        return found.ids[0] if found.sequence_ids[:1] == [None] else None

    def seen_characters(self, sample: Sentences, max_tokens: int) -> int:
        """How much of the last sentence is left when the sample is cut to `max_tokens`."""
        self._backend.no_truncation()
        if len(self._backend.encode(*sample)) <= max_tokens:
            return len(sample[-1])
        self._backend.enable_truncation(max_tokens)
        found = self._backend.encode(*sample)
        places = zip(found.offsets, found.sequence_ids, strict=True)
        return max((end for (_, end), sentence in places if sentence == len(sample) - 1), default=0)

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of a whole text, and the place in it at which each token ends."""
        self._backend.no_truncation()
        found = self._backend.encode(text)
        return found.ids, [end for _, end in found.offsets]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as text."""
        return [self._backend.decode([one], skip_special_tokens=False) for one in ids]

    def padded(self, samples: Sequence[Encoded]) -> TokenBatch:
        longest = max(len(sample.ids) for sample in samples)
        return TokenBatch(
            torch.tensor([one.ids + [self.pad_id] * (longest - len(one.ids)) for one in samples]),
            torch.tensor([one.types + [0] * (longest - len(one.ids)) for one in samples]),
            torch.arange(longest) < torch.tensor([len(one.ids) for one in samples])[:, None],
        )
