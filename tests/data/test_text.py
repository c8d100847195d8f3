import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_attention import limits
from robust_attention.data.text import tokens
from robust_attention.data.text.corpus import Corpus
from robust_attention.data.text.tokens import encode, encode_for_training
from robust_attention.data.text.wikitext import why_not_comparable
from robust_attention.data.text.words import UNKNOWN, Vocabulary, Windows, tokenise
from robust_attention.errors import UserError
from robust_attention.robustness.attacks.word_swap import swap_words

TEXT = " \n = Café b = \n b b Café\n"
WORDS = ["<eos>", "=", "Café", "b", "=", "<eos>", "b", "b", "Café", "<eos>"]


def saved(content, name="train.txt"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content)
    return Corpus(root=".")


def as_parquet(text, file):
    """As on the Hub: a blank line is an empty row, and any other keeps its end."""
    rows = [line if line.strip() else "" for line in text.splitlines(keepends=True)]
    Path(file).parent.mkdir(exist_ok=True, parents=True)
    datasets.Dataset.from_dict({"text": rows}).to_parquet(file)


def words_of(text):
    stream, vocabulary = encode_for_training(text)
    assert encode(text, vocabulary).fingerprint == stream.fingerprint
    return [vocabulary.words[index] for index in stream.ids]


@pytest.mark.parametrize("name", ["train.txt", "wiki.train.tokens", "wikitext-103/wiki.train.tokens"])
@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT[:-1]], ids=repr)
def test_a_file_gives_the_same_tokens_however_it_was_saved(name, text):
    assert words_of(saved(text.encode(), name).train()) == WORDS


@pytest.mark.parametrize("root", ["someone/text", "hf:someone/text"])
def test_parquet_and_a_hub_name_give_them_too(root):
    as_parquet(TEXT, "someone/text/data/train-00000-of-00001.parquet")
    assert words_of(Corpus(root=root).train()) == WORDS


def test_shards_are_read_in_the_order_of_their_numbers_and_anew_when_one_changes():
    for number in range(11):
        as_parquet(f"w{number}", f"train-{number}.parquet")
    assert words_of(Corpus(root=".").train())[::2] == [f"w{number}" for number in range(11)]
    before = Path("train-0.parquet").stat()
    as_parquet("x0", "train-0.parquet")
    os.utime("train-0.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert words_of(Corpus(root=".").train())[0] == "x0"


def test_bad_parquet_splits_are_named():
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array([b"caf\xe9"]).view("string")}), "train.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array([], "string")}), "valid.parquet")
    corpus = Corpus(root=".")
    for split, message in ((corpus.train, "not UTF-8"), (corpus.validation, "no rows"), (corpus.test, "test_split")):
        with pytest.raises(UserError, match=message):
            encode_for_training(split())


def test_two_versions_in_one_folder_are_not_joined():
    for version in ("wikitext-103-v1", "wikitext-103-raw-v1"):
        as_parquet(TEXT, f"{version}/train-00000-of-00001.parquet")
    with pytest.raises(UserError, match="several versions"):
        Corpus(root=".").train()


def test_the_vocabulary_is_the_training_texts_by_falling_frequency():
    _, vocabulary = encode_for_training(saved(TEXT.encode()).train())
    assert vocabulary.words == ("<eos>", "b", "=", "Café", "<unk>")
    assert encode(saved(b"B b", "test.txt").test(), vocabulary).ids.tolist() == [4, 1, 0]


def test_ranks_encode_once_and_a_changed_or_damaged_file_is_noticed(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", str(tmp_path / "cache"))
    calls, learn = [], tokens._learn
    monkeypatch.setattr(tokens, "_learn", lambda *arguments: calls.append(1) or learn(*arguments))
    text = saved(b"a a b").train()
    with ThreadPoolExecutor(4) as pool:
        streams = [stream for stream, _ in pool.map(encode_for_training, [text] * 4)]
    assert len(calls) == 1
    assert isinstance(streams[0].ids, np.memmap)

    streams[0].file.write_bytes(streams[0].file.read_bytes()[:-4])
    assert words_of(text) == ["a", "a", "b", "<eos>"]
    before = Path("train.txt").stat()
    saved(b"a b b")
    os.utime("train.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert words_of(text) == ["a", "b", "b", "<eos>"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no words"),
        (b" \n\n", "no words"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        ("a b".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(content, message):
    with pytest.raises(UserError, match=rf"train\.txt .*{message}"):
        encode_for_training(saved(content).train())


@pytest.mark.parametrize(("split", "count"), [("valid", 217_646), ("test", 245_569)])
def test_wikitext_has_its_published_counts_and_its_lookalikes_are_told_apart(sample_data, split, count):
    def stream(root):
        return encode_for_training(Corpus(root=str(root), train_split=split).train())[0]

    text = (sample_data / f"wikitext-103/wiki.{split}.tokens").read_text()
    as_parquet(text, f"parquet/{split}-00000-of-00001.parquet")
    saved(text.replace("<unk>", "rare").encode(), f"raw/wiki.{split}.raw")
    real = stream(sample_data / "wikitext-103")
    assert (len(real.ids), real.fingerprint) == (count, stream("parquet").fingerprint)
    assert why_not_comparable(real, 267_735) is None
    assert "33,278 words" in why_not_comparable(real, 33_278)
    assert "WikiText-2" in why_not_comparable(stream(sample_data / "wikitext-2"), 267_735)
    saved(text.replace("\n \n", "\n").encode(), f"squeezed/{split}.txt")
    assert "with its blank ones" in why_not_comparable(stream("squeezed"), 267_735)
    assert "-raw" in why_not_comparable(stream("raw"), 267_735)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(count=st.integers(2, 40), context=st.integers(1, 9), overlap=st.integers(0, 8))
def test_every_token_but_the_first_is_a_target_once(count, context, overlap):
    windows, found = Windows(np.arange(count), context, max(context - overlap, 1)), []
    for inputs, targets in (windows[index] for index in range(len(windows))):
        scored = targets >= 0
        assert scored.any()
        assert (inputs[scored] + 1 == targets[scored]).all()
        found += targets[scored].tolist()
    assert found == list(range(1, count))


def test_word_swap_takes_a_share_of_each_line_but_no_stop_word():
    vocabulary = Vocabulary(["<eos>", "<unk>", "AAA", "The", "cat", ","])
    lines = ["The cat , " * 100, "The cat ,", "The , <unk>", ""]
    ids, words, swapped = swap_words(lines, vocabulary, 0.026, seed=0)
    assert (swapped.sum(), words.sum()) == (5 + 1, 200 + 2 + 2)
    assert np.bincount(ids).tolist() == [4, 1, 6, 102, 95, 102]
    assert ids[301:305].tolist() == [3, 2, 5, 0]
    assert np.array_equal(ids, swap_words(lines, vocabulary, 0.026, seed=0)[0])
    assert not np.array_equal(ids, swap_words(lines, vocabulary, 0.026, seed=1)[0])


def test_a_long_line_is_read_in_parts_and_gives_the_same_tokens(monkeypatch):
    Path("train.txt").write_text("ant bee  cat dog, eel fox\n" * 3 + "seven eight nine ten")

    def read():
        lines = list(Corpus(root=".").train().lines())
        tokens = [token for line in lines for token in tokenise(line)]
        swapped = swap_words(lines, Vocabulary([UNKNOWN, *set(tokens)]), 0.5, 0).swapped.tolist()
        return max(map(len, lines)), tokens, swapped

    longest, *whole = read()
    monkeypatch.setattr(limits, "WORD_CHARACTERS", 8)
    longest_part, *in_parts = read()
    assert in_parts == whole
    assert longest_part < 16 < longest
