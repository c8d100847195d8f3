import json
import signal
from pathlib import Path

import pytest

from tests.commands import TINY, TINY_SEGMENTER, WHOLE_RECIPE, read, run
from tests.layouts import scene_folders
from tests.processes import Blow, launch, succeed

pytestmark = pytest.mark.slow

OFFLINE = "logger=wandb", "logger.offline=true"


def sent(folder, kind):
    """The records of that kind in all of a run's offline files, as `wandb sync` would read them."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log format: blocks of 32 KiB, after a header of 7 bytes.
        content, place, parts = file.read_bytes(), 7, b""
        while place + 7 <= len(content):
            if 32768 - place % 32768 < 7:
                place += 32768 - place % 32768
                continue
            length, part = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
            parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
            if part in (1, 4):
                record, parts = Record.FromString(parts), b""
                found += [getattr(record, kind)] * record.HasField(kind)
    return found


def history(folder):
    return [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in row.item}
        for row in sent(folder, "history")
    ]


def test_a_resumed_run_keeps_its_id_and_sends_each_step_once():
    launch("train", *WHOLE_RECIPE, *OFFLINE, ranks=2, blow=Blow("batch", 4, signal.SIGTERM), run_dir="run")
    launch("train", *WHOLE_RECIPE, *OFFLINE, ranks=2, blow=Blow("validation", 6, signal.SIGTERM), run_dir="run")
    succeed("train", *WHOLE_RECIPE, *OFFLINE, ranks=2, run_dir="run")
    assert [start.run_id for start in sent("run", "run") if start.display_name] == [read("run/wandb.json")["id"]] * 3
    assert [start.resume for start in sent("run", "run") if start.display_name] == [True] * 3
    assert [row["trainer/global_step"] for row in history("run") if "train/loss" in row] == list(range(1, 10))
    assert [row["trainer/global_step"] for row in history("run") if "val/top1" in row] == [3, 6, 9]


def test_a_sweeps_jobs_are_separate_runs_of_one_group_with_their_scores_and_pictures():
    words = *TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'))}", "trainer.max_steps=1"
    succeed("train", "-m", *words, *OFFLINE, "seed=0,1")
    folders = sorted(Path("runs").glob("ade20k/*/seed*"))
    first, second = (sent(folder, "run")[0] for folder in folders)
    assert first.run_id != second.run_id
    assert first.run_group == second.run_group != ""
    assert any(item.key == "attention" for update in sent(folders[0], "config") for item in update.update)
    for kind in ("images/**/*.png", "table/**/*.json"):
        assert list(folders[1].glob(f"wandb/offline-run-*/files/media/{kind}"))


def test_wandbs_variables_win_over_our_defaults_and_lose_to_the_command_line(monkeypatch):
    for name, value in {"PROJECT": "theirs", "RUN_GROUP": "group", "NAME": "name", "RUN_ID": "abc123"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    succeed("train", "-m", *TINY, *OFFLINE, "trainer.max_steps=1", run_dir="one")
    succeed("train", *TINY, *OFFLINE, "trainer.max_steps=1", "logger.project=mine", run_dir="two")
    one, two = (sent(folder, "run")[0] for folder in ("one", "two"))
    assert (one.project, one.run_group, one.display_name, one.run_id) == ("theirs", "group", "name", "abc123")
    assert two.project == "mine"


def test_a_failure_of_wandb_does_not_cost_the_run(monkeypatch, capsys):
    import wandb

    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    run("train", *TINY, "trainer.max_steps=2", logger="wandb", run_dir="run")
    assert "W&B failed" in capsys.readouterr().err
    assert read("run/status.json")["state"] == "finished"
    assert "val/top1" in Path("run/logs/version_0/metrics.csv").read_text()


def test_a_job_that_crashes_is_closed_as_failed_and_the_next_has_its_own_run():
    blow = Blow("batch", 2, None)
    assert launch("train", "-m", *WHOLE_RECIPE, *OFFLINE, "seed=0,1", blow=blow).codes == [1]
    crashed, whole = sorted(Path("runs").glob("digits/*/seed*"))
    assert [[end.exit_code for end in sent(folder, "exit")] for folder in (crashed, whole)] == [[1], [0]]
    assert sent(crashed, "run")[0].run_id != sent(whole, "run")[0].run_id
