"""The commands as users run them, beside bare loops: `train`, `eval` on a cell of ImageNet-C, and starting up."""

import csv
import gc
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from robust_attention.data.images.folders import read_class_folders
from robust_attention.diagnostics import dataloading, steps, synthetic
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Benchmark, Implementation, agreed, compare, looped
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError
from robust_attention.models import ImageClassifier, Preprocessing, VisionTransformer
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.scoring import Request, score_cells
from robust_attention.robustness.suites.imagenet_c import AsPublished
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.settings import spell
from robust_attention.tasks import ImageClassification
from robust_attention.training.config import LoggerConfig, TaskConfig
from robust_attention.training.fit import fit
from robust_attention.training.instantiate import UserCallbacks
from robust_attention.training.trainer import TrainerConfig

TIMM_FASTEST, ON_DEVICE = "timm's fastest settings, softmax", "bare loop: data on the device"
LIGHTNING = "train.py's loop: data on the device"
PLAIN_LOOP, EVAL = "a plain ImageFolder loop", "eval"


def _run(*words: str, succeeds: bool = True) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "robust_attention", *words], capture_output=True, text=True)
    if (done.returncode == 0) != succeeds:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"`{' '.join(words[:2])} …` ended with {done.returncode}: {cause}")
    return time.perf_counter() - start


def _train(pipeline: str, root: Path, setting: Setting) -> float:
    (shape, batch), config = setting.size.images, setting.trainer
    stretch = setting.timed_steps
    gc.collect()
    torch.cuda.empty_cache()  # The child needs the memory that this process's allocator only keeps for reuse.
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        options = {
            "task": "imagenet",
            **{f"model.{key}": value for key, value in asdict(shape).items()},
            **dict.fromkeys(("batch_size", "max_device_batch"), batch),
            "augment.repeats": 1,  # In so small a global batch, repeats would share a decode.
            "data.root": root,
            "data.pipeline": pipeline,
            "data.workers": config.workers,
            "compile": setting.compile,
            "trainer.accelerator": setting.device.type,
            "trainer.max_steps": 2 * stretch,
            "trainer.log_every_n_steps": stretch,
            "run_dir": folder,
        }
        _run("train", *(f"{key}={spell(value)}" for key, value in options.items()))
        return _logged_seconds(folder, batch)


def _logged_seconds(folder: str, batch: int) -> float:
    """Of a step, from a run's own log. Its first stretch, which holds the start, is left out."""
    rows = csv.DictReader(Path(folder, "logs/version_0/metrics.csv").read_text().splitlines())
    return fmean(batch / float(row["speed/samples_per_second"]) for row in list(rows)[1:])


def _batches_on_device(steps: int, batch: int, side: int, device: torch.device) -> Any:
    images = torch.randn(batch, 3, side, side, device=device)
    batches: Any = [(images, torch.arange(batch, device=device) % 2)] * steps
    return torch.utils.data.DataLoader(batches, batch_size=None)


def _train_from_device(setting: Setting) -> float:
    """Behind a pipeline, the wait for data would hide what Lightning and the callbacks cost."""
    (shape, batch), stretch = setting.size.images, setting.timed_steps
    data = {"root": str(synthetic.photographs(setting)), "crop_fraction": 1}
    augment = {"mixup": 0, "cutmix": 0}
    task = ImageClassification(TaskConfig(attention={"name": "rpc"}, model=asdict(shape), data=data, augment=augment))
    trainer = {"accelerator": setting.device.type, "devices": 1, "max_steps": 2 * stretch, "log_every_n_steps": stretch}
    config = TrainerConfig(trainer, seed=0, batch_size=batch, workers=0, compile=setting.compile)
    module = task.build(config, None, UserCallbacks({}))
    loader = partial(_batches_on_device, module.data.steps_per_epoch, batch, shape.image_size, setting.device)
    module.data.train_dataloader = loader  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder, redirect_stdout(io.StringIO()):
        fit(module, RunFolder(Path(folder)), LoggerConfig(name="csv"), {})
        return _logged_seconds(folder, batch)


def _loop(
    step: steps.Step, batches: dataloading.Batches, setting: Setting, error: float | None = None
) -> Implementation:
    return looped(batches, lambda batch: step(*batch), setting, error)


def training(setting: Setting) -> Iterator[Benchmark]:
    def other(name: str, batches: dataloading.Batches) -> Implementation:
        step, error = steps.baseline_step(name, setting)
        return _loop(step, batches, setting, error)

    def bare(batches: dataloading.Batches) -> Implementation:
        return _loop(steps.own_step("images", steps.network_for("images", "rpc", setting), setting), batches, setting)

    implementations = {
        steps.PUBLISHED_STYLE: partial(other, steps.PUBLISHED_STYLE, partial(dataloading.published_batches, setting)),
        TIMM_FASTEST: partial(other, steps.TIMM, partial(dataloading.timm_batches, setting)),
        ON_DEVICE: partial(bare, partial(repeat, steps.batch_for("images", None, setting))),
        LIGHTNING: partial(Implementation, partial(_train_from_device, setting)),
    }
    for title, choice in dataloading.own_choices(setting).items():
        if setting.on_gpu or choice[0] != "gpu":  # On a CPU, that pipeline is the hybrid one with another decoder.
            implementations[f"train.py: {title}"] = partial(Implementation, partial(_train, *choice, setting))
    batch = setting.size.images[1]
    title = f"Training the ViT at batch {batch}, with {setting.trainer.workers} worker(s)"
    yield Benchmark("train", title, batch, compare(implementations, setting, whole_loops=True))


def _score_plainly(network: torch.nn.Module, view: Preprocessing, setting: Setting) -> Tensor:
    resize = transforms.Resize(view.image_size, transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(view.mean, view.std)])
    images, confidence = ImageFolder(synthetic.corruption_cell(setting), transform), []
    for batch, _ in DataLoader(
        images, EvalContext.batch_size, num_workers=setting.trainer.workers, pin_memory=setting.on_gpu
    ):
        with torch.no_grad():
            confidence.append(network(batch.to(setting.device)).softmax(1).amax(1).cpu())
    return torch.cat(confidence)


def _score_as_eval(model: ImageClassifier, dtype: torch.dtype, setting: Setting) -> Tensor:
    images, crop = read_class_folders(synthetic.corruption_cell(setting)), AsPublished(model.preprocessing.image_size)
    cell = ImageCell(name="cell", images=lambda: images, crop=crop, keep_confidence=True)
    context = EvalContext(Ranks(setting.device), workers=setting.trainer.workers, dtype=dtype)
    return torch.tensor(score_cells([[Request(cell, model, "cell")]], context, "cell")[0].per_sample()["confidence"])


def scoring(setting: Setting) -> Iterator[Benchmark]:
    torch.manual_seed(0)
    shape, classes = setting.size.images[0], synthetic.CLASSES
    network, view = VisionTransformer(shape, len(classes), {"name": "rpc"}), Preprocessing(shape.image_size)
    model = ImageClassifier(network, classes, view).to(setting.device).eval()
    loops = {
        PLAIN_LOOP: partial(_score_plainly, network, view, setting),
        EVAL: partial(_score_as_eval, model, torch.float32, setting),
    }
    if setting.dtype != torch.float32:
        loops[f"{setting.trainer.devices.precision} {EVAL}"] = partial(_score_as_eval, model, setting.dtype, setting)
    expected = loops[PLAIN_LOOP]()

    def implementation(name: str, loop: Callable[[], Tensor]) -> Implementation:
        def clock() -> float:
            start = time.perf_counter()
            loop()
            return time.perf_counter() - start

        # An untrained model's confidence is near chance for every image; what it has above that tells.
        above_chance = [[found - 1 / len(classes)] for found in (loop(), expected)]
        return Implementation(clock, error=agreed(name, above_chance[0], above_chance[1], 0.15))

    rows = compare(
        {name: partial(implementation, name, loop) for name, loop in loops.items()}, setting, whole_loops=True
    )
    yield Benchmark("eval", f"Scoring {len(expected):,} files of ImageNet-C's kind with RPC", len(expected), rows)


def startup(setting: Setting) -> Iterator[Benchmark]:
    clocks = {
        "train --help": partial(_run, "train", "--help"),
        "an unknown key": partial(_run, "train", "no_such_key=1", succeeds=False),
    }
    implementations = {name: partial(Implementation, clock) for name, clock in clocks.items()}
    yield Benchmark("startup", "Until a command answers", None, compare(implementations, setting))
