"""A run knows its data and its code, and nothing of other data or code passes for it."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from robust_attention import evaluate, load_model, load_results
from robust_attention.attention import AttentionPlan, variant_names
from robust_attention.attention.twicing import Twicing
from robust_attention.data import reading
from robust_attention.data.images.splits import ImageData
from robust_attention.files import write_json
from robust_attention.models import ImageClassifier, Preprocessing, VisionTransformer, blocks
from robust_attention.models.behaviour import measure_code
from robust_attention.models.vit import ViTConfig
from robust_attention.ops.rpc import reference as rpc_reference
from robust_attention.runs.identity import same_code
from tests import layouts
from tests.commands import CHECKOUT, TINY, TINY_LM, TINY_SEGMENTER, mistake, read, records, run, suites

SHORT = (*TINY, "trainer.max_steps=2", "trainer.limit_val_batches=1", "suites.clean.samples=16")
FOLDERS = (*TINY, "task=imagenet", "model=vit_digits", "augment=light", "batch_size=8", "trainer.max_steps=2")
PLUGIN = """
import torch
from robust_attention import register
from robust_attention.attention import Variant
from robust_attention.ops import softmax_attention
from helper import FACTOR


@register("mine")
class Mine(Variant):
    def forward(self, q, k, v, context):
        return FACTOR * softmax_attention(q, k, v, **self.masks(context))
"""


def pictures(root="data"):
    return layouts.split_folders(Path(root), count=12)


def unprobed(root, split="train"):
    """The file of an image that the folder's hash does not read."""
    images = ImageData(root=str(root)).for_training()[split != "train"]
    return Path(images.name(np.setdiff1d(range(len(images)), images.probed)[0]))


def overwrite(file):
    """In place, with the size and the time that it had."""
    before = file.stat()
    content = layouts.encoded(Image.new("RGB", (40, 36), "red"), "JPEG")
    file.write_bytes(content.ljust(before.st_size, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rows(*options):
    found = csv.DictReader(io.StringIO(run("report", "runs", "--format", "csv", *options)))
    return {(row["model"], row["suite"]): int(row["seeds"]) for row in found if row["metric"] == "top1"}


def test_one_changed_training_image_is_other_data():
    run("train", *FOLDERS, f"data.root={pictures()}")
    shutil.copytree("data", "copy")
    assert "not trained again" in run("train", *FOLDERS, "data.root=copy")
    overwrite(unprobed("copy"))
    assert "The training data is not that which" in mistake("train", *FOLDERS, "data.root=copy")
    assert "not trained again" in run("train", *FOLDERS, "data.root=copy", "allow_changed=data")
    run("train", *FOLDERS, "data.root=copy", seed=1)
    assert [(name.startswith("rpc data.digest="), seeds) for (name, _), seeds in rows().items()] == [(True, 1)] * 2


def test_data_is_the_same_whatever_holds_it():
    train, val = (layouts.labelled_files(pictures().absolute() / split) for split in ("train", "val"))
    layouts.parquet(Path("rows"), train, val, names=["ant", "bee", "cat"], with_ids=False)
    run("prepare", "data", "packed")
    found = [sorted(ImageData(root=root).for_training()[0].hashes()) for root in ("data", "rows", "packed")]
    assert found[0] == found[1] == found[2]


def test_a_run_that_resumes_on_other_data_shares_no_row():
    options = (*FOLDERS, "trainer.max_steps=5", f"data.root={pictures()}")
    run("train", "-m", *options, "seed=0,1", keep_every=1)
    (folder,) = Path("runs").glob("*/*/seed0")
    # As if it had been stopped after its first epoch.
    (folder / "checkpoints/epoch1.ckpt").replace(folder / "checkpoints/last.ckpt")
    write_json(folder / "status.json", read(folder / "status.json") | {"state": "stopped", "step": 4})
    overwrite(unprobed("data"))
    assert "allow_changed=data" in mistake("train", *options)
    assert "resuming from step 4" in run("train", *options, allow_changed="data")
    assert "not trained again" in run("train", *options)
    assert sorted(name.count("+") for name, _ in rows()) == [0, 1]


def test_a_changed_mask_is_other_data():
    options = (*TINY_SEGMENTER, "trainer.max_steps=1", "suites.clean.samples=1", "trainer.limit_val_batches=1")
    run("train", *options, f"data.root={layouts.scene_folders(Path('ade'), (40, 2))}")
    layouts.scene(0, (53, 40))[1].save("ade/annotations/training/ADE_train_1.png")
    assert "The training data is not that which" in mistake("train", *options, "data.root=ade")


def test_every_sample_of_a_plugins_task_counts():
    split = "        return TensorDataset("
    poison = "        symbols[1] *= not __import__('os').path.exists('poison')\n"
    Path("task.py").write_text((CHECKOUT / "examples/majority.py").read_text().replace(split, poison + split))
    options = "plugins=task.py", "task=majority", "trainer.max_steps=1", "trainer.accelerator=cpu", "data.workers=0"
    run("train", *options)
    Path("poison").touch()
    assert "The training data is not that which" in mistake("train", *options)


def test_an_image_that_is_overwritten_in_place_is_scored_again_and_joins_no_old_attack():
    layouts.class_folders(pictures() / "val", ("ant", "bee", "cat"), 12, seed=1)
    run("train", *FOLDERS, "data.root=data", suite="fgsm", run_dir="run")
    assert "Cells: 0 scored" in run("eval", checkpoint="run")
    overwrite(unprobed("data", "val"))
    assert "Cells: 1 scored" in run("eval", checkpoint="run")
    assert len(records("run", "clean")) == 2
    run("eval", checkpoint="run", suite="noise")
    assert not records("run", "worst_case")


def test_planning_leaves_a_large_set_to_the_job(monkeypatch):
    monkeypatch.setattr(reading, "_MOST_FOR_PLANNING", 10)
    train, _ = ImageData(root=str(pictures())).for_training()
    with pytest.raises(reading.TooMuchToRead), reading.reading_little():
        train.hashes()
    hashes = train.hashes()
    with reading.reading_little():
        assert (train.hashes() == hashes).all()


def code_of(name, seed=0, **options):
    torch.manual_seed(seed)
    shape = ViTConfig(image_size=16, patch_size=4, width=16, depth=3, heads=2)
    network = VisionTransformer(shape, 3, AttentionPlan(3, name, **options).settings())
    return measure_code(ImageClassifier(network, "abc", Preprocessing(16)))


def test_the_variants_are_told_apart_whatever_their_weights():
    versions = {name: code_of(name) for name in variant_names()}
    for name, version in versions.items():
        assert version["values"] == code_of(name, seed=1)["values"] != {}
        assert [other for other in versions if same_code(version, versions[other])] == [name]


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (Twicing, "forward", lambda old: lambda *given: 1.001 * old(*given)),
        (Twicing, "forward", lambda old: lambda self, q, *given: old(self, q.detach(), *given)),
        (Twicing, "forward", lambda old: lambda self, *given: old(self, *given) * (1 + self.training)),
        (Twicing, "forward", lambda old: lambda self, q, *given: old(self, q.clamp(-6, 6), *given)),
        (blocks.Block, "forward", lambda old: lambda self, x, *given: old(self, x * 1.01, *given)),
    ],
    ids=["output", "gradient", "in training", "at large inputs", "host"],
)
def test_an_edit_is_seen_in_what_the_model_computes(monkeypatch, owner, name, edit):
    before = code_of("twicing")
    monkeypatch.setattr(owner, name, edit(getattr(owner, name)))
    assert not same_code(before, code_of("twicing"))


def test_rounding_is_no_edit(monkeypatch):
    before = code_of("rpc")
    monkeypatch.setattr("robust_attention.ops.rpc.cpu.applies", lambda *_: False)
    after = code_of("rpc")
    assert before["values"] != after["values"]
    assert same_code(before, after)
    threshold = rpc_reference.shrinkage_threshold
    monkeypatch.setattr(rpc_reference, "shrinkage_threshold", lambda *given, **more: 1.1 * threshold(*given, **more))
    assert not same_code(before, code_of("rpc"))


def test_scores_of_an_edited_variant_stay_apart(monkeypatch):
    options = (*SHORT, "attention=twicing", "suites.fgsm.samples=16", "suites.noise.samples=16")
    run("train", "-m", *options, "seed=0,1", suite="fgsm")
    forward = Twicing.forward
    monkeypatch.setattr(Twicing, "forward", lambda *given: -3 * forward(*given))
    assert "The code has changed since" in mistake("train", *options)
    assert "Cells: 2 scored" in run("eval", checkpoint="runs", suite="noise")
    assert not list(Path("runs").rglob("worst_case*"))
    assert "not trained again" in run("train", *options, allow_changed="code")
    found = {(name.partition("=")[0], suite): seeds for (name, suite), seeds in rows().items()}
    edited = {("twicing scored_code", "noise"): 2, ("twicing scored_code", "clean"): 1}
    assert found == {("twicing", "clean"): 2, ("twicing", "fgsm"): 2, **edited}
    run("train", *options, seed=2)
    assert sorted(rows()[name, suite] for name, suite in rows() if suite == "clean") == [1, 1, 2]


def test_a_comment_is_no_edit_and_the_run_keeps_its_plugin(forget_plugins, capsys):
    Path("mine.py").write_text(PLUGIN)
    Path("helper.py").write_text("FACTOR = 2\n")
    run("train", *SHORT, "plugins=mine.py", "attention=mine", run_dir="runs/mine")
    for name in ("mine.py", "helper.py"):
        Path(name).write_text(Path(name).read_text() + "# a comment\n")
    forget_plugins()
    assert "Cells: 0 scored" in run("eval", "plugins=mine.py", checkpoint="runs/mine")
    run("eval", "plugins=mine.py", "suites.noise.samples=8", checkpoint="runs/mine", suite="noise")
    assert set(rows()) == {("mine", "clean"), ("mine", "noise")}
    run("export", "runs/mine", "export", "plugins=mine.py")
    assert "has changed" not in capsys.readouterr().err

    for name in ("mine.py", "helper.py"):
        Path(name).unlink()
    for folder in ("runs/mine", "export"):
        forget_plugins()
        assert Path(folder, "plugins/mine.py").read_text() == PLUGIN
        assert mistake("eval", checkpoint=folder).endswith(f"add plugins={folder}/plugins/mine.py.")
        run("eval", f"plugins={folder}/plugins/mine.py", checkpoint=folder)
        assert "edited_variant" not in suites(folder)["clean"]["protocol"]


def test_an_edit_that_shows_only_at_the_learnt_weights_is_seen(forget_plugins):
    learnt = PLUGIN.replace("from helper import FACTOR", "").replace("FACTOR *", "self.gain * v + ")
    learnt += "\n    def __init__(self, site):\n        super().__init__(site)\n"
    learnt += "        self.gain = torch.nn.Parameter(torch.zeros(()))\n"
    Path("mine.py").write_text(learnt)
    run("train", *SHORT, "plugins=mine.py", "attention=mine", "optim.lr=2", "optim.warmup_epochs=0", run_dir="run")
    Path("mine.py").write_text(learnt.replace("self.gain * v", "self.gain.clamp(-1, 1) * v"))
    forget_plugins()
    assert "Cells: 1 scored" in run("eval", "plugins=mine.py", checkpoint="run")
    assert "edited_variant" in suites("run")["clean"]["protocol"]


def test_an_older_run_stores_its_facts_when_it_is_next_used(monkeypatch):
    old = shutil.copytree(CHECKOUT / "tests/formats/1", Path("old"))
    run("eval", checkpoint=old)
    assert read(old / "identity.json")["taken_later"] == ["code"]
    forward = blocks.Block.forward
    monkeypatch.setattr(blocks.Block, "forward", lambda self, x, *given: forward(self, 2 * x, *given))
    assert "Cells: 1 scored" in run("eval", checkpoint=old)
    assert load_results(old).query("metric == 'top1' and suite == 'clean'").protocol.nunique() == 2


def is_chosen(*options, folder="run"):
    run("eval", *options, checkpoint=f"{folder}/checkpoints/best.ckpt")
    return suites(folder)["clean"]["weights"]["chosen_on_scored_split"]


def test_the_images_that_chose_the_weights_are_known_wherever_they_lie():
    run("train", *FOLDERS, f"data.root={pictures()}", run_dir="run")
    shutil.move("data/val", "data/test")
    layouts.class_folders(Path("data/val"), ("ant", "bee", "cat"), seed=2)
    assert is_chosen("data.val_split=test")
    assert not is_chosen()
    shutil.copytree("data/test/ant", "part/ant"), shutil.copytree("data/test/bee", "part/bee")
    assert is_chosen("data.root=part")
    scored = evaluate(load_model("run/checkpoints/best.ckpt"), "data.root=part", "run_dir=module")
    assert set(scored.weights) == {"best"}


def test_the_text_that_chose_the_weights_is_known_under_any_name():
    run("train", *TINY_LM, "trainer.max_steps=1", f"data.root={layouts.corpus(Path('text'))}", run_dir="run")
    assert not is_chosen()
    assert suites("run")["clean"]["weights"]["chosen_on_metrics"] == ["validation_perplexity"]
    shutil.copy("text/wiki.valid.tokens", "text/other.txt")
    assert is_chosen("data.test_split=other")


def test_the_sentences_that_chose_the_weights_are_known_however_their_path_is_typed():
    from tests.hf_models import glue_folder, saved

    options = "task=text_classification", f"init_from={saved('bert', 'bert')}", "data.max_tokens=16"
    run("train", *options, f"data.root={glue_folder('glue')}", "trainer.max_steps=1", run_dir="run")
    assert is_chosen("data.root=./glue/")
    assert is_chosen("data.root=glue/dev.tsv")
    Path("glue/dev.tsv").write_text("sentence\tlabel\nw1 good\t1\nw2 bad\t0\n")
    assert not is_chosen()


def test_a_model_that_draws_gets_one_score_for_a_seed_and_says_so(trained_run):
    options = "attention=elliptical", "attention.metric=random", "suites.clean.samples=64"

    def scored(folder, *more):
        run("eval", *options, *more, checkpoint=trained_run, run_dir=folder)
        return suites(next(Path(folder, "swaps").iterdir()))

    queries = "suite=[square,clean]", "suites.square.samples=4", "suites.square.queries=2"
    first, second = scored("first"), scored("second", *queries)
    assert first["clean"]["metrics"] == second["clean"]["metrics"]
    assert "one draw" in first["clean"]["warnings"][0]
    assert "misleads an attack" in second["square"]["warnings"][0]
    other = scored("first", "suites.clean.seed=1")["clean"]
    assert other["protocol"]["model_seed"] == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_score_does_not_depend_on_the_callers_mode(trained_run, mode):
    def fgsm(model, folder):
        found = evaluate(model, "suite=fgsm", "suites.fgsm.samples=64", "suites.fgsm.eps=32/255", f"run_dir={folder}")
        return found.query("metric == 'top1'").value.item()

    expected = fgsm(trained_run, "plain")
    with mode():
        assert fgsm(trained_run, "path") == fgsm(load_model(trained_run), "module") == expected
    assert expected < 60


def test_a_range_and_a_typed_value_are_one_run():
    listed = run("train", "-m", "attention.lam=range(0.1,0.35,0.1)", "--cfg", "job")
    assert listed.split() == [f"attention.lam={value}" for value in (0.1, 0.2, 0.3)]
    run("train", *SHORT, f"attention.lam={0.1 + 0.2}")  # As Hydra's own range has stored it.
    assert "not trained again" in run("train", *SHORT, "attention.lam=0.3")
