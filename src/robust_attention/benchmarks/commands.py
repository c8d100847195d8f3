"""The commands as users run them, each in a process of its own."""

import csv
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import fmean

from robust_attention.benchmarks import feeding, made_data, steps
from robust_attention.benchmarks.setting import Setting
from robust_attention.benchmarks.timing import Comparison, Rival, compare, looped
from robust_attention.errors import UserError
from robust_attention.settings import spell

TIMM_FASTEST, ON_DEVICE = "timm's fastest settings, softmax", "bare loop: data on the device"
BARE_LOOP = "bare loop: prepared, pipeline=hybrid"


def _run(*words: str, succeeds: bool = True) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "robust_attention", *words], capture_output=True, text=True)
    if (done.returncode == 0) != succeeds:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"`{' '.join(words[:2])} …` ended with {done.returncode}: {cause}")
    return time.perf_counter() - start


def _train(pipeline: str, root: Path, setting: Setting) -> float:
    """From the run's own log. Its first stretch, which holds the start, is left out."""
    (shape, batch), launch = setting.size.images, setting.launch
    stretch = max(setting.warm_steps, setting.size.steps)
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        options = {
            "task": "imagenet",
            **{f"model.{key}": value for key, value in asdict(shape).items()},
            **dict.fromkeys(("batch_size", "max_device_batch"), batch),
            "augment.repeats": 1,  # In so small a global batch, repeats would share a decode.
            "data.root": root,
            "data.pipeline": pipeline,
            "data.workers": launch.workers,
            "compile": setting.compile,
            "trainer.accelerator": setting.device.type,
            "trainer.max_steps": 2 * stretch,
            "trainer.log_every_n_steps": stretch,
            "run_dir": folder,
        }
        _run("train", *(f"{key}={spell(value)}" for key, value in options.items()))
        rows = csv.DictReader(Path(folder, "logs/version_0/metrics.csv").read_text().splitlines())
        return fmean(batch / float(row["speed/samples_per_second"]) for row in list(rows)[1:])


def _loop(step: steps.Step, batches: feeding.Batches, setting: Setting, error: float | None = None) -> Rival:
    return looped(batches, lambda batch: step(*batch), setting, error)


def training(setting: Setting) -> Iterator[Comparison]:
    def other(name: str, batches: feeding.Batches) -> Rival:
        step, error = steps.rival_step(name, setting)
        return _loop(step, batches, setting, error)

    def bare(batches: feeding.Batches) -> Rival:
        return _loop(steps.own_step("images", steps.network_for("images", "rpc", setting), setting), batches, setting)

    rivals = {
        steps.PUBLISHED_STYLE: partial(other, steps.PUBLISHED_STYLE, partial(feeding.published_batches, setting)),
        TIMM_FASTEST: partial(other, steps.TIMM, partial(feeding.timm_batches, setting)),
        ON_DEVICE: partial(bare, partial(repeat, steps.batch_for("images", None, setting))),
        BARE_LOOP: partial(bare, partial(feeding.own_batches, "hybrid", made_data.prepared(setting), setting)),
    }
    for title, choice in feeding.own_choices(setting).items():
        if setting.on_gpu or choice[0] != "gpu":  # On a CPU, that pipeline is the hybrid one with another decoder.
            rivals[f"train.py: {title}"] = partial(Rival, partial(_train, *choice, setting))
    batch = setting.size.images[1]
    title = f"Training the ViT at batch {batch}, with {setting.launch.workers} worker(s)"
    yield Comparison("train", title, batch, compare(rivals, setting, whole_loops=True))


def startup(setting: Setting) -> Iterator[Comparison]:
    clocks = {
        "train --help": partial(_run, "train", "--help"),
        "an unknown key": partial(_run, "train", "no_such_key=1", succeeds=False),
    }
    rivals = {name: partial(Rival, clock) for name, clock in clocks.items()}
    yield Comparison("startup", "Until a command answers", None, compare(rivals, setting))
