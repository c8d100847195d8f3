"""The perplexity of a language model that has its own tokenizer, for each token and for each word."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robust_attention.data.hub import split_name
from robust_attention.data.text.words import whole_lines
from robust_attention.errors import UserError
from robust_attention.robustness.text_cells import TextCell
from robust_attention.robustness.trials import Trial


@dataclass(frozen=True, kw_only=True)
class _SubwordTrial(Trial):
    words: int  # in the text of its first cell

    def metrics(self, outcomes: Mapping[str, Any]) -> dict[str, float]:
        scored, *references = (cell.name for cell in self.cells)
        try:
            metrics = outcomes[scored].metrics | {"word_perplexity": math.exp(outcomes[scored].loss / self.words)}
        except OverflowError:
            raise UserError("The perplexity per word is not finite; give a text with spaces between words.") from None
        return metrics | {f"{name}_perplexity": outcomes[name].metrics["perplexity"] for name in references}


def subword_trial(suite: Any, subject: Any, texts: Mapping[str, Iterable[str]], protocol: dict[str, Any]) -> Trial:
    """`texts` has the lines of each cell. The first is scored, and the others are references."""
    if subject.data.val_split is not None:
        raise UserError("A Hugging Face language model is scored on one split; name it with data.test_split.")
    tokenizer, split, words, tokens = subject.model.tokenizer, split_name(subject.data.test_split), 0, 0
    cells: list[TextCell] = []
    for name, lines in texts.items():
        text = "".join(line.removesuffix("\n") + "\n" for line in whole_lines(lines))
        ids, ends = tokenizer.encode_text(text)
        if len(ids) < 2:
            raise UserError(f"The {split} split has fewer than two tokens; give a longer text.")
        cell = suite.cell(subject, name, np.array(ids, np.int32), reference=bool(cells))
        cells.append(replace(cell, bos=tokenizer.bos) if len(cell.ids) > cell.context + 1 else cell)
        if len(cells) == 1:
            scored = text if len(cells[0].ids) == len(ids) else text[: ends[len(cells[0].ids) - 1]]
            words, tokens = max(len(scored.split()) + scored.count("\n"), 1), len(ids)
    return _SubwordTrial(
        suite=suite.name,
        protocol={
            "split": split,
            "tokens": len(cells[0].ids),
            "words": words,
            "context": cells[0].context,
            "stride": cells[0].stride,
            "vocabulary_size": len(tokenizer),
            "tokenizer": tokenizer.fingerprint,
            **({} if cells[0].bos is None else {"bos": True}),
            **protocol,
        },
        cells=cells,
        words=words,
        missing=[f"a limit of the first {suite.samples:,} tokens"] if len(cells[0].ids) < tokens else [],
        notes=[
            f"The {len(cells[0].ids):,} tokens make {words:,} words, with each line's end as one. "
            "Only the perplexity per word compares across tokenizers."
        ],
    )
