import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from robust_attention.launch import scheduler
from robust_attention.tasks.classification import ClassificationModule
from tests.commands import CHECKOUT, TINY, mistake, read, run

SHORT = *TINY, "trainer.max_steps=1", "suites.clean.samples=8"
SLURM = "-m", *SHORT, "hydra/launcher=slurm", "hydra.launcher.wait=false"


@pytest.fixture
def submitted(monkeypatch):
    """A scheduler with GPUs that takes any job and starts none. Gives the scripts that it got."""
    programs = {
        "squeue": "cat queue 2>/dev/null; true",
        "sinfo": "echo gpu:4",
        "srun": "",
        "sbatch": """case "$*" in *--nodes=9*) echo "too many nodes" >&2; exit 1;; --test-only*)
            case "$*" in *"${REFUSED:-nothing}"*) echo "no such node" >&2; exit 1;; esac; exit 0;; esac
            n=$(($(cat queue 2>/dev/null | wc -l) + 1)); cp "$1" script$n; env > variables
            echo "$n PENDING $(sed -n 's/#SBATCH --job-name=//p' "$1")" >> queue; echo "Submitted batch job $n" """,
    }
    Path("bin").mkdir()
    for name, text in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    return lambda: [file.read_text() for file in sorted(Path().glob("script*"))]


def test_an_option_applies_to_the_variants_that_have_it_and_equal_jobs_run_once():
    printed = run("train", "-m", *SHORT, "attention=symmetric,rpc", "attention.iterations=1,2")
    assert (printed.count("Run folder"), printed.count("not trained again")) == (3, 0)
    with pytest.raises(SystemExit):
        run("train", "-m", *SHORT, "attention=symmetric,rpc", "attention.iteration=1")


def test_a_sweep_goes_on_past_an_unexpected_error(monkeypatch, capsys):
    loss = ClassificationModule.loss
    monkeypatch.setattr(
        ClassificationModule, "loss", lambda self, batch: loss(self, batch) if self.config.seed else 1 / 0
    )
    with pytest.raises(SystemExit):
        run("train", "-m", *SHORT, "seed=0,1")
    assert "1 of 2 jobs failed" in capsys.readouterr().err
    assert run("status").endswith("1 done, 1 failed\n")


def test_nodes_and_gpus_are_set_once_and_the_site_gives_the_rest(submitted, monkeypatch):
    Path("site.sh").write_bytes(b"\xef\xbb\xbfSITE_PARTITION=big\r\nSITE_MINUTES=90 # short\rSITE_ACCOUNT='a; b'\r\n")
    monkeypatch.setenv("ROBUST_ATTENTION_SITE", "site.sh")
    hardware = "trainer.accelerator=auto", "trainer.devices=4", "trainer.num_nodes=2"
    run("train", *SLURM, *hardware, "hydra.launcher.timeout_min=60", "hydra.launcher.additional_parameters.exclude=n7")
    (script,) = submitted()
    flags = (
        "nodes=2",
        "ntasks-per-node=4",
        "gpus-per-node=4",
        "partition=big",
        "time=60",
        "account='a; b'",
        "exclude=n7",
    )
    assert all(f"#SBATCH --{flag}\n" in script for flag in flags)
    assert "SITE_PARTITION" not in os.environ


def test_a_job_gets_the_users_sbatch_variables_and_none_of_an_interactive_jobs(submitted, monkeypatch):
    for name, value in {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "other.conf", "SLURM_MEM_PER_CPU": "1"}.items():
        monkeypatch.setenv(name, value)
    run("train", "-m", *SHORT, "hydra/launcher=slurm", "hydra.launcher.wait=false")
    passed = [line for line in Path("variables").read_text().splitlines() if line.startswith(("SBATCH_", "SLURM_"))]
    assert sorted(passed) == ["SBATCH_ACCOUNT=lab", "SLURM_CONF=other.conf"]


def resources(script):
    return sorted(re.findall(r"^#SBATCH --((?:cpus|mem|gpus).*)", script, re.MULTILINE))


@pytest.mark.parametrize(
    ("site", "words", "expected"),
    [
        ("", "", "cpus-per-task=8 gpus-per-node=4 mem=128G"),
        ("SITE_GPU_TYPE=a100", "trainer.accelerator=cpu", ""),
        ("SITE_GPU_TYPE=a100 SITE_CPUS_PER_GPU=5 SITE_MEMORY_GB=9", "", "cpus-per-task=5 gpus-per-node=a100:4 mem=9G"),
        ("SITE_GPU_TYPE=a100", "hydra.launcher.gpu_type=3090", "cpus-per-task=8 gpus-per-node=3090:4 mem=128G"),
        ("", "hydra.launcher.additional_parameters.mem-per-cpu=2G", "cpus-per-task=8 gpus-per-node=4 mem-per-cpu=2G"),
        ("SBATCH_CPUS_PER_GPU=6 SBATCH_MEM_PER_GPU=9G", "", "gpus-per-node=4"),
        ("", "hydra.launcher.additional_parameters.exclusive=true", "gpus-per-node=4"),
        ("REFUSED=--mem", "", "cpus-per-task=8 gpus-per-node=4"),
    ],
)
def test_a_job_on_gpus_asks_for_cpus_memory_and_a_type(submitted, monkeypatch, capsys, site, words, expected):
    Path("site.sh").write_text(site)
    monkeypatch.setenv("ROBUST_ATTENTION_SITE", "site.sh")
    run("train", *SLURM, "trainer.accelerator=gpu", "trainer.devices=4", *words.split())
    (script,) = submitted()
    assert resources(script) == expected.split()
    assert re.findall(r"^srun .*(cpus-per-task=\d+)", script, re.MULTILINE) == re.findall("cpus-per-task=.", expected)
    assert ("SLURM refuses the default --mem=128G" in capsys.readouterr().err) == ("REFUSED" in site)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("attention.iterations=4,0", "Nothing was submitted. attention.iterations=0"),
        ("trainer.devices=1,3", "cannot be divided among 3 devices"),
        ("trainer.num_nodes=9 batch_size=72", "too many nodes"),
        ("seed=0,1 run_dir=one", "would share one"),
        ("hydra.launcher.gpus_per_node=2", "as trainer.num_nodes and trainer.devices"),
        ("hydra.launcher.gpu_type=a100:4", "without a count"),
        ("hydra.launcher.gpu_type=a100", "would run on CPUs"),
        ("hydra.launcher.partitions=a", "no option 'partitions'"),
        ("hydra.launcher.timeout_min=2", "told to stop as it starts"),
    ],
)
def test_one_bad_job_keeps_all_out_of_the_queue(submitted, words, message):
    assert message in mistake("train", *SLURM, *words.split())
    assert not submitted()


def test_a_wider_sweep_submits_only_what_is_missing(submitted):
    run("train", *SHORT)
    run("train", *SLURM, "seed=0,1", "hydra.launcher.dry_run=true")
    assert not submitted()
    states = [line.split()[1] for line in run("train", *SLURM, "seed=0,1").splitlines() if line.startswith("seed=")]
    assert (states, len(submitted())) == (["done", "submitted"], 1)
    run("train", *SLURM, "seed=0,1,2")
    assert run("status").endswith("1 done, 2 queued\n")
    run("train", *SLURM, "suite=fgsm,noise")  # Trained, but not scored on these; and one folder, so one job.
    assert len(scheduler.queue()) == 3
    run("eval", "-m", "checkpoint=runs", "suite=clean,fgsm,noise", "hydra/launcher=slurm", "hydra.launcher.wait=false")
    assert len(scheduler.queue()) == 5
    Path("queue").unlink()
    assert run("status").count("was cancelled or killed") == 5


def test_a_run_that_has_lost_its_last_checkpoint_is_not_submitted_again(submitted):
    run("train", *SHORT, run_dir="run")
    Path("run/checkpoints/last.ckpt").unlink()
    assert " done " in run("train", *SLURM, run_dir="run")
    assert "has finished, but" in run("train", *SLURM, "suite=fgsm", run_dir="run")
    assert not submitted()


def test_without_a_scheduler_the_launcher_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("ROBUST_ATTENTION_SITE")
    assert "There is no squeue here" in mistake("train", *SLURM)
    assert "add hydra/launcher=slurm" in mistake("train", "hydra.launcher.wait=false")


@pytest.mark.slow
@pytest.mark.long
def test_a_snapshot_runs_its_own_code_and_plug_ins_and_the_report_tells_it_apart():
    Path("gated.py").write_text((CHECKOUT / "examples/gated.py").read_text())
    words = *SHORT, "plugins=gated.py", "attention=gated"
    script = (
        "from robust_attention.cli import main; import sys; main('snapshot', sys.argv[1:]); main('train', sys.argv[2:])"
    )
    done = subprocess.run([sys.executable, "-c", script, "train", *words], capture_output=True, text=True, check=True)
    snapshot = Path(done.stdout.splitlines()[0])
    Path("gated.py").write_text("raise ValueError")
    with (snapshot / "robust_attention/errors.py").open("a") as source:
        source.write("# edited\n")
    command = [sys.executable, "-m", "robust_attention", "train", *words, "seed=1"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(snapshot)}, capture_output=True, check=True)
    (results,) = Path("runs").glob("digits/*/seed1/results.json")
    assert (
        read(results)["training"]["environment"]["commit"]
        == json.loads((snapshot / "snapshot.json").read_text())["commit"]
    )
    assert "its seeds ran different code" in run("report", "runs")


def test_a_sweep_file_that_names_the_launcher_gets_the_sites_settings(submitted, monkeypatch):
    Path("site.sh").write_text("SITE_PARTITION=big")
    monkeypatch.setenv("ROBUST_ATTENTION_SITE", "site.sh")
    Path("mine.yaml").write_text("shared: [hydra/launcher=slurm]\njobs: [seed=0, seed=1]")
    run("train", *SHORT, "hydra.launcher.wait=false", sweep="mine.yaml")
    assert ["--partition=big" in script for script in submitted()] == [True, True]
