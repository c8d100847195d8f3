import getpass
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import torch

from robust_attention import load_model
from robust_attention.bundle.anonymiser import Anonymiser
from tests.commands import CHECKOUT, TINY, mistake, run
from tests.layouts import split_folders
from tests.report.synthetic import add_swap, clean, write_study

TABLE = Path(__file__).parents[1] / "report/golden/table.yaml"


@pytest.fixture
def author(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "wombat")
    monkeypatch.setattr(socket, "gethostname", lambda: "burrow7.lab.example")
    for words in (["init", "--quiet"], ["remote", "add", "origin", "git@git.example:marsupials/secret-idea.git"]):
        subprocess.run(["git", *words], check=True)


def test_report_gives_the_same_tables_from_a_bundle():
    add_swap(write_study("runs") / "softmax/seed0", "pro", [clean(55)])
    run("bundle", "runs", "out", "--table", TABLE)
    write_study("lab/other/runs")
    run("bundle", "runs", "lab/other/runs", "both")
    assert not any("lab" in str(path) for path in Path("both").rglob("*"))
    for format in ("latex", "csv"):
        for ours, theirs in {(): (), ("--table", TABLE): ("--table", "out/table.yaml")}.items():
            assert run("report", "out", *theirs, "--format", format) == run("report", "runs", *ours, "--format", format)


def test_a_bundle_names_nobody_and_its_plugin_and_weights_work(author, tmp_path, forget_plugins, capsys):
    home = tmp_path / "home/quokka/my data"
    source = (CHECKOUT / "examples/gated.py").read_text()
    notes = f"# By wombat (w@lab.example), on burrow7, from {tmp_path}/x: https://git.example/marsupials/secret-idea\n"
    Path("gated.py").write_text(notes + source)
    data = "task=imagenet", f"data.root={split_folders(home)}", "model.image_size=16", "batch_size=4"
    words = *TINY, *data, f"plugins={tmp_path}/gated.py", "attention=gated", "trainer.max_steps=1"
    run("train", *words, run_dir="runs/wombat_try")
    run("eval", "suite=fgsm", f"plugins={tmp_path}/gated.py", "data.workers=0", checkpoint=tmp_path / "runs/wombat_try")
    expected = load_model("runs/wombat_try", plugins=["gated.py"])(images := torch.rand(2, 3, 16, 16))

    run("bundle", "runs", "out", "weights=true")
    assert "taken out of gated.py" in capsys.readouterr().err
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    everything = " ".join(f"{file} {file.read_bytes()}" for file in files)
    for secret in ("wombat", "quokka", "burrow7", "marsupials", "secret-idea", "w@lab", tmp_path.name, str(CHECKOUT)):
        assert secret not in everything
    assert "attention=gated" in Path("out/README.md").read_text()
    assert f"torch {torch.__version__.partition('+')[0]}" in Path("out/README.md").read_text()

    shutil.rmtree("runs")
    forget_plugins()
    copy = Path("out/runs/anonymous_try")
    assert torch.equal(load_model(copy / "weights", plugins=[copy / "plugins/gated.py"])(images), expected)
    assert "fgsm" in run("report", "out", "--format", "markdown")


def test_mathematics_and_addresses_of_papers_stay_and_two_paths_stay_two(author):
    anonymiser = Anonymiser([])
    for text in (
        "eps=4/255 a /b c//d",
        "https://arxiv.org/abs/1903.12261",
        "q@k.mT x@self.wq",
        "self.q@k.transpose(1, 2)",
    ):
        assert anonymiser.text(text) == text
    code = "wombat = attn@v.to(q.dtype).wombat()"
    assert anonymiser.source(f"{code}  # by Wombat\n") == f"{code}  # by anonymous\n"
    assert anonymiser.word("trainer.wombat_steps=1") == "trainer.wombat_steps=1"
    assert anonymiser.word("callbacks.x.dirpath=results/lab/x") == "callbacks.x.dirpath=x"
    assert anonymiser.word("checkpoint=hf//scratch/lab/vit") == "checkpoint=vit"
    assert anonymiser.text("From ../lab/runs/a and timm//scratch/lab/b") == "From a and b"
    assert anonymiser.content(["/a/data", "/b/data", "/a/data/"]) == ["data", "2-data", "data"]
    assert anonymiser.word("init_from=hf/google/vit") == "init_from=hf/google/vit"
    assert anonymiser.word("plugins=[../lab/a.py,b.py]") == "plugins=[a.py,b.py]"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runs"], "needs RUNS and OUT"),
        (["runs/rpc", "runs/softmax"], "runs/softmax exists"),
        (["absent", "out"], "There is no run in absent"),
        (["runs/softmax", "out", "--table", TABLE], "no setting of these runs"),
    ],
)
def test_a_mistake_writes_nothing(words, message):
    write_study("runs")
    assert message in mistake("bundle", *words)
    assert [path.name for path in Path().iterdir()] == ["runs"]
