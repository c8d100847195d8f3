"""Checkpoints as they are on the Hub."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from timm.data import ImageNetInfo

from robust_attention import UserError, load_model
from robust_attention.data.text.words import NOT_SCORED, Windows
from robust_attention.models.hf.images import image_classes
from tests import layouts
from tests.commands import mistake, run, suites
from tests.hf_models import KINDS, glue_folder, reviews, saved, tiny


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_distilled_deit_answers_with_both_heads():
    config = transformers.DeiTConfig(**KINDS["vit"], num_labels=3)
    network = transformers.DeiTForImageClassificationWithTeacher(config).eval()
    network.save_pretrained("deit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("deit")
    model, images = load_model("hf/deit"), torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model(images), network(model.normalise(images)).logits)
    assert len(model.network.head_names()) == 4


@pytest.mark.parametrize("names", [["MyOwnModel"], None])
@pytest.mark.parametrize(
    ("kind", "head", "task"),
    [
        ("vit", "AutoModelForImageClassification", "imagenet"),
        ("bert", "AutoModelForSequenceClassification", "text_classification"),
        ("llama", "AutoModelForCausalLM", "wikitext103"),
    ],
)
def test_a_model_is_loaded_under_any_class_name(kind, head, task, names):
    name = saved("model", kind, head)
    edit_config("model", architectures=names)
    assert load_model(name).default_task == task


def test_weights_that_a_class_of_its_own_would_use_are_not_dropped():
    network = tiny("bert", "AutoModelForSequenceClassification")
    name = saved("model", "bert", "AutoModelForSequenceClassification")
    network.extra = torch.nn.Linear(2, 2)
    network.save_pretrained("model")
    edit_config("model", architectures=["BertWithExtra"])
    with pytest.raises(UserError, match=r"extra\.bias"):
        load_model(name)


def test_outputs_beyond_imagenets_are_known_and_left_out():
    info = ImageNetInfo()
    labels = ["background", *info.label_descriptions()]
    assert image_classes(labels) == ["background", *info.label_names()]
    larger = ImageNetInfo("imagenet-21k-goog")
    assert image_classes([name.replace(" ", "_") for name in larger.label_descriptions()]) == larger.label_names()

    name = saved("model", "vit", "AutoModelForImageClassification", id2label=dict(enumerate(labels)))
    layouts.class_folders(Path("data/val"), info.label_names()[:2])
    run("eval", "data.root=data", "data.workers=0", checkpoint=name, run_dir="run")
    assert suites("run")["clean"]["protocol"]["classes"] == 1000


def test_a_vit_is_fine_tuned_at_another_resolution():
    name = saved("model", "vit", "AutoModelForImageClassification")
    options = "task=imagenet", f"data.root={layouts.split_folders(Path('data'))}", "data.workers=0", "batch_size=4"
    run("train", *options, "model.image_size=32", "attention=rpc", "trainer.max_steps=1", init_from=name, run_dir="run")
    model = load_model("run")
    assert model.preprocessing.image_size == 32
    assert model(torch.rand(1, 3, 32, 32)).shape == (1, 3)

    transformers.ViTImageProcessor(size={"height": 24, "width": 24}).save_pretrained("model")
    model, images = load_model(name), torch.rand(1, 3, 24, 24)
    expected = tiny("vit", "AutoModelForImageClassification")(model.normalise(images), interpolate_pos_encoding=True)
    torch.testing.assert_close(model(images), expected.logits)


@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_is_refused_by_name(has_base):
    if has_base:
        saved("model", "bert", "AutoModelForSequenceClassification")
    Path("model").mkdir(exist_ok=True)
    Path("model/adapter_config.json").write_text("{}")
    for name in ("hf/model", "model"):
        assert "PEFT adapter" in mistake("eval", checkpoint=name)
    assert "PEFT adapter" in mistake("train", "task=text_classification", init_from="hf/model")


@pytest.mark.parametrize("stride", [2, 4])
def test_each_window_starts_with_bos_and_each_token_is_scored_once(stride):
    windows = Windows(np.array([99, *range(1, 12)]), 4, stride, bos=99)
    inputs, targets = map(torch.stack, zip(*(windows[at] for at in range(len(windows))), strict=True))
    assert set(inputs[:, 0].tolist()) == {99}
    assert targets[targets != NOT_SCORED].tolist() == list(range(1, 12))


def test_a_language_model_gets_its_tokenizers_bos():
    name = saved("model", "llama", "AutoModelForCausalLM")
    assert load_model(name).tokenizer.bos == 2  # [CLS]
    run("eval", f"data.root={layouts.corpus(Path('text'))}", "data.workers=0", checkpoint=name, run_dir="run")
    assert suites("run")["clean"]["protocol"]["bos"]


def test_labels_that_are_matched_by_position_and_score_at_chance_are_no_result():
    name = saved("model", "bert", "AutoModelForSequenceClassification", id2label={0: "good", 1: "bad"})
    run("eval", f"data.root={glue_folder('glue')}", checkpoint=name, run_dir="run")
    record = suites("run")["clean"]
    assert "in their order" in record["class_guess"]
    assert "no better than chance" in record["warnings"][0]
    assert "data.labels=[...]" in record["warnings"][0]
    assert "it is no result" in run("report", "run", "--format", "markdown")
    run("eval", "data.root=glue", "data.labels=[1,0]", checkpoint=name, run_dir="run")
    assert not suites("run")["clean"]["warnings"]


def test_deepwordbug_spends_nothing_on_words_beyond_the_cut():
    name = saved("model", "bert", "AutoModelForSequenceClassification")
    queries = []
    for repeats in (4, 100):
        text = " ".join(sentence for sentence, _ in reviews(6)) + " "
        Path("long.csv").write_text(f"text,label\n{text * repeats},0\n{text * repeats},1\n")
        run("eval", "data.root=long.csv", "data.max_tokens=16", checkpoint=name, suite="deepwordbug", run_dir="run")
        queries.append(suites("run")["deepwordbug"]["metrics"]["queries"])
    assert queries[0] == queries[1] <= 1 + 14 * 5
