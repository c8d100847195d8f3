"""Runs some parts of the benchmark, and stores what they measure as they go."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from robust_attention.attention import variant_names
from robust_attention.data.listing import list_images
from robust_attention.diagnostics import (
    commands,
    cpu_time,
    dataloading,
    operators,
    schedules,
    scoring,
    showing,
    steps,
    targets,
)
from robust_attention.diagnostics.setting import SIZES, TASKS, Setting
from robust_attention.distributed.env import usable_cores
from robust_attention.errors import UserError
from robust_attention.files import atomic_write
from robust_attention.hardware import environment, now, triton_version
from robust_attention.options import as_list, require_choice, require_integer
from robust_attention.plugins.loading import load_plugins
from robust_attention.runs.folder import write_versioned
from robust_attention.training.trainer import TrainerConfig

log = logging.getLogger(__name__)

_TIMED = {
    "operator": operators.rpc,
    "scaling": operators.scaling,
    "fourier": operators.fourier,
    "step": steps.steps,
    "adversarial": steps.adversarial_steps,
    "pipeline": dataloading.pipelines,
    "train": commands.training,
    "eval": scoring.scoring,
    "startup": commands.startup,
    "cpu": cpu_time.cpu_time,
    "cpu_rpc": cpu_time.attention_on_a_cpu,
    "schedules": schedules.schedules,
}
USUAL_PARTS = tuple(part for part in _TIMED if part not in ("adversarial", "cpu", "cpu_rpc", "schedules"))
PARTS = (*_TIMED, "registers")
_USED_BY = {
    "tasks": ("operator", "fourier", "step", "schedules"),
    "variants": ("step",),
    "plugins": ("step",),
    "scenes": ("cpu",),
}


@contextmanager
def setting_here(
    size: str = "auto",
    compile: bool | str = "auto",
    workers: int | str = "auto",
    images: Path | None = None,
    *,
    rounds: int | None = None,
    tasks: Sequence[str] | str | None = None,
    variants: Sequence[str] | str | None = None,
    scenes: Path | None = None,
    plugins: Sequence[str] | str | None = None,
    gpu: int = 0,
) -> Iterator[tuple[str, Setting]]:
    """And the name of its size."""
    load_plugins(as_list(plugins or []))
    on_gpu = torch.cuda.is_available()
    if require_choice("size", size, ["auto", *SIZES]) == "auto":
        size = "full" if on_gpu else "small"
    trainer = {"max_steps": 1, "devices": [gpu] if on_gpu else 1, "accelerator": "cuda" if on_gpu else "cpu"}
    config = TrainerConfig(trainer, seed=0, batch_size=SIZES[size].images[1], workers=workers, compile=compile)
    config.devices.make_current()
    sizes = SIZES[size] if rounds is None else replace(SIZES[size], rounds=require_integer("rounds", rounds))
    tasks = tuple(require_choice("Each of tasks", task, TASKS) for task in as_list(tasks or TASKS))
    if variants is not None:
        variants = tuple(require_choice("Each of variants", name, variant_names()) for name in as_list(variants))
    with tempfile.TemporaryDirectory() as scratch:
        yield size, Setting(sizes, config, compile, Path(scratch), images, tasks, variants, scenes)


def run_benchmarks(parts: Sequence[str], out: Path, **options: Any) -> dict[str, Any]:
    """`options` are those of `setting_here`."""
    for part in parts:
        require_choice("A part", part, PARTS)
    for option, users in _USED_BY.items():
        if options.get(option) is not None and not set(users) & set(parts):
            raise UserError(f"{option} is only for {', '.join(users)}; leave it out.")
    if "registers" in parts and triton_version() is None:
        raise UserError("Counting registers needs Triton; install it, or leave that part out.")
    for folder in (options.get("images"), options.get("scenes")):
        if folder is not None and not (folder.is_dir() and len(list_images(folder))):
            raise UserError(f"There are no images in {folder}; give a folder that has some, or leave it out.")
    with setting_here(**options) as (size, setting):
        config, results = setting.trainer, environment(setting.device)
        results["versions"] |= {"triton": triton_version(), "cuda": torch.version.cuda}
        results |= {
            "started": now(),
            "device": setting.device.type,
            "cores": usable_cores(),
            "size": size,
            "precision": config.devices.precision,
            "step": str(config.compilation),
            "images": str(setting.images or "made up"),
            "comparisons": [],
            "resources": [],
            "ratios": [],
        }
        log.info("%s, %s; size=%s. Steps are %s.", *(results[key] for key in ("hardware", "precision", "size", "step")))
        write_versioned(out, results)
        for part in parts:
            if part == "registers":
                results["resources"] = list(schedules.resources(setting))
                log.info("\n%s", showing.resource_table(results["resources"]))
                write_versioned(out, results)
            if part not in _TIMED:
                continue
            for comparison in _TIMED[part](setting):
                results["comparisons"].append(comparison.as_data())
                results["ratios"] = list(targets.ratios(results))
                log.info("\n%s", showing.comparison_table(results["comparisons"][-1]))
                write_versioned(out, results)
    return results


def draw(results: dict[str, Any], file: Path, keys: list[str] | None = None) -> bool:
    """Whether there was anything to draw."""
    if content := showing.picture(results, keys):
        with atomic_write(file) as stream:
            stream.write(content)
    return content is not None
