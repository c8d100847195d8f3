"""Coming back to a sweep that was killed."""

import re
import shlex
from pathlib import Path

import pytest

from robust_attention.jobs import train
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.tasks.classification import ClassificationModule
from tests.commands import TINY, mistake, run

SHORT = *TINY, "model.depth=1", "trainer.max_steps=1", "suites.clean.samples=8", "data.fraction=0.1"
SWEEP = "-m", *SHORT, "attention=softmax,rpc", "seed=0,1", "suite=noise", "suites.noise.samples=4"


class Killed(BaseException):
    pass


def kill_at(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keys):
        calls.append(1)
        if len(calls) == call:
            raise Killed
        return original(*arguments, **keys)

    monkeypatch.setattr(owner, name, counted)


def states(printed):
    rows = (re.split(r"  +", line) for line in printed.splitlines() if line.startswith("attention="))
    return {row[0]: row[1] for row in rows}


def test_every_job_is_listed_by_what_differs_and_the_command_finishes_them(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, Evaluator, "run", call=2)
        run("train", *SWEEP)
    expected = {"attention=softmax seed=0": "done", "attention=softmax seed=1": "stopped"}
    expected |= {"attention=rpc seed=0": "not started", "attention=rpc seed=1": "not started"}
    printed = run("status")
    assert states(printed) == states(run("status", "runs/digits")) == expected
    assert re.search(
        r"seed=0 +done +1 of 1 +20\d\d-\d\d-\d\d \d\d:\d\d +0:00:\d\d +top-1 \d+\.\d\d \(partial\) +runs/", printed
    )
    assert re.search(r"seed=1 +stopped .* clean,noise +runs/", printed)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # A second try must not list its jobs twice.
        kill_at(patch, train, "prepare", call=1)
        run("train", *SWEEP)
    assert run("status").endswith("1 done, 2 not started, 1 stopped\n")

    (line,) = re.findall(r"^  .* train (.*)", printed, re.MULTILINE)
    run("train", *shlex.split(line))
    printed = run("status")
    assert printed.endswith("4 done\n")
    assert "To finish" not in printed
    assert not list(Path("runs").rglob(".waiting"))


def test_a_killed_evaluation_leaves_its_suite_missing(monkeypatch):
    run("train", *SHORT, "suite=fgsm", "suites.fgsm.samples=4")
    assert "To finish" not in run("status")
    kill_at(monkeypatch, Evaluator, "finish", call=1)
    with pytest.raises(Killed):
        run("eval", "checkpoint=runs", "suite=fgsm", "suites.fgsm.eps=8/255", "data.workers=0")
    printed = run("status")
    assert re.search(r"done .* fgsm +runs/", printed)
    assert "eval checkpoint=runs suite=fgsm" in printed


def test_a_job_that_failed_before_it_had_a_folder_is_listed_unless_all_did():
    with pytest.raises(SystemExit):
        run("train", "-m", *SHORT, "batch_size=9000,9001")
    assert "There is no run" in mistake("status")
    with pytest.raises(SystemExit):
        run("train", "-m", *SHORT, "batch_size=8,9000")
    assert re.search(r"batch_size=9000 +failed .* is more than the", run("status"))


def test_a_run_keeps_its_console_log_with_the_error_that_ended_it(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ClassificationModule, "loss", lambda *_: 1 / 0)
        run("train", *SHORT, run_dir="run")
    printed = run("train", *SHORT, run_dir="run")
    first, _, second = Path("run/console.log").read_text().partition("ZeroDivisionError: division by zero")
    assert "run_dir=run" in first
    assert second.endswith(printed[printed.index("Run folder") :])
