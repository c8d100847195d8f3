"""Lets `hydra/launcher=slurm` have options. Hydra only composes the jobs; `robust_attention.cli.slurm` submits them."""

from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher


class SlurmLauncher(BasicLauncher):
    def __init__(self, **options: Any) -> None:
        super().__init__()
