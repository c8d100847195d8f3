"""Where a run's curves go."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from robust_attention.errors import UserError
from robust_attention.options import require_choice, require_flag


@dataclass(frozen=True, kw_only=True)
class LoggerOptions:
    """The `logger.*` options. All but `name` are W&B's."""

    name: str = "csv"
    project: str = "robust-attention"
    entity: str | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        require_choice("logger", self.name, ("csv", "tensorboard", "wandb"))
        require_flag("logger.offline", self.offline)
        if self.name != "csv" and importlib.util.find_spec(self.name) is None:
            raise UserError(f"logger={self.name} is not installed; pip install 'robust-attention[{self.name}]'.")

    @contextmanager
    def open(self, folder: Path) -> Iterator[Logger]:
        if self.name != "wandb":
            yield (CSVLogger if self.name == "csv" else TensorBoardLogger)(folder, name="logs")
            return
        import wandb

        name = "/".join(folder.resolve().parts[-2:])
        try:
            yield WandbLogger(name, folder, offline=self.offline, project=self.project, entity=self.entity)
        except BaseException:
            wandb.finish(exit_code=1)
            raise
        # Left open, the run would also take in the next job of a sweep.
        wandb.finish()
