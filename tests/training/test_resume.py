import errno
import os
import signal
from pathlib import Path

import pytest
import torch

from robust_attention.training import resuming
from tests.commands import TINY, WHOLE_RECIPE, curves, mistake, read, stored, suites
from tests.processes import Blow, launch, succeed

pytestmark = pytest.mark.slow

# Three epochs of three steps, saved only at each epoch's end.
RECIPE = *WHOLE_RECIPE, "checkpoint_minutes=30", "batch_size=12", "max_device_batch=2", "keep_every=2"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {}

    def on(ranks):
        if ranks not in folders:
            folders[ranks] = tmp_path_factory.mktemp("unbroken")
            succeed("train", *RECIPE, ranks=ranks, run_dir=folders[ranks])
        return folders[ranks]

    return on


def assert_same_run(found, expected):
    for name in ("last", "best", "epoch2"):
        one, other = stored(found, name), stored(expected, name)
        for key in ("state_dict", "ema_state_dict"):
            torch.testing.assert_close(one[key], other[key], atol=0, rtol=0)
        assert one["progress"]["history"] == other["progress"]["history"]
    logs = [
        [{key: value for key, value in row.items() if not key.startswith("speed/")} for row in curves(folder)]
        for folder in (found, expected)
    ]
    assert logs[0] == logs[1]
    assert [row["step"] for row in logs[0]] == list("123456789")
    assert sorted(file.name for file in Path(found, "checkpoints").iterdir()) == [
        "best.ckpt",
        "epoch2.ckpt",
        "last.ckpt",
    ]


@pytest.mark.parametrize(
    ("ranks", "blows"),
    [
        # Each: the blow, and the step that is saved after it.
        (1, [(Blow("batch", 4), 3), (Blow("batch", 5), 3), (Blow("validation", 6), 3), (Blow("save", 9), 6)]),
        (
            1,
            [
                (Blow("batch", 0, signal.SIGINT), 1),
                (Blow("batch", 2, signal.SIGTERM), 3),
                (Blow("validation", 6, signal.SIGINT), 6),
            ],
        ),
        (1, [(Blow("save", 3, signal.SIGUSR1), 3), (Blow("batch", 8, signal.SIGTERM), 9)]),
        (
            2,
            [
                (Blow("batch", 4, signal.SIGKILL, 1), 3),
                (Blow("save", 6), 3),
                (Blow("validation", 9, signal.SIGTERM, 1), 9),
            ],
        ),
        (3, [(Blow("batch", 3, signal.SIGUSR2, 2), 4)]),
    ],
    ids=["killed", "signalled", "at the end", "two ranks", "three ranks"],
)
def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(unbroken, ranks, blows):
    for blow, saved in blows:
        # A worker's fork server takes ten seconds to start, so only a kill and a signal meet one.
        workers = int(blow in (Blow("batch", 4), Blow("batch", 2, signal.SIGTERM)))
        codes, printed = launch("train", *RECIPE, f"data.workers={workers}", ranks=ranks, blow=blow, run_dir="run")
        assert stored("run")["global_step"] == saved, printed
        if blow.signal != signal.SIGKILL:
            assert (codes, read("run/status.json")["state"]) == ([128 + blow.signal] * ranks, "stopped"), printed
            assert "Traceback" not in printed
    assert "bits will differ" not in succeed("train", *RECIPE, ranks=ranks, run_dir="run")
    assert_same_run("run", unbroken(ranks))
    assert suites("run")["clean"]["metrics"] == suites(unbroken(ranks))["clean"]["metrics"]


def test_other_devices_keep_the_batch_and_the_schedule_and_say_so(unbroken):
    launch("train", *RECIPE, blow=Blow("batch", 3, signal.SIGTERM), run_dir="run")
    assert "will not be bitwise identical" in succeed("train", *RECIPE, ranks=2, run_dir="run")
    rates = [[row["lr"] for row in curves(one)] for one in ("run", unbroken(1))]
    assert rates[0] == rates[1]
    assert stored("run")["progress"]["samples"] == 9 * 12


def test_tensorboard_shows_each_step_once():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    launch("train", *RECIPE, logger="tensorboard", blow=Blow("validation", 6), run_dir="run")
    succeed("train", *RECIPE, logger="tensorboard", run_dir="run")
    events = EventAccumulator("run/logs/version_0").Reload()
    for tag in ("train/loss", "epoch"):
        assert [event.step for event in events.Tensors(tag)] == list(range(1, 10))


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch):
    launch("train", *RECIPE, blow=Blow("batch", 0, signal.SIGTERM), run_dir="run")
    before, fsync = Path("run/checkpoints/last.ckpt").read_bytes(), os.fsync

    def full_for_large_files(descriptor):
        if os.fstat(descriptor).st_size > len(before) / 2 and ".ckpt" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_for_large_files)
    monkeypatch.setattr(resuming.log, "warning", lambda *_: None)  # This process may have more threads.
    assert "No space left" in mistake("train", *RECIPE, run_dir="run")
    assert [file.read_bytes() for file in Path("run/checkpoints").iterdir()] == [before]


def test_a_warning_under_any_sbatch_script_requeues_the_job(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    for number in (signal.SIGTERM, signal.SIGUSR1):
        launch("train", *TINY, ranks=2, blow=Blow("batch", 2 + (number == signal.SIGUSR1), number), run_dir="run")
    assert Path("asked").read_text() == "requeue 41\n"
