"""DeepWordBug (Gao et al., arXiv:1801.04354): typing mistakes in the words that matter most, found by queries alone."""

import random
import re
import string
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from robust_attention.hashing import derive_seed

Sample = tuple[str, ...]  # Of a pair, the second sentence is attacked.
Predict = Callable[[list[Sample]], Tensor]  # gives class probabilities, on the CPU

_WORD = re.compile(r"(\w+(?:['’-]\w+)*)")


class Attacked(NamedTuple):
    sample: Sample  # as the attack left it
    was_right: bool
    is_right: bool
    queries: int  # with the first, of the unchanged sample
    prediction: int


def deepwordbug(
    predict: Predict,
    samples: Sequence[Sample],
    labels: Sequence[int],
    indices: Sequence[int],
    *,
    unknown: str,
    max_edits: int,
    seed: int,
    seen: Sequence[int] | None = None,
) -> list[Attacked]:
    """Attacks the samples side by side, so that their queries share batches.

    Args:
        indices: each sample's place in its data set. Its draws depend on that and on `seed` alone.
        unknown: the model's token for an unknown word.
        max_edits: a limit on the edit distance from the sample.
        seen: for each sample, the characters of its last sentence that the model gets. Only those words are attacked.
    """
    searches = {}
    for place, (sample, label, index) in enumerate(zip(samples, labels, indices, strict=True)):
        draws, end = random.Random(derive_seed("deepwordbug", seed, index)), seen[place] if seen else len(sample[-1])
        searches[place] = _search(sample, label, end, unknown, max_edits, draws)
    asked, finished = {place: next(search) for place, search in searches.items()}, {}
    while asked:
        answers = predict([query for queries in asked.values() for query in queries])
        for place, own in zip(list(asked), answers.split([len(one) for one in asked.values()]), strict=True):
            try:
                asked[place] = searches[place].send(own)
            except StopIteration as end:
                finished[place] = end.value
                del asked[place]
    return [finished[place] for place in searches]


def _search(
    sample: Sample, label: int, seen: int, unknown: str, max_edits: int, draws: random.Random
) -> Generator[list[Sample], Tensor, Attacked]:
    """Yields its queries, and is sent their probabilities."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    parts = _WORD.split(sample[-1])  # The words are at the odd places.
    starts = [0, *accumulate(map(len, parts))]

    def with_word(place: int, word: str) -> Sample:
        return *sample[:-1], "".join([*parts[:place], word, *parts[place + 1 :]])

    (current,) = yield [sample]
    if not _is_right(current, label):
        return Attacked(sample, False, False, 1, int(current.argmax()))
    places = [
        at
        for at in range(1, len(parts), 2)
        if starts[at] < seen and len(parts[at]) > 1 and parts[at].lower() not in ENGLISH_STOP_WORDS
    ]
    if not places:
        return Attacked(sample, True, True, 1, label)
    without = yield [with_word(place, unknown) for place in places]
    queries, edits = 1 + len(places), 0
    for rank in without[:, label].argsort(stable=True).tolist():
        place = places[rank]
        typos = {
            word: cost
            for word, cost in _typos(parts[place], draws)
            if word != parts[place] and edits + cost <= max_edits
        }
        if not typos:
            break
        found = yield [with_word(place, word) for word in typos]
        queries += len(typos)
        # A wrong answer comes first, and then the lowest probability of the label.
        best = min(range(len(typos)), key=lambda row: (_is_right(found[row], label), found[row, label]))
        if not _is_right(found[best], label) or found[best, label] < current[label]:
            parts[place], cost = list(typos.items())[best]
            current, edits = found[best], edits + cost
        if not _is_right(current, label):
            break
    return Attacked((*sample[:-1], "".join(parts)), True, _is_right(current, label), queries, int(current.argmax()))


def _is_right(probabilities: Tensor, label: int) -> bool:
    return bool(probabilities.isfinite().all()) and int(probabilities.argmax()) == label


def _typos(word: str, draws: random.Random) -> Iterator[tuple[str, int]]:
    """A swap of neighbours, a replacement, a deletion and an insertion, each with its edit distance."""
    at = draws.randrange(len(word) - 1)
    yield word[:at] + word[at + 1] + word[at] + word[at + 2 :], 2
    at = draws.randrange(len(word))
    yield word[:at] + draws.choice(string.ascii_letters) + word[at + 1 :], 1
    at = draws.randrange(len(word))
    yield word[:at] + word[at + 1 :], 1
    at = draws.randrange(len(word))
    yield word[:at] + draws.choice(string.ascii_letters) + word[at:], 1
