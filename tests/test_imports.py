import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("code", "absent", "printed"),
    [
        ("from robust_attention import load_model; print(load_model)", "lightning hydra wandb datasets", "load_model"),
        ("from robust_attention.ops import rpc_attention; print(rpc_attention)", "timm triton", "rpc_attention"),
        ("from robust_attention.cli import main; main('train', ['--help'])", "torch", "iterations: 4"),
        ("from robust_attention.cli import main; main('eval', ['--help', 'suite=pgd'])", "torch", "steps: 20"),
    ],
)
def test_heavy_packages_are_needed_only_where_they_are_used(code, absent, printed):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); {code}"
    done = subprocess.run([sys.executable, "-c", blocked], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout


def without_torch(*arguments):
    code = "import sys; sys.modules['torch'] = None; from robust_attention.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize(("command", "printed"), [("report", "clean: top-1"), ("status", "1 done")])
def test_reading_runs_needs_no_torch(trained_run, command, printed):
    done = without_torch(command, trained_run)
    assert (done.returncode, printed in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("override", ["optim.lr=-1", "seed=x", "trainer.max_epochs=0", "attention=rcp"])
def test_a_bad_value_is_refused_without_torch(override):
    (line,) = without_torch("train", override).stderr.splitlines()
    assert line.startswith("error:")
    assert override.partition("=")[0] in line


def test_segmentation_starts_while_another_process_writes_yapfs_cache(tmp_path, monkeypatch):
    pytest.importorskip("mmseg")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", "import yapf"], check=True)
    cached = list(tmp_path.rglob("*.pickle"))
    assert cached
    for file in cached:
        file.write_bytes(b"")  # yapf gives a file its name before it flushes it.

    code = "import os, robust_attention.openmmlab; print(os.environ['XDG_CACHE_HOME'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str(tmp_path)
