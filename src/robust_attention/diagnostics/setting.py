"""Where a benchmark runs, and at what size."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from robust_attention.attention import variant_names
from robust_attention.models.decoder import DecoderConfig
from robust_attention.models.segmenter import SegmenterConfig
from robust_attention.models.vit import ViTConfig
from robust_attention.options import Count, OneOrMore, as_list, parse_budget, require, require_choice
from robust_attention.plugins.loading import load_plugins
from robust_attention.training.trainer import TrainerConfig


@dataclass(frozen=True)
class Size:
    """Each task has a model and a batch size. The operators' shapes follow from those."""

    images: tuple[ViTConfig, int]
    scenes: tuple[SegmenterConfig, int]
    text: tuple[DecoderConfig, int]
    words: int
    token_counts: tuple[int, ...]
    steps: int  # that a loop over data is timed for, at least
    rounds: int
    round_seconds: float
    operator_shape: tuple[int, int, int, int] | None = None  # in place of the models'


_TaskName = Literal["images", "scenes", "text"]
_TaskNames = OneOrMore[_TaskName]
TASKS: tuple[str, ...] = get_args(_TaskName)

_TINY: dict[str, Any] = {"width": 16, "depth": 2, "heads": 1}
_TOKEN_COUNTS = tuple(2**power for power in range(7, 15))
_WIKITEXT_WORDS = 267_735

SIZES = {
    "full": Size(
        (ViTConfig(), 256), (SegmenterConfig(), 8), (DecoderConfig(), 96), _WIKITEXT_WORDS, _TOKEN_COUNTS, 60, 7, 0.5
    ),
    "small": Size(
        (ViTConfig(), 8), (SegmenterConfig(), 1), (DecoderConfig(), 2), _WIKITEXT_WORDS, _TOKEN_COUNTS[:6], 8, 5, 0.3
    ),
    "smoke": Size(
        (ViTConfig(image_size=32, **_TINY), 4),
        (SegmenterConfig(image_size=32, **_TINY), 1),
        (DecoderConfig(context=8, cutoffs=[10, 20], **_TINY), 2),
        *(30, (16, 32), 2, 1, 0.0),
        operator_shape=(1, 4, 32, 16),  # With fewer rows, rounding to bfloat16 can change a gradient by half.
    ),
}


@dataclass(frozen=True)
class AttackSetting:
    """What the attacks are timed on."""

    checkpoints: Sequence[str] = ()
    eps: float = 4 / 255
    samples: int = 100


@dataclass(frozen=True, eq=False)
class Setting:
    size: Size
    trainer: TrainerConfig  # the device, precision, compilation and workers of a run here
    compile: bool | str
    scratch: Path
    images: Path | None = None  # a folder of the user's, in place of made-up JPEGs
    tasks: tuple[str, ...] = TASKS
    variants: tuple[str, ...] | None = None  # whose steps are timed; None for all
    scenes: Path | None = None  # a folder of the user's, in place of made-up scenes
    attacked: AttackSetting = AttackSetting()
    clock: Callable[[], float] = time.perf_counter

    @property
    def is_smoke(self) -> bool:
        return self.size.operator_shape is not None

    def in_cpu_time(self) -> "Setting":
        """The same on a CPU at the small size, whatever the machine, with this process's CPU time as the clock."""
        size = self.size if self.is_smoke else SIZES["small"]
        scratch = self.scratch / "cpu"
        scratch.mkdir(exist_ok=True)
        size = replace(size, rounds=self.size.rounds)
        return replace(self, size=size, scratch=scratch, clock=time.process_time).on_a_cpu("32-true")

    def on_a_cpu(self, precision: str) -> "Setting":
        """With eager steps at that `trainer.precision`."""
        options = {"max_steps": 1, "devices": 1, "accelerator": "cpu", "precision": precision}
        trainer = TrainerConfig(options, seed=0, batch_size=self.size.images[1], workers=0, compile=False)
        return replace(self, trainer=trainer)

    @property
    def device(self) -> torch.device:
        return self.trainer.devices.device

    @property
    def dtype(self) -> torch.dtype:
        return self.trainer.devices.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def warm_steps(self) -> int:
        """Enough to compile, and to use up the batches that the workers have made meanwhile."""
        return 2 * self.trainer.workers + 3

    @property
    def timed_steps(self) -> int:
        """Workers deliver in bursts, so a whole number of those."""
        burst = max(self.trainer.workers, 1)
        return -(-max(self.size.steps, self.warm_steps) // burst) * burst

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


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
    checkpoints: Sequence[str] | str | None = None,
    eps: float | str | None = None,
    samples: int | None = None,
    gpu: int = 0,
) -> Iterator[tuple[str, Setting]]:
    """The name of the size, and a setting for this machine. The options are those of `bench`."""
    require("size", size, Literal["auto", "full", "small", "smoke"])
    require("rounds", rounds, Count | None)
    tasks = tuple(as_list(require("tasks", tasks or TASKS, _TaskNames)))
    attacked = AttackSetting(
        [str(one) for one in as_list(checkpoints or [])],
        AttackSetting.eps if eps is None else parse_budget("eps", eps),
        require("samples", samples, Count | None) or AttackSetting.samples,
    )
    load_plugins(as_list(plugins or []))
    on_gpu = torch.cuda.is_available()
    if size == "auto":
        size = "full" if on_gpu else "small"
    trainer = {"max_steps": 1, "devices": [gpu] if on_gpu else 1, "accelerator": "cuda" if on_gpu else "cpu"}
    config = TrainerConfig(trainer, seed=0, batch_size=SIZES[size].images[1], workers=workers, compile=compile)
    config.devices.make_current()
    sizes = SIZES[size] if rounds is None else replace(SIZES[size], rounds=rounds)
    if variants is not None:
        variants = tuple(require_choice("Each of variants", name, variant_names()) for name in as_list(variants))
    with tempfile.TemporaryDirectory() as scratch:
        yield size, Setting(sizes, config, compile, Path(scratch), images, tasks, variants, scenes, attacked)
