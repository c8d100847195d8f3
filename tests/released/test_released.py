"""Programs that were written against a release keep working, and its commands find their run folders."""

import json
import os
from pathlib import Path

import pytest
import yaml

from robust_attention.cli import main
from tests.released.facts import arguments, run_folders

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_public_name_takes_the_arguments_that_it_took(path):
    old, new = RELEASED["names"][path], arguments(path)
    if old is None:
        return  # It could be imported.
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    assert [name for name, *_ in new][: len(positional)] == positional
    for name, kind, default in old:
        assert by_name[name][0] == kind
        assert default is None or by_name.pop(name)[1] == default
        by_name.pop(name, None)
    assert all(default is not None or kind.startswith("VAR") for kind, default in by_name.values())


def test_every_task_and_experiment_keeps_its_run_folder(monkeypatch):
    for name in ("PATH", "DATA_ROOT"):
        monkeypatch.setenv(name, os.environ.get(name, ""))
    assert run_folders(RELEASED["folders"]) == RELEASED["folders"]


@pytest.mark.parametrize("command", RELEASED["keys"])
def test_every_config_key_can_still_be_set(command, capsys):
    name, *words = command.split()
    keys = RELEASED["keys"][command]
    main(name, [*words, *(f"{key}=123" for key in keys), "--cfg", "job"])
    config = yaml.safe_load(capsys.readouterr().out)
    for key in keys:
        value = config
        for part in key.split("."):
            value = value[part]
        assert value == 123


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_command_is_still_there(command, capsys):
    try:
        main(command, ["--help"])
    except SystemExit as ending:
        assert not ending.code
    assert capsys.readouterr().out
