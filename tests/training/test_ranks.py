import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from robust_attention.attention import variant_names
from robust_attention.distributed.env import DistributedEnv
from robust_attention.errors import UserError
from robust_attention.runs.folder import RunFolder
from tests.commands import (
    CHECKOUT,
    TINY,
    TINY_LM,
    TINY_SEGMENTER,
    WHOLE_RECIPE,
    command_line,
    read,
    run,
    run_process,
    stored,
    suites,
)
from tests.layouts import corpus, scene_folders
from tests.processes import Blow, launch, succeed

pytestmark = pytest.mark.slow

# With a large epsilon, Adam does not blow rounding errors up.
STEADY = "trainer.max_steps=3", "optim.eps=0.01", "optim.warmup_epochs=0", "optim.warmup_steps=0", "batch_size=6"


def task_words(task):
    if task == "text":
        return *TINY_LM, f"data.root={corpus(Path('text'))}", "model.dropout=0", *STEADY, "suite=word_swap"
    if task == "scenes":
        return (
            *TINY_SEGMENTER,
            f"data.root={scene_folders(Path('ade'))}",
            "model.decoder_dropout=0",
            *STEADY,
            "suite=fgsm",
        )
    return *TINY, *STEADY, "suite=pgd", "suites.pgd.samples=23", "suites.pgd.steps=2"


@pytest.mark.parametrize("task", ["digits", "text", "scenes"])
def test_ranks_take_one_ranks_update_and_give_its_scores(task):
    words = task_words(task)
    run("train", *words, run_dir="one")
    assert succeed("train", *words, "max_device_batch=1", ranks=2, run_dir="two").count("2 device(s) × 1 × 3") == 1
    one, two = stored("one"), stored("two")
    torch.testing.assert_close(two["state_dict"], one["state_dict"], atol=1e-6, rtol=1e-5)
    assert two["progress"]["history"][-1] == pytest.approx(one["progress"]["history"][-1], rel=1e-4)

    succeed(
        "eval",
        f"suite=[{','.join(suites('one'))}]",
        "trainer.accelerator=cpu",
        ranks=3,
        checkpoint="one",
        run_dir="three",
    )
    for name, expected in suites("one").items():
        for found in (suites("two")[name], suites("three")[name]):
            assert (found["samples"], found["protocol"]) == (expected["samples"], expected["protocol"])
            assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)


@pytest.mark.long
def test_no_variant_leaves_a_parameter_unused_with_activation_checkpointing():
    words = *TINY, *STEADY, "suites.clean.samples=4", "trainer.limit_val_batches=1", "model.dropout=0"
    variants = f"attention={','.join(variant_names())}", "attention.form=scalar,matrix"
    succeed("train", "-m", *words, *variants, "activation_checkpointing=true", ranks=2)
    assert len(list(Path("runs").glob("digits/*/seed0/results.json"))) == len(variant_names()) + 1


@pytest.mark.parametrize("attention", ["rpc", "elliptical"])
def test_activation_checkpointing_saves_memory_and_changes_no_bit(attention):
    words = *TINY, "model.depth=4", "model.dropout=0.2", "trainer.max_steps=2", f"attention={attention}"
    for switch in ("false", "true"):
        run("train", *words, activation_checkpointing=switch, run_dir=f"run_{switch}")
    plain, recomputed = stored("run_false"), stored("run_true")
    torch.testing.assert_close(recomputed["state_dict"], plain["state_dict"], atol=0, rtol=0)
    assert recomputed["progress"]["peak_memory_mib"] < 0.8 * plain["progress"]["peak_memory_mib"]


@pytest.mark.parametrize("place", ["batch", "validation"])
def test_one_ranks_error_stops_all_and_is_the_one_recorded(place):
    codes, printed = launch(
        "train", *TINY, *STEADY, ranks=2, blow=Blow(place, 3 if place == "validation" else 1, None, 1), run_dir="run"
    )
    assert codes == [1, 1]
    assert (printed.count("Traceback"), printed.count("ZeroDivisionError: planted")) == (1, 1)
    assert read("run/status.json")["error"] == "ZeroDivisionError: planted"


def test_a_non_finite_loss_on_one_rank_stops_all_and_leaves_the_last_good_checkpoint():
    codes, printed = launch("train", *WHOLE_RECIPE, ranks=2, blow=Blow("nan", 4, rank=1), run_dir="run")
    assert (codes, printed.count("non-finite by step 5")) == ([1, 1], 1)
    assert (read("run/status.json")["state"], stored("run")["global_step"]) == ("diverged", 4)


def test_srun_gives_the_device_count_and_a_wrong_one_is_one_line():
    def srun(rank):
        return {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}

    assert "2 device(s)" in succeed("train", *TINY, *STEADY, ranks=2, variables=srun)
    codes, printed = launch("train", *TINY, "trainer.devices=4", ranks=2, variables=srun)
    assert (codes, printed.count("error:"), printed.count("\n")) == ([1, 1], 1, 3)
    assert "that srun started is 2" in printed


def test_ranks_that_were_given_different_runs_do_not_train():
    def node(rank):
        return DistributedEnv(rank, 0, 1, 2, "").variables() | {"MASTER_ADDR": "127.0.0.1", "OWN_SEED": str(rank)}

    codes, printed = launch("train", *TINY, "seed='${oc.decode:${oc.env:OWN_SEED}}'", ranks=2, variables=node)
    assert (codes, printed.count("error:"), printed.count("\n")) == ([1, 1], 1, 3), printed
    assert "On rank 1: The run is not rank 0's: seed" in printed
    assert not Path("runs").exists()


def test_two_nodes_of_one_rank_are_two_ranks():
    printed = succeed(
        "train",
        *TINY,
        *STEADY,
        ranks=2,
        variables=lambda rank: DistributedEnv(rank, 0, 1, 2, "").variables() | {"MASTER_ADDR": "127.0.0.1"},
    )
    assert printed.count("2 device(s) × 3") == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ENVIRONMENT": "BATCH"}, None),
        ({"ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, (5, 1, 4, 2)),
        ({"SLURM_STEP_NUM_TASKS": "7"}, "unevenly"),
    ],
)
def test_a_batch_script_is_no_rank_and_a_step_is(monkeypatch, variables, expected):
    job = {
        "SLURM_NTASKS": "8",
        "SLURM_NNODES": "2",
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
        "SLURM_NODELIST": "g[03-05,9],h1",
    }
    for name, value in (job | variables).items():
        monkeypatch.setenv(name, value)
    if expected == "unevenly":
        with pytest.raises(UserError, match=expected):
            DistributedEnv.given()
    elif expected is None:
        assert DistributedEnv.given() is None
    else:
        assert DistributedEnv.given() == DistributedEnv(*expected, "srun")
        assert DistributedEnv.given().rendezvous()["MASTER_ADDR"] == "g03"


@pytest.mark.long
def test_a_local_sweep_on_two_ranks_has_one_folder_for_each_job():
    printed = run_process("train", "-m", *TINY, *STEADY, "trainer.devices=2", "seed=0,1")
    assert printed.count("2 device(s) × 3") == 2
    assert sorted(path.parent.name for path in Path().rglob("results.json")) == ["seed0", "seed1"]


def test_torchrun_starts_the_ranks():
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*torchrun, CHECKOUT / "train.py", *TINY, *STEADY], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout.count("2 device(s) × 3")) == (0, 1), done.stderr


@pytest.mark.parametrize(
    ("number", "workers"),
    [(signal.SIGTERM, 0), *(pytest.param(one, 1, marks=pytest.mark.long) for one in (signal.SIGTERM, signal.SIGKILL))],
)
def test_a_signal_to_the_command_reaches_its_ranks(number, workers):
    words = *TINY, "trainer.devices=2", "trainer.max_epochs=1000", f"data.workers={workers}"
    run_folder = RunFolder(Path("run"))
    with subprocess.Popen(
        command_line("train", *words, run_dir="run"), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        while not run_folder.last_checkpoint.exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.05)
        job.send_signal(number)
        # stderr closes when the last rank and worker has gone.
        _, errors = job.communicate(timeout=60)
    assert not run_folder.is_being_trained()
    if number == signal.SIGTERM:
        assert (job.returncode, errors.count("\n"), read("run/status.json")["state"]) == (143, 1, "stopped"), errors
    else:
        assert "it was killed" in run("status", "run")
