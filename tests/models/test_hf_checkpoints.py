"""`checkpoint=hf/…` and `init_from=hf/…`, against plain loops over transformers' own classes."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy

from robust_attention import evaluate, from_pretrained, load_model, load_results, swap_attention
from tests.commands import mistake, read, records, run, stored, suites
from tests.hf_models import WORDS, glue_folder, reviews, saved
from tests.layouts import class_folders

CPU = "trainer.accelerator=cpu", "data.workers=0"
SENTIMENT = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
TEXT_HEAD, IMAGE_HEAD = "AutoModelForSequenceClassification", "AutoModelForImageClassification"


def tuning(kind="distilbert", folder="."):
    data, parent = glue_folder(f"{folder}/sst"), saved(f"{folder}/parent", kind, scale=0.05)
    options = "task=text_classification", "batch_size=8", "data.max_tokens=16", "optim.lr=3e-3"
    return *CPU, *options, f"data.root={data}", f"init_from={parent}"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    variant = "attention=rpc", "attention.queries=true"
    run("train", *tuning(folder=folder), *variant, "trainer.max_epochs=8", run_dir=folder / "run")
    shutil.rmtree(folder / "parent")  # A checkpoint needs nothing of it.
    return folder / "run"


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
def test_a_text_classifier_equals_a_plain_loop(kind):
    checkpoint = saved("model", kind, TEXT_HEAD, **SENTIMENT)
    pairs = [(first, second, label) for (first, label), (second, _) in zip(reviews(20), reviews(20, 1), strict=True)]
    Path("dev.tsv").write_text("premise\thypothesis\tlabel\n" + "".join(f"{a}\t{b}\t{y}\n" for a, b, y in pairs))
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    model = getattr(transformers, TEXT_HEAD).from_pretrained("model")
    inputs = [tokenizer(a, b, truncation=True, max_length=12, return_tensors="pt") for a, b, _ in pairs]
    if kind == "gpt2":
        inputs = [{"input_ids": one["input_ids"]} for one in inputs]
    logits = torch.cat([model(**one).logits for one in inputs])

    ours = load_model(checkpoint)
    ours.max_tokens = 12
    torch.testing.assert_close(ours([pair[:2] for pair in pairs]), logits, atol=1e-4, rtol=0)
    printed = run(
        "eval", *CPU, "data.root=.", "data.max_tokens=12", "batch_size=7", checkpoint=checkpoint, run_dir="out"
    )
    right = "".join(str(int(row.argmax() == pair[2])) for row, pair in zip(logits, pairs, strict=True))
    assert records("out")[0]["per_sample"]["clean"]["correct"] == right
    assert f"{sum(len(tokenizer(a, b).input_ids) > 12 for a, b, _ in pairs)} of 20 samples are cut" in printed
    assert "0 is NEGATIVE, 1 is POSITIVE" in printed


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
        lambda: transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size={"height": 16, "width": 16}),
    ],
)
def test_an_image_classifier_equals_a_plain_loop(processor):
    checkpoint = saved("model", "vit", IMAGE_HEAD, id2label={0: "b", 1: "a"})
    processor().save_pretrained("model")
    class_folders(Path("images/val"), ["a", "b"], 8)
    model, files = getattr(transformers, IMAGE_HEAD).from_pretrained("model"), sorted(Path("images").rglob("*.*"))
    logits = model(**processor()([Image.open(file).convert("RGB") for file in files], return_tensors="pt")).logits
    right = [
        model.config.id2label[int(row.argmax())] == file.parent.name for row, file in zip(logits, files, strict=True)
    ]
    for swap in ([], ["attention=softmax"]):
        scores = evaluate(checkpoint, *CPU, "data.root=images", "suite=[clean,fgsm]", *swap)
        assert scores.value[0] == pytest.approx(100 * sum(right) / len(right))
        assert scores.query("suite == 'fgsm'").value.iloc[0] < scores.value[0]
    assert "→ softmax" in run("report", "runs")


def test_a_language_model_equals_a_plain_loop():
    checkpoint = saved("model", "llama", "AutoModelForCausalLM")
    text = "".join(f" {sentence} , w1\n" for sentence, _ in reviews(12))
    Path("text").mkdir()
    Path("text/test.txt").write_text(text)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    ids = transformers.AutoTokenizer.from_pretrained("model")(text, return_tensors="pt").input_ids[0]
    spans = [torch.cat([ids[:1], ids[start + 1 : start + 41]]) for start in range(0, len(ids) - 1, 40)]
    loss = sum(cross_entropy(model(span[None, :-1]).logits[0], span[1:], reduction="sum").item() for span in spans)

    run("eval", *CPU, "data.root=text", "suite=[clean,word_swap]", checkpoint=checkpoint, run_dir="out")
    clean, swapped = (suites("out")[name] for name in ("clean", "word_swap"))
    assert clean["metrics"]["perplexity"] == pytest.approx(math.exp(loss / (len(ids) - 1)), rel=1e-4)
    assert clean["metrics"]["word_perplexity"] == pytest.approx(math.exp(loss / (len(text.split()) + 12)), rel=1e-4)
    assert swapped["metrics"]["clean_perplexity"] == clean["metrics"]["perplexity"] != swapped["metrics"]["perplexity"]
    assert (clean["protocol"]["vocabulary_size"], len(clean["protocol"]["tokenizer"])) == (len(WORDS), 16)


def test_fine_tuning_learns_and_the_attacks_break_it(tuned):
    folder = shutil.copytree(tuned, "runs/tuned")
    items = [{"idx": 0, "sentence": "the plot was dull", "label": 0}, {"idx": 1, "sentence": "bad cast", "label": 1}]
    Path("dev.json").write_text(json.dumps({"sst2": items}))
    run("eval", *CPU, "suite=[deepwordbug,advglue]", "suites.advglue.root=.", checkpoint=folder)
    found = {name: summary["metrics"] for name, summary in suites(folder).items()}
    assert found["clean"]["top1"] == found["deepwordbug"]["clean_top1"] == 100
    assert found["deepwordbug"]["top1"] == pytest.approx(100 - found["deepwordbug"]["success_rate"])
    assert found["deepwordbug"]["top1"] < 70
    assert found["advglue"]["top1"] == 50
    assert "layer0/shrinkage_share" in str(read(Path(folder, "results.json"))["training"]["history"])

    run("eval", *CPU, "attention=pro", checkpoint=folder)
    assert "rpc queries=true → pro" in run("report", "runs")
    run("export", folder, "exported")
    assert load_model("exported")(["good film", "dull film"]).argmax(1).tolist() == [1, 0]
    assert str(tuned.parent) not in Path("exported/config.json").read_text()


def test_a_run_is_a_parent_without_the_published_model(tuned):
    data = f"data.root={tuned.parent}/sst", "data.max_tokens=16", "trainer.max_steps=1", "batch_size=8"
    run("train", *CPU, "task=text_classification", *data, "attention=softmax", init_from=tuned, run_dir="child")
    assert suites("child")["clean"]["metrics"]["top1"] > 90


@pytest.mark.parametrize("inputs", ["text", "images"])
def test_fine_tuning_resumes_exactly(inputs):
    if inputs == "text":
        job = *tuning("bert"), "attention=rpc", "activation_checkpointing=true"
    else:
        parent = saved("parent", "dinov2", scale=0.05)
        job = *CPU, "task=digits", f"init_from={parent}", "attention=scaled", "suites.clean.samples=8", "batch_size=8"
    job = *job, "trainer.max_epochs=2", "trainer.limit_train_batches=2", "trainer.limit_val_batches=1", "keep_every=1"
    run("train", *job, run_dir="whole")
    Path("broken/checkpoints").mkdir(parents=True)
    shutil.copy(min(Path("whole/checkpoints").glob("epoch*.ckpt")), "broken/checkpoints/last.ckpt")
    assert "step 2" in run("train", *job, run_dir="broken")
    torch.testing.assert_close(stored("broken")["state_dict"], stored("whole")["state_dict"], atol=0, rtol=0)
    parent = read("whole/results.json")["parent"]
    assert all("classifier" in name or ".variant." in name for name in parent["added"])
    assert len(parent["kept"]) > 40


def test_mistakes_are_named(monkeypatch):
    checkpoint, data = saved("model", "bert", TEXT_HEAD, **SENTIMENT), f"data.root={glue_folder('sst')}"
    Path("sst/test.tsv").write_text("index\tsentence\n0\tgood\n")
    Path("sst/five.txt").write_text("__label__5 good\n__label__1 bad\n")
    assert "has no labels" in mistake("eval", data, "data.val_split=test", checkpoint=checkpoint)
    assert "give data.labels=[" in mistake("eval", data, "data.val_split=five", checkpoint=checkpoint)
    run("eval", *CPU, data, "data.val_split=five", "data.labels=[1,5]", checkpoint=checkpoint)
    assert set(load_results("runs").score) == {"clean (five)"}
    assert "give 5 to 40" in mistake("eval", data, "data.max_tokens=41", checkpoint=checkpoint)
    assert "fine-tune it first" in mistake("eval", data, checkpoint=saved("headless", "bert"))
    assert "is no image classifier" in mistake("train", init_from=checkpoint)

    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    assert "save or download the tokenizer" in mistake("eval", data, checkpoint=checkpoint)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "To work offline, run `hf download" in mistake("eval", data, checkpoint="hf/nobody/nothing")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'robust-attention[transformers]'" in mistake("eval", data, checkpoint=checkpoint)


def test_a_models_own_code_is_never_run():
    checkpoint, data = saved("model", "bert", TEXT_HEAD), f"data.root={glue_folder('sst')}"
    Path("model/own.py").write_text("open('was_run', 'w')\n")
    code = {"auto_map": dict.fromkeys(("AutoConfig", TEXT_HEAD), "own.Own"), "attn_implementation": "a/kernel"}
    config = read("model/config.json") | code
    Path("model/config.json").write_text(json.dumps(config))
    run("eval", *CPU, data, checkpoint=checkpoint)
    Path("model/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert "own code is never run" in mistake("eval", data, checkpoint=checkpoint)
    assert not Path("was_run").exists()


def with_variant(folder, copy, name):
    model = from_pretrained(shutil.copytree(folder, copy))
    swap_attention(model, name)
    model.save_pretrained(copy)
    return f"hf/{copy}"


def test_a_saved_variants_other_layers_keep_their_queries():
    saved("model", "bert", TEXT_HEAD)
    checkpoint, texts = with_variant("model", "rpc", "rpc"), ["the film was good"]
    assert torch.equal(load_model(checkpoint, attention={"iterations": 4})(texts), load_model(checkpoint)(texts))


def test_folders_with_the_same_weights_share_no_score():
    checkpoint = saved("model", "vit", IMAGE_HEAD)
    class_folders(Path("images/val"), ["0", "1"])
    attack = *CPU, "data.root=images", "suite=fgsm"
    for name in ("pro", "quest"):
        source = with_variant("model", name, name)
        assert "0 scored" not in run("eval", *attack, f"suites.fgsm.source={source}", checkpoint=checkpoint)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1] * 3).save_pretrained("model")
    run("eval", *attack, checkpoint=checkpoint)
    assert len(list(Path("runs/imagenet").iterdir())) == 2


def test_labels_that_may_be_another_tasks_are_refused(tuned):
    data, three = f"data.root={glue_folder('sst')}", saved("three", "bert", TEXT_HEAD, num_labels=3)
    assert "confirm it with data.labels=[0,1,2]" in mistake("eval", data, checkpoint=three)
    assert "a label twice" in mistake("eval", data, "data.labels=[0,0,1]", checkpoint=three)
    for labels in ("[0,1,2]", "[1,0,2]"):
        run("eval", *CPU, data, f"data.labels={labels}", checkpoint=three, run_dir="out")
    assert [record["protocol"].get("labels") for record in records("out")] == [None, ["1", "0", "2"]]
    Path("dev.tsv").write_text("text1\ttext2\tlabel\na\tb\t0\nb\ta\t1\n")
    assert "has pairs, which the model was not" in mistake("eval", "data.root=dev.tsv", checkpoint=tuned)


def test_a_trained_head_is_kept_for_numbered_labels():
    parent = f"init_from={saved('model', 'bert', TEXT_HEAD, **SENTIMENT)}"
    run("train", *tuning()[:-1], parent, "trainer.max_steps=1", run_dir="run")
    assert read("run/results.json")["parent"]["added"] == []


def test_a_run_of_an_image_model_is_no_parent_of_our_vit():
    short = *CPU, "trainer.max_steps=1", "trainer.limit_val_batches=1", "suites.clean.samples=4"
    run("train", *short, init_from=saved("parent", "vit"), run_dir="first")
    assert "add model=hf" in mistake("train", *short, init_from="first")
    run("train", *short, "model=hf", init_from="first", run_dir="second")
    assert read("second/results.json")["parent"]["added"] == []
