"""What `checkpoint=`, `init_from=` and `load_model` name: a run, a file, or a published model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from robust_attention.errors import UserError, some_of
from robust_attention.files import read_json
from robust_attention.runs.folder import RunFolder

PREFIXES = ("timm/", "hf/")
TIMM_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class WeightSource:
    text: str  # as the user gave it
    library: Literal["timm", "hf"] | None = None  # of a published model; None for a run, an export or a file
    folder: Path | None = None  # of a published model that has been downloaded

    @classmethod
    def parse(cls, path: str | os.PathLike[str]) -> Self:
        """A downloaded folder is known by its config.json, and needs no prefix. A path that exists is no Hub name."""
        text = os.fspath(path)
        for folder in (Path(name).expanduser() for name in (text, text.removeprefix("hf/"))):
            if (folder / _ADAPTER).is_file():
                raise adapter_error(folder)
            if "model_type" in _config_in(folder):
                return cls(text, "hf", folder)
        for place in (Path(name).expanduser() for name in (text, text.removeprefix("timm/"))):
            folder = place.parent if place.name in TIMM_WEIGHTS_FILES else place
            if "architecture" in _config_in(folder):
                return cls(text, "timm", folder)
        if text.startswith(PREFIXES) and not Path(text).exists():
            return cls(text, "timm" if text.startswith("timm/") else "hf")
        return cls(text)

    def __str__(self) -> str:
        return self.text

    @property
    def is_published(self) -> bool:
        return self.library is not None

    @property
    def path(self) -> Path:
        return Path(self.text).expanduser()

    @property
    def location(self) -> str:
        """Of a published model: its folder, or the name that its library downloads."""
        return str(self.folder or self.text.removeprefix(f"{self.library}/"))

    def recorded_name(self, weights_hash: str) -> str:
        """What a run records of weights from elsewhere. Local ones go by their hash, wherever they lie."""
        if not self.is_published:
            return f"weights@{weights_hash[:8]}"
        if self.folder is None:
            return self.text
        architecture = _config_in(self.folder)["model_type" if self.library == "hf" else "architecture"]
        return f"{self.library}/{architecture}@{weights_hash[:8]}"

    def checkpoint_file(self) -> Path:
        """The file itself, a run's `last.ckpt`, or an export's weights."""
        path, run = self.path, RunFolder(self.path)
        if path.is_file():
            return path
        if not path.is_dir():
            raise UserError(f"{path} does not exist; give a run folder, a checkpoint, timm/<name> or hf/<name>.")
        if run.last_checkpoint.is_file():
            return run.last_checkpoint
        if run.exported_weights.is_file():
            return run.exported_weights
        if run.is_swap:
            raise UserError(
                f"{path} holds only scores; give the run's own folder, and in eval add attention=<variant>."
            )
        others = [str(file) for file in run.checkpoints()]
        advice = f"give one of its others ({some_of(others)})" if others else "give a run that has saved one"
        raise UserError(f"{path} has no checkpoints/last.ckpt; {advice}.")


def _config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def adapter_error(source: object) -> UserError:
    return UserError(
        f"{source} holds a PEFT adapter ({_ADAPTER}), which would not be applied. Merge it into its base model with "
        "peft's merge_and_unload(), and save that and its tokenizer or processor into a new folder."
    )


def absolute(path: Any) -> str | None:
    """As a checkpoint stores it, to be of use from any folder. Names of published models and data stay as they are."""
    if path is None:
        return None
    place = Path(str(path)).expanduser()
    return str(path) if str(path).startswith(("hf:", *PREFIXES)) and not place.exists() else str(place.absolute())
