"""Runs the commands as a user would, in this process or in another."""

import contextlib
import csv
import ctypes
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from robust_attention.cli import main
from tests import config_cache

config_cache.install()

CHECKOUT = Path(__file__).parents[1]
SAMPLES = Path(folder).resolve() if (folder := os.environ.get("ROBUST_ATTENTION_SAMPLES")) else None
REHEARSAL = "ROBUST_ATTENTION_REHEARSAL" in os.environ  # of `make test-gpu`, on the CPU
TINY = ("model.width=16", "model.depth=2", "model.heads=1", "trainer.accelerator=cpu", "data.workers=0")
TINY_LM = (*TINY, "experiment=wikitext103_mini", "model.context=8", "model.cutoffs=[10,20]", "batch_size=4")
TINY_SEGMENTER = (
    *TINY,
    *("task=ade20k", "model=vit_digits", "model.image_size=32", "optim=small", "optim.reference_batch=null"),
    *("batch_size=6", "trainer.check_val_every_n_epoch=50"),
)
# Everything that draws random numbers or keeps state, over three epochs of three steps.
WHOLE_RECIPE = (
    *TINY,
    "augment=deit",
    "model.drop_path=0.2",
    "ema.enabled=true",
    "ema.decay=0.9",
    "batch_size=8",
    "max_device_batch=4",
    "trainer.limit_train_batches=3",
    "trainer.max_epochs=3",
    "trainer.log_every_n_steps=1",
    "trainer.limit_val_batches=2",
    "suites.clean.samples=8",
    "checkpoint_minutes=0",
    "trainer.enable_progress_bar=false",
)


def only_in_ci(cases, everyday):
    """Parameters of a cross product. Those that are not `everyday` are left to `make test-long`."""
    values = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [
        pytest.param(*one, marks=() if case in everyday else pytest.mark.long)
        for case, one in zip(cases, values, strict=True)
    ]


def first_in_ci(cases):
    return only_in_ci(list(cases), list(cases)[:1])


def to_argv(words, keys):
    return [*map(str, words), *(f"{key}={value}" for key, value in keys.items())]


def run(command, *words, **keys):
    """What the command printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(command, to_argv(words, keys))
    return printed.getvalue()


def mistake(command, *words, **keys):
    """The one line with which the command failed."""
    with contextlib.redirect_stderr(io.StringIO()) as printed, pytest.raises(SystemExit) as ending:
        run(command, *words, **keys)
    assert ending.value.code == 1
    (line,) = printed.getvalue().splitlines()
    return line


def command_line(command, *words, **keys):
    return [sys.executable, str(CHECKOUT / f"{command}.py"), *to_argv(words, keys)]


def run_process(command, *words, **keys):
    done = subprocess.run(command_line(command, *words, **keys), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def read(file):
    return json.loads(Path(file).read_text())


def curves(folder):
    return list(csv.DictReader(Path(folder, "logs/version_0/metrics.csv").read_text().splitlines()))


def suites(folder):
    return read(Path(folder) / "results.json")["suites"]


def same_scores(metrics):
    """Equals these metrics but for the rounding that another batch size brings to `ece`. One image counts for more."""
    return pytest.approx(metrics, abs=1e-3)


def records(folder, suite="*"):
    found = (read(file) for file in Path(folder).glob(f"records/{suite}-*.json"))
    return sorted(found, key=lambda record: record["requested"])


def stored(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoints/{name}.ckpt", weights_only=True)


@contextlib.contextmanager
def read_only(folder):
    """Also for root, who loses the capability to ignore permissions meanwhile."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    header, capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "capset"):
        pytest.skip("needs Linux")
    assert libc.capget(header, capabilities) == 0
    effective = capabilities[0]
    for path in paths:
        path.chmod(path.stat().st_mode & ~0o222)
    capabilities[0] &= ~0b10  # CAP_DAC_OVERRIDE
    assert libc.capset(header, capabilities) == 0
    try:
        yield
    finally:
        capabilities[0] = effective
        libc.capset(header, capabilities)
        for path in paths:
            path.chmod(path.stat().st_mode | 0o200)


def cut_short(file):
    Path(file).write_bytes(Path(file).read_bytes()[: Path(file).stat().st_size // 2])
