"""The shell scripts, with stand-ins for the programs that they call."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.commands import CHECKOUT

_PROGRAMS = {
    "python": "echo code",
    "srun": 'echo "$@"',
    "pip": 'echo "$@"',
    "sbatch": 'case "$*" in *"${REFUSED:-nothing}"*) echo "no such node" >&2; exit 1;; esac; echo "$@"; '
    "env | grep -v ^REFUSED",
}


def script(name, *arguments, variables=""):
    Path("bin").mkdir(exist_ok=True)
    for program, text in _PROGRAMS.items():
        Path("bin", program).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", program).chmod(0o755)
    environment = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "ROBUST_ATTENTION_SITE": os.devnull}
    environment |= dict(pair.split("=", 1) for pair in variables.split())
    return subprocess.run(["bash", CHECKOUT / name, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("site", "word", "expected"),
    [
        ("", "seed=0", "cpus-per-task=8 gpus-per-node=4 mem=128G"),
        ("SITE_GPU_TYPE=a100", "trainer.accelerator=cpu", ""),
        (
            "SITE_GPU_TYPE=a30 SITE_CPUS_PER_GPU=5 SITE_MEMORY_GB=9",
            "seed=0",
            "cpus-per-task=5 gpus-per-node=a30:4 mem=9G",
        ),
        ("SBATCH_CPUS_PER_GPU=6 SBATCH_MEM_PER_CPU=2G", "seed=0", "gpus-per-node=4"),
        ("SBATCH_EXCLUSIVE=user", "seed=0", "gpus-per-node=4"),
        ("REFUSED=--cpus", "seed=0", "gpus-per-node=4 mem=128G"),
    ],
)
def test_submit_asks_for_cpus_memory_and_a_type(site, word, expected):
    done = script("slurm/submit.sh", "2", "4", "train", word, variables=site)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"--((?:cpus|mem|gpus)\S*)", done.stdout)) == expected.split()
    assert ("SLURM refuses the default --cpus-per-task=8" in done.stderr) == ("REFUSED" in site)


@pytest.mark.parametrize(
    ("site", "message"),
    [("SITE_GPU_TYPE=a100:4", "without a count"), ("SITE_GPU_TYPE=z9 REFUSED=z9", "no such node")],
)
def test_submit_refuses_a_bad_type_in_one_line(site, message):
    done = script("slurm/submit.sh", "1", "4", "train", variables=site)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_submit_keeps_the_users_variables_and_drops_an_interactive_jobs():
    users = "SBATCH_ACCOUNT=lab SLURM_CONF=/etc/other.conf"
    jobs = "SLURM_JOB_ID=3 SLURM_MEM_PER_CPU=1 SLURMD_NODENAME=a SRUN_DEBUG=3 RANK=0 LOCAL_WORLD_SIZE=1"
    passed = script("slurm/submit.sh", "1", "1", "train", variables=f"{users} {jobs}").stdout.split()
    assert set(passed) & set(f"{users} {jobs}".split()) == set(users.split())


@pytest.mark.parametrize(
    ("job", "has_gpus", "warned"),
    [
        ("SLURM_GPUS_ON_NODE=2 SLURM_CPUS_ON_NODE=16", True, False),
        ("SLURM_JOB_GPUS=0 SLURM_CPUS_ON_NODE=2", True, True),
        ("SLURM_GPUS_PER_NODE=a100:2", True, False),
        ("SLURM_GPUS_ON_NODE=0 SLURM_CPUS_ON_NODE=2", False, False),
    ],
)
def test_a_batch_job_knows_its_gpus_however_they_were_asked_for(job, has_gpus, warned):
    job += " SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1 SLURM_NTASKS_PER_NODE=2 SITE_IMAGE=x.sif ROBUST_ATTENTION_CODE=code"
    done = script("slurm/job.sbatch", "train", variables=job)
    assert done.returncode == 0, done.stderr
    assert ("apptainer exec --nv x.sif" in done.stdout, "under 4 CPUs" in done.stderr) == (has_gpus, warned)


def test_the_documented_slurm_commands_ask_for_cpus_and_memory():
    text = (CHECKOUT / "docs/clusters.md").read_text() + (CHECKOUT / "slurm/job.sbatch").read_text()
    commands = re.findall(r"(?:srun|sbatch) --.*--gpus-per-node.*", text)
    assert len(commands) >= 3
    assert [line for line in commands if "--cpus-per-task=8 --mem=" not in line] == []


def test_the_image_for_cuda_12_keeps_every_pin_but_those_of_cuda_13():
    pins = set(re.findall(r"^\S+==\S+", (CHECKOUT / "docker/requirements.txt").read_text(), re.MULTILINE))
    others, torch = (line.split() for line in script("docker/install_requirements.sh", "12").stdout.splitlines())
    left_out = pins - set(others)
    assert {pin.split("-")[0].split("=")[0] for pin in left_out} == {"cuda", "nvidia", "torch", "torchvision"}
    assert not [pin for pin in others if "nvidia" in pin or "cuda" in pin]
    assert torch[-3].endswith("/cu126")
    assert torch[-2:] == sorted(f"{pin}+cu126" for pin in left_out if pin.startswith("torch"))
    assert script("docker/install_requirements.sh", "13").stdout.endswith("docker/requirements.txt\n")
    assert "CUDA=13 or CUDA=12" in script("docker/install_requirements.sh", "12.8").stderr
