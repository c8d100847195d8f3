"""On the real scheduler that `make test-slurm` starts."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

from robust_attention.runs.folder import RunFolder
from tests.commands import CHECKOUT, TINY, command_line, read, run, run_process, stored, suites

pytestmark = pytest.mark.slurm

RECIPE = (
    *TINY,
    "augment=deit",
    "ema.enabled=true",
    "data.workers=1",
    "trainer.max_epochs=8",
    "trainer.enable_progress_bar=false",
)


def ask(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        logs = "\n".join(file.read_text() for file in Path().rglob("*.out")) if time.monotonic() > deadline else None
        assert logs is None, logs
        time.sleep(0.2)


def queue():
    return ask("squeue", "--noheader", "--format=%i").split()


def assert_same_bits(one, other):
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(stored(one)[key], stored(other)[key], atol=0, rtol=0)


def test_a_sweep_is_signalled_requeues_resumes_and_finishes():
    shutil.copy(CHECKOUT / "examples/gated.py", "gated.py")
    sweep = "-m", *RECIPE, "plugins=gated.py", "attention=rpc,gated", "trainer.devices=2", "hydra/launcher=slurm"
    run_process("train", *sweep, "hydra.launcher.wait=false", "runs_root=my runs")
    Path("gated.py").rename("kept.py")  # Neither the jobs nor their requeues read it.
    waiting = {read(file)["id"]: RunFolder(file.parents[1]) for file in Path("my runs").rglob("*.job.json")}
    folders = sorted(one.path for one in waiting.values())
    assert sorted(waiting) == sorted(queue())

    def signal_those_that_have_saved():
        for job in [job for job, folder in waiting.items() if folder.last_checkpoint.exists()]:
            ask("scancel", "--signal=USR2", job)
            del waiting[job]
        return not waiting

    wait_until(signal_those_that_have_saved)
    wait_until(lambda: not queue())
    for folder in folders:
        log = next(folder.glob("slurm/*_0_log.out")).read_text()
        assert (log.count("The job is requeued"), log.count("resuming from step"), log.count("Traceback")) == (
            1,
            1,
            0,
        ), log
    assert run("status", "my runs").endswith("2 done\n")
    assert "Left out" not in run("report", "my runs")

    Path("kept.py").rename("gated.py")
    assert run_process("train", *sweep, "runs_root=my runs").count(" done ") == 2
    run_process("train", *RECIPE, "trainer.devices=2", run_dir="unbroken")
    assert_same_bits(folders[1], "unbroken")

    scoring = "-m", "checkpoint=my runs", "plugins=gated.py", "suite=noise", "trainer.devices=2", "hydra/launcher=slurm"
    assert run_process("eval", *scoring, "trainer.accelerator=cpu").count(" done ") == 2
    assert all(suites(folder)["noise"]["samples"] == 359 for folder in folders)


def test_an_sbatch_job_is_warned_and_preempted_and_finishes():
    job = ask(CHECKOUT / "slurm/submit.sh", "1", "2", "train", *RECIPE, "run_dir=run")
    log = Path(f"slurm-{job}.out")
    wait_until(RunFolder(Path("run")).last_checkpoint.exists)
    ask("scancel", "--signal=USR1", job)
    wait_until(lambda: "resuming from step" in log.read_text())
    first = read("run/status.json")["step"]
    wait_until(lambda: read("run/status.json")["step"] > first)
    ask("sbatch", "--partition=urgent", "--ntasks=8", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not queue())
    printed = log.read_text()
    expected = {"Stopped by SIGUSR1": 1, "Stopped by SIGTERM": 1, "resuming from step": 2, "Traceback": 0}
    assert {text: printed.count(text) for text in expected} == expected, printed
    assert "Left out" not in run("report", "run")
    assert not list(Path().glob(".slurm-*"))
    run_process("train", *RECIPE, "trainer.devices=2", run_dir="unbroken")
    assert_same_bits("run", "unbroken")


def test_a_job_that_fails_on_one_rank_ends_and_is_listed():
    Path("fails.py").write_text(
        "import os\n"
        "from robust_attention.attention import Variant, register\n"
        "@register('fails')\n"
        "class Fails(Variant):\n"
        "    def forward(self, q, k, v, context): return q + k + v + 1 // (os.environ.get('RANK') != '1')\n"
    )
    words = *RECIPE, "plugins=fails.py", "attention=fails", "trainer.devices=2", "hydra/launcher=slurm"
    done = subprocess.run(command_line("train", *words), capture_output=True, text=True, timeout=300)
    assert (done.returncode, "ZeroDivisionError" in done.stdout) == (1, True), done.stdout + done.stderr
    assert "ZeroDivisionError" in run("status")


def held(*options):
    """What SLURM notes of the one job in the queue, which is then cancelled."""
    (job,) = queue()
    noted = dict(field.split("=", 1) for field in ask("scontrol", "show", "job", job).split() if "=" in field)
    ask("scancel", job)
    wait_until(lambda: not queue())
    return [noted[option] for option in options]


@pytest.mark.parametrize(("gpus", "cpus"), [(1, "8"), (2, "1")])
def test_slurm_takes_the_gpus_type_and_the_defaults_that_fit_its_node(monkeypatch, gpus, cpus):
    monkeypatch.setenv("SITE_GPU_TYPE", "a100")
    words = [word for word in TINY if word != "trainer.accelerator=cpu"]
    expected = [f"gres:gpu:a100:{gpus}", cpus, f"{32 * gpus}G"]
    ask(CHECKOUT / "slurm/submit.sh", "1", str(gpus), "train", *words)
    assert held("TresPerNode", "CPUs/Task", "MinMemoryNode") == expected
    run("train", *words, f"trainer.devices={gpus}", "hydra/launcher=slurm", "hydra.launcher.wait=false")
    assert held("TresPerNode", "CPUs/Task", "MinMemoryNode") == expected


def test_apptainer_gets_the_gpus_of_gres(monkeypatch):
    Path("apptainer").write_text('#!/bin/sh\necho "$@"\n')
    Path("apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SITE_IMAGE", "image.sif")
    monkeypatch.setenv("ROBUST_ATTENTION_CODE", "code")
    ask("sbatch", "--wait", "--gres=gpu:1", "--cpus-per-gpu=4", "--output=log", CHECKOUT / "slurm/job.sbatch", "train")
    assert "exec --nv image.sif python" in Path("log").read_text()


def test_tune_waits_for_its_trials_and_submits_nothing_again():
    Path("tune.yaml").write_text(
        "trials: 2\nsearch: {optim.lr: 'choice(0.01, 1e30)'}\nvariants: [softmax]\nfinal: [seed=1]"
    )
    words = "tune.yaml", *TINY, "trainer.max_steps=5", "optim.warmup_epochs=0", "hydra/launcher=slurm"
    assert "optim.lr=0.01" in run("tune", *words).rpartition("diverged")[2]
    assert run("status", "runs/final").endswith("1 done\n")
    assert "True" in Path("runs/trials/digits/trials.csv").read_text()  # The other trial has diverged.
    assert "submitted" not in run("tune", *words)
    assert "To finish" not in run("status")
