import gc
from pathlib import Path

import pytest
import timm
import torch

from robust_attention.analysis.analyzed_model import load_analyzed_model
from robust_attention.analysis.diagnosis import analyze
from robust_attention.analysis.mechanisms import collapse
from robust_attention.analysis.recording import recording
from robust_attention.analysis.samples import Samples
from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig
from tests.commands import TINY, TINY_LM, TINY_SEGMENTER, WHOLE_RECIPE, curves, mistake, read, run, stored
from tests.layouts import class_folders, corpus, picture, scene_folders

NARROW = "model.heads=4", "trainer.max_steps=1"
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def analysed(*words, **keys):
    run("analyze", *words, **{"samples": 2, "run_dir": "out"} | keys)
    return read("out/analysis.json")


@pytest.fixture(scope="module")
def narrow_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow") / "<b>run"
    run("train", *TINY, *NARROW, "attention.threshold=pcp", "attention.lam=0.5", run_dir=folder)
    return folder


def test_an_rpc_run_gets_every_control_and_a_picture_of_its_shrinkage(narrow_run):
    found = analysed(checkpoint=narrow_run)
    overlap = found["layers"][1]["by_head"]["subspace_overlap"]
    assert overlap["planted"]["mean"] == pytest.approx([1] * 4)
    assert overlap["untrained"]["mean"] != overlap["learned"]["mean"]
    assert found["scores"]["subspace_overlap"]["gaussian"]["mean"] == pytest.approx(4 / 17, abs=0.06)
    assert not found["verdicts"]["gamma_absolute"]["tells"]
    assert (found["heads_scored"], found["layers"][0]["name"]) == (16, "blocks.0")
    view = found["shrinkage"]
    assert view["clean"]["share"] > 0
    assert view["clean"]["removed"] != view["corrupted"]["removed"]
    page = Path("out/analysis.html").read_text()
    assert ("&lt;b&gt;run" in page, "<b>run" in page, "What shrinkage removes" in page) == (True, False, True)
    assert "samples was 2 and is 3" in mistake("analyze", checkpoint=narrow_run, samples=3, run_dir="out")


def test_memory_does_not_grow_with_the_samples(narrow_run):
    alive = []

    def read_and_count(index):
        gc.collect()
        alive.append(sum(type(one) is torch.Tensor for one in gc.get_objects()))
        return picture(index)

    analyze(narrow_run, Samples("made up", 4, read_and_count), layers=0)
    assert alive[1] == alive[3]


@pytest.mark.parametrize("task", ["text", "scenes"])
def test_the_other_tasks_are_analysed_on_their_own_data(task):
    if task == "text":
        words, names = (*TINY_LM, f"data.root={corpus(Path('text'))}"), ["blocks.0", "blocks.1"]
    else:
        words = *TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'))}", "model.decoder_depth=1"
        names = ["encoder.blocks.0", "encoder.blocks.1", "decoder.blocks.0"]
    run("train", *words, *NARROW, run_dir="run")
    found = analysed("run")
    assert [layer["name"] for layer in found["layers"]] == names
    assert found["scores"]["column_match"]["planted"]["mean"] == pytest.approx(1)


@pytest.mark.parametrize("variant", ["softmax", "elliptical", "fourier", "rpc", "scaled"])
def test_the_recorded_weights_give_the_layers_output(variant):
    network = VisionTransformer(
        ViTConfig(image_size=32, patch_size=8, width=12, depth=2, init="torch"), 2, {"name": variant}
    )
    images = torch.randn(1, 3, 32, 32)
    for name, weight in network.named_parameters():
        weight.data += 0.5 * ("alpha" in name)
    with torch.no_grad(), recording(network.eval()) as layers:
        last, _ = network.encode(images)
    for layer in layers:
        torch.testing.assert_close(layer.weights() @ layer.v, layer.result.output)
    cosines = torch.cosine_similarity(last[0, :, None], last[0], dim=2)
    assert collapse(layers[1])["token_similarity"] == pytest.approx(((cosines.sum() - 17) / (17 * 16)).item(), abs=1e-5)
    maps = layers[1].weights()[0]
    distances = [(maps[one] - maps[other]).norm().item() for one, other in ((0, 1), (0, 2), (1, 2))]
    assert collapse(layers[1])["head_distance"] == pytest.approx(sum(distances) / 3, abs=1e-5)


@pytest.mark.parametrize(("name", "refusal"), [("vit_tiny_patch16_224", None), ("beit_base_patch16_224", "a bias")])
def test_a_timm_model(monkeypatch, name, refusal):
    create = timm.create_model

    def small(name, **_):
        network = create(name, embed_dim=12, depth=2, num_heads=3)
        for weight in network.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        return network

    monkeypatch.setattr(timm, "create_model", small)
    words = f"timm/{name}", f"data={class_folders(Path('images'), ['a'])}"
    if refusal:
        assert refusal in mistake("analyze", *words, samples=2)
    else:
        assert [layer["tokens"] for layer in analysed(*words, layers="[1]")["layers"]] == [197]


@pytest.fixture
def bert():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", ",", *(f"w{number}" for number in range(40))]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("bert")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SMALL)).save_pretrained("bert")
    return "hf/bert"


def test_a_hugging_face_text_encoder_is_seen_as_it_computes(bert):
    text = corpus(Path("text")) / "wiki.test.tokens"
    assert analysed(bert, data=text, tokens=24)["layers"][1]["tokens"] == 24
    analyzed = load_analyzed_model(bert)
    inputs = analyzed.encode("w1 w2 the")
    first, last = analyzed.layers(analyzed.network, inputs)
    torch.testing.assert_close(last.tokens, analyzed.network(**inputs).last_hidden_state)
    keys = analyzed.network.encoder.layer[1].attention.self.key(first.tokens)
    torch.testing.assert_close(last.k.transpose(1, 2).flatten(2), keys)

    assert "need more than 8 tokens" in mistake("analyze", bert, data=text, tokens=8)
    assert "reads at most 512" in mistake("analyze", bert, data=text, tokens=600)
    assert "reads text" in mistake("analyze", bert, data="text")
    assert "add data=" in mistake("analyze", bert)


def test_a_hugging_face_vision_encoder_and_one_that_is_no_transformer():
    import transformers

    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    images = class_folders(Path("images"), ["a"])
    assert analysed("hf/vit", data=images)["layers"][0]["tokens"] == 17
    transformers.ResNetConfig().save_pretrained("resnet")
    assert "no single transformer encoder" in mistake("analyze", "hf/resnet", data=images)


def test_mistakes_are_named(narrow_run, trained_run):
    assert "model.patch_size=4" in mistake("analyze", trained_run)
    assert "from 0 to 1" in mistake("analyze", narrow_run, layers=2)
    assert "reads images" in mistake("analyze", narrow_run, data="absent")
    assert not Path("runs").exists()


def test_a_text_as_people_save_it_gives_the_same_passages():
    Path("clean").write_text("a b\nc d\ne f g h\n")
    Path("windows").write_bytes(b"\xef\xbb\xbf\r\na  b \r\nc\td\r\n\r\ne f g h")
    for name in ("clean", "windows"):
        found = Samples.at(Path(name), 4)
        assert [found.read(index) for index in range(found.available)] == ["a b\nc d\n", "e f g h\n"]
    assert Samples.of_lines("one line", ["word " * 80], 4).available == 10


def test_the_callback_logs_each_validation_and_changes_no_bit():
    for switch in ("true", "false"):
        run("train", *WHOLE_RECIPE, diagnostics=switch, run_dir=f"run_{switch}")
    torch.testing.assert_close(stored("run_true")["state_dict"], stored("run_false")["state_dict"], atol=0, rtol=0)
    rows = [row for row in curves("run_true") if row["val/loss"]]
    assert len({float(row["diagnostics/layer1/log10_full"]) for row in rows}) == 3
    assert "diagnostics/layer0/shrinkage_share" in stored("run_true")["progress"]["history"][0]
