"""The Python API, as a script or a notebook uses it."""

import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import hydra
import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch import nn

from robust_attention import CONFIG_DIR, UserError, evaluate, load_model, load_results, swap_attention, train
from robust_attention.plugins.code_hash import code_hash
from robust_attention.tasks.classification import ClassificationModule
from tests.commands import CHECKOUT, TINY, TINY_LM, read, records, run
from tests.layouts import corpus

SHORT = (*TINY, "trainer.max_steps=2", "suites.clean.samples=8")
DIGITS = {"classes": list("0123456789"), "image_size": 8}
CELL = """
from robust_attention import register
from robust_attention.attention import Variant
from robust_attention.ops import softmax_attention

FACTOR = 2.0

def sharpen(q):
    return FACTOR * q

@register("sharp")
class Sharp(Variant):
    def forward(self, q, k, v, context):
        return softmax_attention(sharpen(q), k, v, **self.masks(context))
"""


def state_of_process():
    loggers = [logging.getLogger(name) for name in (None, "robust_attention", "lightning.pytorch")]
    return (
        list(sys.argv),
        {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        [(one.level, list(one.handlers), one.propagate, one.disabled) for one in loggers],
        [signal.getsignal(number) for number in signal.valid_signals()],
        list(warnings.filters),
        (sys.stdout, sys.stderr, Path.cwd(), random.getstate(), torch.get_rng_state().tolist()),
    )


def test_train_gives_the_commands_run_and_leaves_the_process_as_it_was():
    before = state_of_process()
    result = train(*SHORT, "seed=1")
    frame = evaluate(result.path, "suite=[clean,fgsm]", "suites.fgsm.samples=4", "suites.fgsm.eps=[1/255,2/255]")
    with pytest.raises(UserError, match=r"optim\.lr is -1"):
        train("optim.lr=-1")
    assert state_of_process() == before

    assert "is not trained again" in run("train", *SHORT, "seed=1")
    assert result.metric == read(result.path / "results.json")["training"]["history"][-1]["val/top1"]
    assert result.model(torch.rand(1, 3, 32, 32)).shape == (1, 10)
    assert list(result.scores.columns[:6]) == ["run", "seed", "suite", "metric", "value", "samples"]
    assert result.scores[["seed", "suite", "metric", "samples", "attention.name"]].values.tolist() == [
        [1, "clean", metric, 8, "rpc"] for metric in ("top1", "top5", "ece")
    ]
    assert list(frame[frame.metric == "top1"].score) == ["clean", "fgsm 1/255", "fgsm 2/255"]
    assert frame.equals(load_results("runs").sort_values("score", kind="stable", ignore_index=True))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["-m", "seed=0,1"], "is for the command line"),
        (["seed=0,1"], "has several values"),
        (["--help"], "is for the command line"),
        (["hydra/launcher=slurm"], "is for the command line"),
        (["hparams_search=optuna"], "starts a sweep"),
        (["sed=1"], "try seed"),
        ([3], "give each as a string"),
        (["run_dir=/dev/null/run"], "check the path"),
    ],
)
def test_a_mistake_is_a_user_error(overrides, message):
    with pytest.raises(UserError, match=message):
        train(*SHORT, *overrides)


def test_ctrl_c_saves_and_reaches_the_caller(monkeypatch, request):
    # A shell starts a background job with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    loss = ClassificationModule.loss
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClassificationModule, "loss", lambda *both: signal.raise_signal(signal.SIGINT) or loss(*both))
        train(*SHORT, "run_dir=run")
    assert (read("run/status.json")["state"], read("run/status.json")["step"]) == ("stopped", 1)
    assert len(train(*SHORT, "run_dir=run").scores) == 3


def test_it_works_inside_a_users_own_hydra_and_takes_their_config():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/2024.yaml").write_text("seed: 7\n")
    with hydra.initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        first = train(*SHORT, "attention=softmax", "experiment=2024", config_dir="mine")
        config = hydra.compose("train", [*SHORT[:-1], "attention=softmax", "seed=7"])
    assert first.path.name == "seed7"
    assert train(config).path == first.path


def test_a_cell_that_is_run_again_replaces_its_variant_and_an_edit_starts_a_new_run():
    notebook = {"__name__": "__main__"}

    def folder_after(cell):
        exec(compile(cell, "<cell>", "exec"), notebook)
        return train(*SHORT, "attention=sharp").path

    first = folder_after(CELL)
    assert folder_after(f"# A comment moves every line.\n{CELL}") == first
    edits = CELL.replace("sharpen(q), k", "q, sharpen(k)"), CELL.replace("FACTOR * q", "q / FACTOR"), "FACTOR = 3.0"
    assert len({first, *map(folder_after, edits)}) == 4
    assert "edited" in evaluate(first).score[0]
    with pytest.raises(UserError, match="not defined in a file"):
        train(*SHORT, "attention=sharp", "trainer.devices=2")


def test_a_plugin_that_is_edited_between_two_calls_is_read_again():
    Path("mine.py").write_text(CELL)
    first = train(*SHORT, "attention=sharp", "plugins=mine.py").path
    Path("mine.py").write_text(CELL.replace("2.0", "3.0"))
    assert train(*SHORT, "attention=sharp", "plugins=mine.py").path != first


class Constant(nn.Module):
    """It has no weights, so only its behaviour tells two apart."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, images):
        return nn.functional.one_hot(torch.tensor([self.answer()] * len(images)), 10).float()


def test_a_module_never_gets_another_modules_scores():
    scores = [evaluate(Constant(lambda n=n: n), "task=digits", **DIGITS) for n in (0, 1, 0)]
    assert scores[0].equals(scores[2])
    assert scores[0].run[0] != scores[1].run[0]
    hits = [records(frame.run[0])[0]["per_sample"]["clean"]["correct"] for frame in scores[:2]]
    assert "1" in hits[0]
    assert "11" not in map("".join, zip(*hits, strict=True))
    assert "Constant@" in run("report", "runs", "--format=terminal")


def test_a_module_is_scored_as_its_checkpoint_is_and_left_as_it_was(trained_run):
    model = nn.Sequential(load_model(trained_run), nn.Dropout(0.9)).train()
    options = "suite=[clean,fgsm]", "suites.fgsm.samples=16"
    ours = evaluate(model, "task=digits", *options, **DIGITS | {"image_size": 32}, crop_fraction=1, name="mine")
    assert list(ours.value) == list(evaluate(trained_run, *options, "run_dir=scores").value)
    assert ours.pretrained[0].startswith("mine@")
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())


def test_our_own_models_need_no_description():
    root = f"data.root={corpus(Path('text'))}"
    result = train(*TINY_LM, root, "trainer.max_steps=1")
    assert list(evaluate(result.model).value) == list(result.scores.value)
    held_out = train(*SHORT, "data.holdout=0.2")
    assert list(evaluate(held_out.model).protocol) == list(held_out.scores.protocol)


def test_a_decorator_is_part_of_a_notebook_variants_hash():
    own = "def own(f):\n    return functools.wraps(f)(lambda *x: {} * f(*x))\n"
    cells = [
        ("", ""),
        ("", "@torch.no_grad()"),
        ("", "@torch.enable_grad()"),
        (own.format(1), "@own"),
        (own.format(2), "@own"),
    ]
    hashes = []
    for helper, decorator in [*cells, *cells]:
        notebook = {"__name__": "__main__"}
        exec(
            f"import functools, torch\n{helper}class Mine:\n    {decorator}\n    def forward(self): return 1", notebook
        )
        hashes.append(code_hash(notebook["Mine"]))
    assert hashes[:5] == hashes[5:]
    assert len(set(hashes)) == 5


def test_a_callbacks_checkpoints_are_no_second_run():
    callback = "+callbacks.c._target_=lightning.pytorch.callbacks.ModelCheckpoint", "+callbacks.c.save_last=true"
    result = train(*SHORT, *callback)
    evaluate(next(result.path.glob("logs/**/last.ckpt")))
    assert set(load_results("runs").run) == {str(result.path)}


def test_a_swapped_timm_model_is_scored():
    import timm

    model = timm.create_model("test_vit", num_classes=10, img_size=32)
    given = {"image_size": 32, "mean": 0.5, "std": 0.5}
    before = evaluate(model, "task=digits", "suites.clean.samples=4", **DIGITS | given)
    swap_attention(model, "rpc")
    after = evaluate(model, "task=digits", "suites.clean.samples=4", **DIGITS | given)
    assert before.run[0] != after.run[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"add classes=\[...\] and image_size"),
        (DIGITS | {"classes": ["a", "b"]}, r"returns \[2, 10\], and classes names 2"),
        (DIGITS | {"classes": "0123456789"}, "name each logit once"),
        (DIGITS | {"image_size": 9}, "check image_size"),
    ],
)
def test_a_module_that_is_described_wrongly_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), "task=digits", **arguments)


@pytest.mark.slow
@pytest.mark.long
def test_a_script_without_a_main_guard_trains_its_variant_on_two_ranks():
    call = f"from robust_attention import train\nrun = train(*{SHORT}, 'attention=sharp', 'trainer.devices=2')"
    Path("script.py").write_text(f"{CELL}\n{call}\nprint('rows:', len(run.scores), run.metric is None)")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert done.stdout.count("rows: 3 False") == 1, done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_the_notebook_goes_from_a_variant_to_a_table():
    notebook = nbformat.read(CHECKOUT / "examples/variant_to_table.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": "."}}).execute()
    table = notebook.cells[-1].outputs[-1]["data"]["text/plain"]
    assert all(word in table for word in ("sharp", "softmax", "clean", "fgsm 4/255"))
