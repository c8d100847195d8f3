import torch

from robust_attention.robustness.attacks.deepwordbug import deepwordbug

OPTIONS = {"unknown": "[UNK]", "max_edits": 30, "seed": 0}


class Counter:
    """Class 1 for as long as the last sentence has a word of praise."""

    def __init__(self):
        self.batches = []

    def __call__(self, samples):
        self.batches.append(samples)
        praise = torch.tensor([2.0 * sample[-1].count("superb") + sample[-1].count("lovely") for sample in samples])
        return torch.stack([torch.full_like(praise, 0.5), praise], 1).softmax(1)


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def test_it_changes_the_words_that_matter_and_counts_its_queries():
    predict, samples = Counter(), [("a superb premise", "The film is lovely, and superb!"), ("dull",)]
    broken, wrong = deepwordbug(predict, samples, [1, 1], [0, 1], **OPTIONS)
    assert (broken.was_right, broken.is_right, broken.sample[0]) == (True, False, "a superb premise")
    assert broken.sample[1].startswith("The film is ")
    assert 2 <= edit_distance(broken.sample[1], samples[0][1]) <= 4
    assert all("lovely" in query[1] for query in predict.batches[2])  # The stronger word goes first.
    assert wrong == (("dull",), False, False, 1, 0)
    assert broken.queries + wrong.queries == sum(map(len, predict.batches))


def test_it_keeps_to_its_limit():
    sample = (" ".join(["lovely"] * 12),)
    (attacked,) = deepwordbug(Counter(), [sample], [1], [0], **OPTIONS | {"max_edits": 5})
    assert attacked.is_right
    assert 3 <= edit_distance(attacked.sample[0], sample[0]) <= 5


def test_a_samples_result_depends_on_its_index_and_the_seed_alone():
    samples = [(f"lovely and superb number{number}",) for number in range(6)]
    together = deepwordbug(predict := Counter(), samples, [1] * 6, range(6), **OPTIONS)
    assert len(predict.batches) == 4
    assert together[4:] == deepwordbug(Counter(), samples[4:], [1, 1], [4, 5], **OPTIONS)
    assert together != deepwordbug(Counter(), samples, [1] * 6, range(6), **OPTIONS | {"seed": 1})
