"""Our plug-ins for Hydra, which only composes a sweep's jobs. `robust_attention.cli` runs or submits them."""

import math
import os
import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from robust_attention import limits
from robust_attention.errors import UserError


class SlurmLauncher(BasicLauncher):
    """Lets `hydra/launcher=slurm` have options."""

    def __init__(self, **options: Any) -> None:
        super().__init__()


class GridSweeper(BasicSweeper):
    """Hydra's basic sweeper with a limit on the jobs. It composes the files once for all jobs that share them."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        if isinstance(self.launcher, BasicLauncher) and not config.hydra.callbacks and not config.hydra.job.env_set:
            self.launcher = _QuickLauncher()
            self.launcher.setup(hydra_context=hydra_context, task_function=task_function, config=config)

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        if not isinstance(self.launcher, BasicLauncher):  # With that one, all jobs are composed before any runs.
            super().validate_batch_is_legal(batch)

    @staticmethod
    def split_arguments(overrides: list[Override], max_batch_size: int | None) -> list[list[list[str]]]:
        swept = {one.get_key_element(): one for one in overrides if one.is_sweep_override() and one.is_discrete_sweep()}
        counts = (sum(1 for _ in islice(one.sweep_iterator(), limits.SWEEP_JOBS + 1)) for one in swept.values())
        if math.prod(counts) > limits.SWEEP_JOBS:
            raise UserError(f"The sweep has more than {limits.SWEEP_JOBS:,} jobs, which is the limit; split it.")
        return BasicSweeper.split_arguments(overrides, max_batch_size)


class _QuickLauncher(BasicLauncher):
    """Gives each job the config that Hydra's basic launcher would, in a few milliseconds.

    Most overrides set values, which Hydra applies after it has composed the files. So the files are composed once for
    each choice of them, and each job's values are set in that config, and then taken back.
    """

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        assert self.hydra_context is not None and self.config is not None and self.task_function is not None
        loader: Any = self.hydra_context.config_loader
        parser, before = OverridesParser.create(), HydraConfig.instance().cfg
        parse, is_group = cache(parser.parse_override), cache(loader.repository.group_exists)

        @cache
        def composed(choices: tuple[str, ...]) -> tuple[DictConfig, DictConfig]:
            config = loader.load_sweep_config(self.config, list(choices))
            return config, _without_hydra(config)

        returns = []
        for number, lines in enumerate(job_overrides, initial_job_idx):
            overrides, choices, values = list(map(parse, lines)), [], []
            for line, override in zip(lines, overrides, strict=True):
                chooses_file = is_group(override.key_or_group) and not isinstance(override.value(), dict)
                if chooses_file or override.is_hydra_override():
                    choices.append(line)
                else:
                    values.append(override)
            config, defaults = composed(tuple(choices))
            ConfigLoaderImpl._apply_overrides_to_config(values, config)
            _describe_job(config, number, overrides)
            HydraConfig.instance().cfg = config  # type: ignore[assignment]
            try:
                result = self.task_function(_without_hydra(config))
            finally:
                HydraConfig.instance().cfg = before
            returns.append(JobReturn(overrides=lines, status=JobStatus.COMPLETED, _return_value=result))
            _restore(config, defaults, {re.split(r"[.\[]", override.key_or_group)[0] for override in values})
        return returns


def _without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _describe_job(config: DictConfig, number: int, overrides: list[Override]) -> None:
    """Sets what `${hydra:job.num}` and the like refer to."""
    hydra, naming = config.hydra, config.hydra.job.config.override_dirname
    own = [override for override in overrides if not override.is_hydra_override()]
    hydra.overrides.task = [override.input_line for override in own]
    hydra.job.override_dirname = get_overrides_dirname(own, naming.exclude_keys, naming.item_sep, naming.kv_sep)
    hydra.job.id, hydra.job.num = str(number), number
    hydra.runtime.output_dir = os.path.abspath(Path(str(hydra.sweep.dir), str(hydra.sweep.subdir)))  # noqa: PTH100


def _restore(config: DictConfig, defaults: DictConfig, keys: set[str]) -> None:
    with open_dict(config):
        for key in keys:
            if key in defaults.keys():  # noqa: SIM118  (`in` alone leaves out the keys that have no value yet)
                config[key] = defaults._get_node(key)
            elif key in config.keys():  # noqa: SIM118
                del config[key]
