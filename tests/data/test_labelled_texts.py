import csv
import gzip
import json
from pathlib import Path

import datasets
import pytest

from robust_attention import UserError
from robust_attention.data.text.labelled import LabelledTexts, TextData

ROWS = [('"Good", he said; très bien', "1"), ("NA", "0"), ('an open " quote', "1")]


def write_csv(name, delimiter=",", encoding="utf-8", quoting=csv.QUOTE_MINIMAL):
    with Path(name).open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows([("Text", "Label"), *ROWS, ("", "")])


def write_parquet(folder):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    whole = datasets.Dataset.from_list([{"sentence": text, "label": int(label)} for text, label in ROWS], features)
    for index in range(2):
        whole.shard(2, index).to_parquet(f"{folder}/validation-0000{index}-of-00002.parquet")


TSV = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
FORMS = {
    "tsv": lambda: Path("dev.tsv").write_text(TSV),
    "windows": lambda: Path("Dev.TSV").write_text(TSV + "\n", "utf-8-sig", newline="\r\n"),
    "gzip": lambda: Path("val.tsv.gz").write_bytes(gzip.compress(TSV.encode())),
    "csv": lambda: write_csv("valid.csv"),
    "spreadsheet": lambda: write_csv("dev.csv", ";", "utf-8-sig"),
    "quoted": lambda: write_csv("dev.tsv", "\t", quoting=csv.QUOTE_ALL),
    "jsonl": lambda: Path("dev.jsonl").write_text(
        "\n".join(json.dumps({"label": float(y), "text": x}) for x, y in ROWS)
    ),
    "fasttext": lambda: Path("sst_dev.txt").write_text("".join(f"__label__{y}\t{x}\n" for x, y in ROWS)),
    "parquet": lambda: write_parquet("data"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    FORMS[form]()
    data = TextData(root=".").validation()
    assert list(zip(data.texts, data.labels, strict=True)) == [((text,), label) for text, label in ROWS]
    assert data.classes == (["neg", "pos"] if form == "parquet" else ["0", "1"])


def test_a_hub_name_is_read_through_datasets():
    write_parquet("set/data")
    assert TextData(root=f"hf:{Path('set').absolute()}").validation().classes == ["neg", "pos"]


def test_columns_are_found_or_named():
    Path("dev.tsv").write_text("index\tquestion\tsentence\tlabel\tstars\n0\twho\tshe\tentailment\t5\n")
    assert TextData(root=".").validation().texts == [("who", "she")]
    named = TextData(root="dev.tsv", text_columns="sentence", label_column="stars").validation()
    assert (named.texts, named.labels) == ([("she",)], ["5"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dev.tsv", "index\tsentence\n0\tgood\n", "has no labels.*choose a labelled split with data.val_split"),
        ("dev.jsonl", '{"text": "a", "label": -1}', "has no labels"),
        ("dev.tsv", "text\tlabel\na\tb\t1\n", "line 2 has 3 field"),
        ("dev.csv", 'text,label\n"a,1\n', "line 2 cannot be read"),
        ("dev.tsv", "good\t1\nbad\t0\n", "needs a header line"),
        ("dev.tsv", "text\tlabel\na\t3.8\n", "has the label 3.8"),
        ("dev.tsv", "text\tlabel\n", "has no samples"),
        ("dev.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "la', "line 2 is no JSON"),
        ("dev.jsonl", '{"text": "a", "label": 1}\n{"label": 1}', "line 2 has no text"),
        ("dev.txt", "__label__a __label__b text\n", "must start with one __label__"),
        ("dev.txt", "__label__a,good film\n", "and a space"),
        ("dev.csv", "text,label\n,1\n,0\n", "the column text is empty"),
        ("dev.parquet", "PAR1", "cannot be read"),
        ("dev-00000-of-00002.parquet", "", "Of the 2 shards"),
        ("test.tsv", "", "has no split 'dev'"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        TextData(root=".").validation()


def test_two_files_of_a_split_need_a_choice():
    for name in ("dev_matched.tsv", "dev_mismatched.tsv"):
        Path(name).write_text(TSV)
    with pytest.raises(UserError, match=r"set data\.val_split to the name of one"):
        TextData(root=".").validation()
    assert TextData(root=".", val_split="dev_mismatched").validation().origin == "dev_mismatched.tsv"


@pytest.mark.parametrize(
    ("labels", "names", "classes", "given", "rows"),
    [
        ("positive negative", (), "NEGATIVE POSITIVE", None, [1, 0]),
        ("1 0", (), "NEGATIVE POSITIVE", None, [1, 0]),
        ("1 0", ("positive", "negative"), "NEGATIVE POSITIVE", None, [0, 1]),
        ("1 0", ("neg", "pos"), "0 1", None, [1, 0]),
        ("1 0", ("neg", "pos"), "NEGATIVE POSITIVE", None, None),
        ("1 0", ("neg", "pos"), "NEGATIVE POSITIVE", ["neg", "pos"], [1, 0]),
        ("1 0", (), "NEGATIVE POSITIVE", [1, 0], [0, 1]),
        ("1 2 5", (), "NEGATIVE POSITIVE", None, None),
        ("0 1 2", (), "1 2 3", None, None),
    ],
)
def test_labels_meet_a_models_classes_by_name_or_by_place(labels, names, classes, given, rows):
    data = LabelledTexts("dev.tsv", [], labels.split(), names)
    if rows is None:
        with pytest.raises(UserError, match=r"are not the model's .* give data\.labels=\["):
            data.rows_in(classes.split(), given, "data.labels")
    else:
        assert data.rows_in(classes.split(), given, "data.labels")[0] == rows
