"""Runs some parts of `bench`, and stores what they measure as they go."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from robust_attention.data.listing import list_images
from robust_attention.diagnostics import (
    attacks,
    commands,
    cpu_time,
    dataloading,
    operators,
    schedules,
    showing,
    steps,
    targets,
)
from robust_attention.diagnostics.setting import setting_here
from robust_attention.distributed.env import usable_cores
from robust_attention.errors import UserError
from robust_attention.hardware import environment, now, triton_version
from robust_attention.options import require_choice
from robust_attention.runs.folder import write_versioned

log = logging.getLogger(__name__)

_TIMED = {
    "operator": operators.rpc,
    "scaling": operators.scaling,
    "fourier": operators.fourier,
    "step": steps.steps,
    "adversarial": steps.adversarial_steps,
    "pipeline": dataloading.pipelines,
    "train": commands.training,
    "eval": commands.scoring,
    "startup": commands.startup,
    "cpu": cpu_time.cpu_time,
    "cpu_rpc": cpu_time.attention_on_a_cpu,
    "schedules": schedules.schedules,
    "pgd": attacks.pgd,
    "cascade": attacks.cascade,
}
_ATTACKS = ("pgd", "cascade")
USUAL_PARTS = tuple(part for part in _TIMED if part not in ("adversarial", "cpu", "cpu_rpc", "schedules", *_ATTACKS))
PARTS = (*_TIMED, "registers")
_USED_BY = {
    "tasks": ("operator", "fourier", "step", "schedules"),
    "variants": ("step",),
    "plugins": ("step", *_ATTACKS),
    "scenes": ("cpu",),
    **dict.fromkeys(("checkpoints", "eps", "samples"), _ATTACKS),
}


def run_benchmarks(parts: Sequence[str], out: Path, **options: Any) -> dict[str, Any]:
    """Times those parts, and returns what it has written to `out`. `options` are those of `setting_here`."""
    for part in parts:
        require_choice("A part", part, PARTS)
    for option, users in _USED_BY.items():
        if options.get(option) is not None and not set(users) & set(parts):
            raise UserError(f"{option} is only for {', '.join(users)}; leave it out.")
    if set(_ATTACKS) & set(parts) and not options.get("checkpoints"):
        raise UserError("An attack is timed on trained models; add checkpoints=[<run>,timm/<name>,...].")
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
                from robust_attention.diagnostics.registers import resources  # It imports Triton.

                results["resources"] = list(resources(setting))
                log.info("\n%s", showing.resource_table(results["resources"]))
                write_versioned(out, results)
                continue
            for benchmark in _TIMED[part](setting):
                results["comparisons"].append(benchmark.as_data())
                results["ratios"] = list(targets.ratios(results))
                log.info("\n%s", showing.comparison_table(results["comparisons"][-1]))
                write_versioned(out, results)
    return results
