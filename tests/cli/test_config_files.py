"""A config file is applied or refused by name, a path may hold any character, and nothing is boundless."""

from pathlib import Path

import pytest
import yaml

from robust_attention.config.composing import compose
from tests.commands import TINY, TINY_LM, mistake, read, run
from tests.layouts import corpus, split_folders

SHORT = *TINY, "trainer.max_steps=1", "suites.clean.samples=8"
OWN = "--config-dir", "mine"


def write(name, text):
    Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
    Path("mine", name).write_bytes(text.encode())


@pytest.mark.parametrize(
    "head", ["", "# Mine.\n# @package _global_\n", "\ufeff# @package _global_\r\n", "\n---\n#@package _global_\n"]
)
def test_an_experiment_applies_whatever_its_header(head):
    write("experiment/own.yaml", f"{head}defaults:\n  - override /attention: scaled\nseed: 7\n")
    config = yaml.safe_load(run("train", *OWN, "experiment=own", "--cfg", "job", "--resolve"))
    assert (config["seed"], config["attention"]["name"]) == (7, "scaled")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("experiment/own.yml", "seed: 7", "rename it to own.yaml"),
        ("experiment/own.yaml", "# seed: 7", "sets nothing"),
        ("experiment/own.yaml", "sead: 7", "no option 'sead'"),
        ("experiment/own.yaml", "task: imagenet", "override /task: imagenet"),
        ("experiment/own.yaml", "# @package experiment\nseed: 7", "has no effect"),
        ("experiment/own.yaml", "optim:\n\tlr: 1", "at line 2"),
        ("experiment/own.yaml", "seed: 1\nseed: 2", "own.yaml"),
        ("experiment/own.yaml", "- seed: 7", "holds a list"),
        ("experiment/own.yaml", "seed: " + "[" * 5000, "nested more than"),
        ("experiment/own.yaml", BOMB, "more than 100,000 values"),
        ("experiment/own.yaml", "a: &a [*a]", "contains itself"),
    ],
    ids=range(11),
)
def test_a_file_that_would_have_no_effect_is_refused(name, text, message):
    write(name, text)
    assert message in mistake("train", *SHORT, "experiment=own", *OWN)


def test_a_file_takes_the_place_of_a_shipped_one_with_a_notice(capsys):
    write("optim/small.yaml", "lr: 0.123")
    assert "lr: 0.123" in run("train", *OWN, "--cfg", "job")
    assert compose("train", OWN)[0].config["optim"] == {"lr": 0.123}
    assert "is used in place of the shipped file" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train.yaml", "suites/clean.yaml"])
def test_a_file_that_a_shipped_one_hides_is_refused(name):
    write(name, "seed: 7")
    assert f"{name} would have no effect" in mistake("train", *SHORT, *OWN)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["attention.iterations=1000000"], "limit is 1,000"),
        (["model.image_size=100000"], "limit is 65,536"),
        (["experiment=wikitext103_mini", "model.context=100000000"], "limit is 65,536"),
        (["-m", "seed=range(1000000000)"], "10,000 jobs"),
        (["-m", "seed=range(200)", "optim.lr=range(1,200)"], "10,000 jobs"),
        (["seed=" + "[" * 3000], "nested more than"),
    ],
    ids=range(6),
)
def test_a_value_past_its_limit_is_one_line(words, message):
    assert message in mistake("train", *words)


@pytest.mark.parametrize("run_dir", ["${attention.name}-${seed}", "${hydra:mode}${hydra:job.num}"])
def test_a_sweeps_jobs_are_those_that_hydra_composes(run_dir):
    words = "-m", "attention=rpc,scaled", "seed=range(2)", "+optim.extra=1", "~ema.decay"
    ours = compose("train", [*words, f"run_dir={run_dir}"])
    hydras = compose("train", [*words, f"run_dir={run_dir}", "--config-name=train"])  # A flag leaves it to Hydra.
    assert len({job.config["run_dir"] for job in ours}) >= 4
    assert [job.config for job in ours] == [job.config for job in hydras]


@pytest.mark.long
def test_paths_may_hold_equals_signs_and_commas():
    data, top = split_folders(Path("n=3,raw")), Path("lr=1,wd=2")
    own = *SHORT, "task=imagenet", "model=vit_digits", "batch_size=6"
    run("prepare", data, packed := "n=3,packed")
    run("train", *own, f"data.root={packed}", run_dir=top / "a=1,b")
    run("train", "-m", *own, f"data.root={data}", "attention=softmax", init_from=top / "a=1,b", runs_root=top)
    run("train", *TINY_LM, f"data.root={corpus(Path('t=1,x'))}", "trainer.max_steps=1", run_dir="lm=1,x")
    assert run("eval", checkpoint=top, suite="noise").count("Cells:") == 2
    assert run("eval", checkpoint=f"[{top / 'a=1,b'},lm=1,x]").count("Cells:") == 2
    assert "2 done" in run("status", top)
    run("report", top, "--baseline", top / "a=1,b", "--out", "r=1,x")
    run("export", top / "a=1,b", "e=1,x")
    run("analyze", top / "a=1,b", samples=2, run_dir="a=1,x")
    run("doctor", "system", out="d=1,x.json")
    run("bench", "operator", size="smoke", compile="false", tasks="images", out="b=1,x.json")
    assert Path("r=1,x/report.csv").is_file()
    assert all(map(read, ["e=1,x/config.json", "a=1,x/analysis.json", "d=1,x.json", "b=1,x.json"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attention: softmax", "write `- override /attention: softmax`"),
        ("optim:", "`optim:` is empty"),
        ("data:", "`data:` is empty"),
    ],
)
def test_a_plain_value_in_a_groups_place_is_one_line(text, message):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(text)
    assert message in mistake("train", "--config-dir", "mine", "experiment=own")


@pytest.mark.parametrize("name", ["2024", "3_layers", "1e-3"])
def test_an_experiments_name_may_start_with_a_digit(name):
    Path("mine/experiment").mkdir(parents=True)
    Path(f"mine/experiment/{name}.yaml").write_text("seed: 77")
    assert "seed: 77" in run("train", "--config-dir", "mine", f"experiment={name}", "--cfg", "job")


def test_a_variants_own_file_may_extend_a_shipped_one():
    Path("mine/attention").mkdir(parents=True)
    Path("mine/attention/own.yaml").write_text("defaults: [rpc, _self_]")
    assert "name: own" in run("train", "--config-dir", "mine", "attention=own", "--cfg", "job")


def test_one_experiments_own_sweep_does_not_spread_to_another():
    write("experiment/a.yaml", "hydra: {sweeper: {params: {seed: '1,2'}}}")
    write("experiment/b.yaml", "seed: 7")
    assert [job.config["seed"] for job in compose("train", ["-m", *OWN, "experiment=a,b"])] == [0, 7]
    assert [job.config["seed"] for job in compose("train", ["-m", *OWN, "experiment=a"])] == [1, 2]
    assert [job.config["seed"] for job in compose("train", ["-m", "hydra.sweeper.params={seed:'3,4'}"])] == [3, 4]


def test_a_glob_sweeps_a_group_of_the_users_beside_a_search_path():
    for name in "pq":
        write(f"callbacks/{name}.yaml", f"{name}: {{}}")
    jobs = compose("train", ["-m", *OWN, f"hydra.searchpath=[file://{Path.cwd()}]", "+callbacks=glob(*)"])
    assert [list(job.config["callbacks"]) for job in jobs] == [["p"], ["q"]]


def test_a_job_knows_hydras_folder_and_hydras_settings_are_not_swept():
    (job,) = compose("train", ["run_dir=${hydra:runtime.output_dir}"])
    assert job.config["run_dir"] == str(Path.cwd())
    assert "cannot be swept" in mistake("train", "-m", "hydra/launcher=slurm", "hydra.launcher.partition=a,b")
