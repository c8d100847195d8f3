import re
from pathlib import Path

import pytest

from robust_attention.launch import sweep
from tests.commands import CHECKOUT, TINY, mistake, read, run
from tests.hf_models import saved


def jobs(*words):
    """What sets the listed jobs apart, at one seed."""
    lines = run("train", *words, "seed=0", "--cfg", "job").splitlines()
    return [" ".join(re.findall(r"attention\S*", line)) for line in lines if "seed=0" in line]


FULL_SCALE = ("imagenet", "wikitext103", "ade20k")


@pytest.mark.parametrize("name", [*FULL_SCALE, *(f"{task}_family" for task in FULL_SCALE), "cifar"])
def test_every_job_of_a_shipped_sweep_passes_its_checks(name):
    assert {"attention=rpc", "attention=softmax"} <= {word for job in jobs(f"sweep={name}") for word in job.split()}


def test_a_variants_seeds_follow_one_another_in_the_cifar_sweep():
    lines = run("train", "sweep=cifar", "attention=rpc", "--cfg", "job")
    assert re.findall(r"seed=(\d)", lines) == list("0123456789") * 3


def test_the_study_from_scratch_asks_for_its_data_root(monkeypatch):
    monkeypatch.delenv("DATA_ROOT", raising=False)
    assert "export DATA_ROOT=" in mistake("train", sweep="from_scratch", seed=0, attention="rpc")
    monkeypatch.setenv("DATA_ROOT", "data")
    assert len(jobs("sweep=from_scratch")) == 26


def test_the_study_without_training_lists_its_jobs(monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "data")
    listed = run("eval", "sweep=without_training", "--cfg", "job")
    assert (listed.count("checkpoint=hf/google/"), listed.count("checkpoint=hf/distilbert/")) == (7, 4)


def test_the_segmentation_sweep_finds_its_parents_under_its_own_root(monkeypatch):
    configs = []
    monkeypatch.setattr(sweep, "run_job", lambda _, config: configs.append(config))
    run("train", sweep="ade20k", seed=0, attention="rpc", runs_root="elsewhere")
    assert [config["init_from"] for config in configs] == ["elsewhere/imagenet"]


def test_variants_on_the_command_line_narrow_a_sweep_or_join_it():
    assert jobs("sweep=wikitext103", "attention=rpc,fourier") == ["attention=rpc", "attention=fourier attention.r=2"]
    plugin = f"plugins={CHECKOUT / 'examples/gated.py'}"
    assert jobs("sweep=wikitext103", plugin, "attention=rpc,gated") == ["attention=rpc", "attention=gated"]
    assert jobs("-m", "attention=rpc,softmax") == ["attention=rpc", "attention=softmax"]


def test_a_sweep_file_runs_each_line_once_and_the_report_shows_the_shrinkage():
    text = "shared: [trainer.max_steps=9, attention.lam=9]\njobs:\n- attention=symmetric,rpc\n- attention.lam=9,inf\n"
    Path("mine.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "4 jobs, 3 differ" in run("train", "sweep=mine.yaml", *TINY, "trainer.max_steps=1")
    assert {read(file)["training"]["step"] for file in Path("runs").rglob("results.json")} == {1}
    assert re.search(r"shrinkage_share\s+-+ +-+\s+rpc lam=9 +0\.\d+\s+rpc lam=inf +0\s", run("report", "runs"))

    assert Path("report/report.png").read_bytes().startswith(b"\x89PNG")
    assert "Several rows could be" not in run("report", "runs")
    assert "Several rows could be" in run("report", "runs/digits/rpc-*")
    assert "Several rows could be" not in run("report", "runs/digits/rpc-*", "--baseline", "rpc lam=9")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "a list `jobs`") for text in ("jobs: []", "job: [seed=1]", "")),
        ("jobs: [", "not valid YAML, at line 1"),
        ("shared: 2024-13-45", "put it in quotes"),
        ("jobs: [{seed: 1}]", "the entry '{'seed': 1}'"),
        ("shared: [seed=0,1]\njobs: [attention=rpc]", "the entry '1'"),
        ("jobs: [seed=0]\njobs: [seed=1]", "twice"),
        ("jobs: [seed=0 seed=1]", "both seed=0 and seed=1"),
        ("jobs: [seed=0, seed=1 hydra/launcher=slurm]", "move it to `shared`"),
        ("jobs: [attention=rpc, attention=softmax attention.lam=1]", "No variant of the line"),
        ("jobs: [attention=rpc, attention.lamda=1]", "Nothing was started. attention.lamda=1"),
    ],
)
def test_a_mistake_in_a_sweep_file_is_named_before_any_job_starts(text, message):
    Path("bad.yaml").write_text(text)
    assert message in mistake("train", sweep="bad.yaml")
    assert not list(Path().glob("runs/digits"))


def test_a_cause_that_all_jobs_share_is_given_once(capsys):
    with pytest.raises(SystemExit):
        run("train", "-m", "task=imagenet", "model=vit_digits", seed="0,1,2")
    first, *others, _ = capsys.readouterr().err.splitlines()
    assert "data.root" in first
    assert others == ["warning: seed=1: the same.", "warning: seed=2: the same."]
    assert "choose from ade20k" in mistake("train", sweep="absent")
    assert "try sweep" in mistake("train", sweeps="study")


def test_every_job_of_the_text_sweep_passes_its_checks():
    assert len(jobs("sweep=text_classification_family", f"init_from={saved('bert', 'bert')}")) == 20
