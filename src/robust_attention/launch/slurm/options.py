"""The `hydra.launcher.*` options, and what they ask of sbatch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from robust_attention.errors import UserError
from robust_attention.options import (
    Count,
    CountOrZero,
    Name,
    Options,
    from_options,
    require,
)

_FROM_SITE = {
    "partition": "SITE_PARTITION",
    "account": "SITE_ACCOUNT",
    "qos": "SITE_QOS",
    "constraint": "SITE_CONSTRAINT",
    "gpu_type": "SITE_GPU_TYPE",
    "timeout_min": "SITE_MINUTES",
    "cpus_per_task": "SITE_CPUS_PER_GPU",
    "mem_gb": "SITE_MEMORY_GB",
    "image": "SITE_IMAGE",
}
_COUNTS = ("timeout_min", "cpus_per_task", "mem_gb")
_SET_BY_TRAINER = re.compile(r"nodes|n?tasks.*|gpus.*|gres")
_SET_BY_US = ("job_name", "signal", "output", "error", "array", "time", "no_requeue")

# For a job on GPUs that names neither; slurm/submit.sh has the same. SLURM's own default is often one CPU for a rank.
CPUS_PER_GPU, MEMORY_GB_PER_GPU = 8, 32
# The other ways to ask for them, as options of sbatch and as its variables. It refuses two ways at once.
_CPU_REQUESTS = ("cpus_per_task", "cpus_per_gpu", "SBATCH_CPUS_PER_GPU")
_MEMORY_REQUESTS = (
    *("mem", "mem_per_cpu", "mem_per_gpu"),
    *("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"),
)


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(Options):
    key_prefix = "hydra.launcher"

    wait: bool = True
    dry_run: bool = False
    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    constraint: Name | None = None
    gpu_type: str | int | None = None  # Hydra reads a name such as 3090 as a number.
    timeout_min: Count = 1440
    cpus_per_task: Count | None = None
    mem_gb: Count | None = None
    image: Name | None = None
    signal_delay_s: Count = 120
    max_requeues: CountOrZero = 100
    additional_parameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        options = {key: value for key, value in given.items() if value is not None and key != "_target_"}
        extra = options.get("additional_parameters", {})
        if not isinstance(extra, Mapping):
            raise UserError("Set other options of sbatch as hydra.launcher.additional_parameters.<option>=...")
        for key in (str(key).replace("-", "_") for key in [*options, *extra]):
            if _SET_BY_TRAINER.fullmatch(key):
                raise UserError(
                    f"hydra.launcher cannot set {key}; set nodes and GPUs as trainer.num_nodes and trainer.devices, "
                    "and the GPUs' type as hydra.launcher.gpu_type."
                )
            if key in _SET_BY_US:
                raise UserError(f"hydra.launcher cannot set {key}, which requeueing relies on; see its other options.")
        for key, variable in _FROM_SITE.items():
            if key not in options and (text := os.environ.get(variable)):
                options[key] = (
                    require(variable, int(text) if text.isdecimal() else text, Count) if key in _COUNTS else text
                )
        return from_options(cls, "hydra.launcher", options)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_type is not None and not re.fullmatch(r"[A-Za-z0-9_.+-]+", str(self.gpu_type)):
            raise UserError(
                f"hydra.launcher.gpu_type or SITE_GPU_TYPE is {self.gpu_type!r}; "
                "give one type without a count, such as a100. `sinfo --format=%G` lists them."
            )
        # SLURM may send the warning a minute early.
        if 60 * self.timeout_min <= self.signal_delay_s + 60:
            raise UserError(
                f"A job of {self.timeout_min} min would be told to stop as it starts; "
                "raise hydra.launcher.timeout_min, or lower hydra.launcher.signal_delay_s."
            )
        if self.image is not None and not Path(self.image).expanduser().exists():
            raise UserError(f"There is no image {self.image}; build one as docs/clusters.md says, or leave it out.")
        if any("\n" in str(value) for value in self.sbatch(1, 1, False).values()):
            raise UserError("An option of hydra.launcher has a line break; take it out.")

    def sbatch(self, nodes: int, per_node: int, on_gpus: bool) -> dict[str, Any]:
        """One task for each GPU. `gpus-per-task` would hide the others, which NCCL needs to see."""
        gpus = per_node if self.gpu_type is None else f"{self.gpu_type}:{per_node}"
        flags = {
            "nodes": nodes,
            "ntasks_per_node": per_node,
            "gpus_per_node": gpus if on_gpus else None,
            "time": self.timeout_min,
            "mem": self.mem_gb and f"{self.mem_gb}G",
            "requeue": True,
            **{name: getattr(self, name) for name in ("partition", "account", "qos", "constraint", "cpus_per_task")},
            **self.additional_parameters,
        }
        return {
            name.replace("-", "_"): value for name, value in flags.items() if value is not None and value is not False
        }


def default_resources(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The CPUs and memory to add to those options of sbatch, where a job on GPUs asks for none."""
    if "gpus_per_node" not in flags:
        return {}
    named = {*flags, *(name for name, value in os.environ.items() if name.startswith("SBATCH_") and value)}
    if named & {"exclusive", "SBATCH_EXCLUSIVE"}:  # They would only cut down what whole nodes give.
        return {}
    defaults: dict[str, Any] = {}
    if named.isdisjoint(_CPU_REQUESTS):
        defaults["cpus_per_task"] = CPUS_PER_GPU
    if named.isdisjoint(_MEMORY_REQUESTS):
        defaults["mem"] = f"{MEMORY_GB_PER_GPU * flags['ntasks_per_node']}G"
    return defaults
