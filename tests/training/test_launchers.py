"""However ranks are started, they work together or say how to; none hangs in silence or trains alone."""

import re
import subprocess
from pathlib import Path

import pytest

from robust_attention import printing
from robust_attention.distributed.env import DistributedEnv
from tests.commands import TINY, command_line, mistake, read, run
from tests.processes import succeed

SHORT = *TINY, "trainer.max_steps=2", "suites.clean.samples=8"


def open_mpi(rank):
    counts = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(count) for name, count in counts.items()}


def with_variables(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.mark.slow
def test_mpiruns_ranks_train_one_model_and_each_says_who_it_is():
    printed = succeed("train", *SHORT, ranks=2, variables=open_mpi, run_dir="run")
    assert sorted(re.findall(r"Rank (\d) of 2 on \S+, started by mpirun, waits for the others", printed)) == ["0", "1"]
    assert read("run/results.json")["training"]["hardware"].startswith("2 ×")


def test_mpichs_variables_place_a_rank(monkeypatch):
    with_variables(monkeypatch, "PMI_RANK=3 MPI_LOCALRANKID=1 PMI_SIZE=4 MPI_LOCALNRANKS=2")
    assert DistributedEnv.given() == DistributedEnv(3, 1, 2, 2, "mpirun")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1 WORLD_SIZE=2", "torchrun --nnodes"),
        ("WORLD_SIZE=4", "would run alone"),
        ("LOCAL_RANK=1", "would run alone"),
        ("NODE_RANK=1", "would run alone"),
        ("PMIX_RANK=1", "would run alone"),
        ("RANK=2 LOCAL_RANK=0 WORLD_SIZE=2", "ranks count from 0"),
        ("RANK=one LOCAL_RANK=0 WORLD_SIZE=2", "whole number"),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0", "unset RANK"),
    ],
)
def test_a_partial_environment_is_refused(monkeypatch, variables, message):
    with_variables(monkeypatch, variables)
    assert message in mistake("train", *SHORT)
    assert not Path("runs").exists()


def test_a_command_typed_into_sruns_shell_runs_alone_and_says_so(monkeypatch, capsys):
    shell = "SLURM_PTY_PORT=4000 SLURM_JOB_NAME=bash SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0"
    with_variables(monkeypatch, shell)
    assert "Rank 0 of 1" in run("train", *SHORT)
    assert "srun --overlap" in capsys.readouterr().err


def test_a_log_file_gets_a_line_for_each_epoch_and_interval_and_no_bar(monkeypatch):
    words = *TINY, "trainer.max_epochs=3", "trainer.limit_train_batches=3", "trainer.limit_val_batches=1"
    printed = run("train", *words, run_dir="one")
    assert "\r" not in printed
    assert re.findall(r"Epoch (\d) of 3, step (\d) of 9", printed) == [("1", "3"), ("2", "6"), ("3", "9")]
    assert re.search(r"step 3 of 9, loss .*, val/top1 .*, 0:00:\d\d left", printed)
    monkeypatch.setattr(printing, "SECONDS_BETWEEN_LINES", 0)
    assert run("train", *words, run_dir="two").count("Epoch ") == 9


@pytest.mark.slow
@pytest.mark.long
def test_a_closed_pipe_does_not_end_a_run():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command_line("train", *SHORT, run_dir="run"), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert read("run/status.json")["state"] == "finished"
