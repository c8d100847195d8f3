"""One damaged file is named and left out, and a place that cannot be written is named before any work."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from robust_attention.cli import main
from robust_attention.data.images.splits import ImageData
from robust_attention.data.text.corpus import Corpus
from robust_attention.data.text.tokens import encode_for_training
from robust_attention.report.document import Report
from robust_attention.report.writers import as_csv, as_terminal
from tests.commands import TINY, cut_short, mistake, read, read_only, run
from tests.layouts import corpus, settled, split_folders

FILES = "status.json", "results.json", "records/clean-*.json", "records/fgsm-*.json", "cells/*.json"


@pytest.fixture(scope="module")
def _two_runs(tmp_path_factory):
    top = tmp_path_factory.mktemp("two")
    for seed in (0, 1):
        words = *TINY, "trainer.max_steps=1", "suite=fgsm", "suites.fgsm.samples=8", "suites.clean.samples=8"
        run("train", *words, seed=seed, run_dir=top / f"seed{seed}")
    return top


@pytest.fixture
def runs(_two_runs):
    return shutil.copytree(_two_runs, Path("runs"))


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize(
    "harm", [cut_short, lambda file: file.write_text('{"format_version": 1}')], ids=["cut", "bare"]
)
def test_a_damaged_file_is_named_and_the_rest_goes_on(runs, capsys, pattern, harm):
    harm(file := min((runs / "seed0").glob(pattern)))
    for command, words in ("status", ["runs"]), ("report", ["runs", "--format=terminal"]):
        main(command, words)
    main("eval", ["checkpoint=runs", "suite=[clean,fgsm]"])
    printed = capsys.readouterr()
    assert file.name in printed.out + printed.err
    assert "runs/seed1/results.json" in printed.out


def without_one_field(content):
    for key, value in content.items():
        rest = {other: inner for other, inner in content.items() if other != key}
        yield rest
        if isinstance(value, dict):
            yield from (rest | {key: inner} for inner in without_one_field(value))


@pytest.mark.parametrize("pattern", FILES[:4])
def test_no_missing_field_ends_a_report(runs, pattern):
    file = min((runs / "seed0").glob(pattern))
    for content in without_one_field(read(file)):
        file.write_text(json.dumps(content))
        report = Report.of(["runs"], None, None)
        assert "rpc" in as_terminal(report)
        assert "rpc" in as_csv(report)


def test_a_read_only_run_is_refused_before_scoring_and_the_fix_works(runs):
    with read_only(runs):
        assert "give another run_dir" in mistake("eval", checkpoint="runs/seed0", suite="noise")
        assert "Cells: 2 scored" in run("eval", checkpoint="runs/seed0", suite="noise", run_dir="mine")


def test_a_read_only_cache_that_has_the_data_works(monkeypatch, capsys):
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", "cache")
    text, images = str(corpus(Path("text"))), str(settled(split_folders(Path("data"))))

    def load():
        return encode_for_training(Corpus(root=text).train())[0].fingerprint, len(ImageData(root=images).validation())

    expected = load()
    with read_only("cache"):
        assert load() == expected
    assert not capsys.readouterr().err


def test_a_full_disk_names_its_path(runs, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left on device: 'out/model.safetensors'" in mistake("export", "runs/seed0", "out")


def test_a_killed_export_can_be_repeated(runs):
    run("export", "runs/seed0", "out")
    expected = {file: file.read_bytes() for file in Path("out").iterdir()}
    for name in ("config.json", "README.md"):
        Path("out", name).unlink()
    Path("out/.config.json.0123abcd.partial").touch()
    assert "holds other files" in mistake("export", "runs/seed1", "out")
    run("export", "runs/seed0", "out")
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == expected
