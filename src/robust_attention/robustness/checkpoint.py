"""The weights that an evaluation scores, with what is known of how they were made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robust_attention.core.runs import RunFolder
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.models import Model, load_model
from robust_attention.models.checkpoints import (
    checkpoint_file,
    model_from_checkpoint,
    names_timm_model,
    read_checkpoint,
    weights_hash,
)
from robust_attention.models.exports import WEIGHTS_NAME
from robust_attention.models.kinds import Network
from robust_attention.models.pretrained import pretrained_name


@dataclass(frozen=True)
class LoadedCheckpoint:
    model: Model
    file: Path | None
    weights: dict[str, Any]  # which weights these are
    run: dict[str, Any]  # the head of `results.json`
    config: dict[str, Any]  # of the training run; empty for a timm model
    backend: str = "auto"

    @classmethod
    def load(cls, checkpoint: str, weights: str = "raw", backend: str = "auto", *, in_sweep: bool = False) -> Self:
        """In a sweep, `backend` applies to the models that have backends."""
        if names_timm_model(checkpoint):
            if backend != "auto" and not in_sweep:
                raise UserError(f"{checkpoint} has no backends to choose from; leave attention.backend out.")
            model = load_model(checkpoint, weights=weights)
            state = weights_hash(model.network)
            name = pretrained_name(checkpoint, state)
            run = {"task": "imagenet", "attention": None, "seed": None, "settings": {"pretrained": name}}
            which = {"hash": state, "kind": weights, "checkpoint": name}
            return cls(model, None, which, run, {})

        file = checkpoint_file(Path(checkpoint))
        content = read_checkpoint(file)
        if in_sweep and "backend" not in content["model"]["attention"]:
            backend = "auto"
        model = model_from_checkpoint(content, file, weights=weights, backend=backend)
        made, progress = content["run"], content.get("progress")  # An imported model has none.
        which = {
            "hash": weights_hash(model.network),
            "kind": content.get("weights", {}).get("kind", weights),
            "checkpoint": file.name,
            **({key: progress[key] for key in ("step", "total_steps")} if progress else {}),
            "chosen_by": content["chosen_by"],
        }
        # Scores that were made with other code are not reused.
        if isinstance(model.network, Network) and (source := model.network.plan.plugin_source()):
            helpers = model.network.plan.plugin_helpers()
            if source != made["settings"].get("plugin_source") or made.get("plugin_helpers", helpers) != helpers:
                which["edited_plugin"] = digest([source, helpers], 10) if helpers else source
        run = {
            "task": made["settings"]["task"],
            "attention": made["settings"]["attention"],
            "seed": made["seed"],
            "settings": made["settings"],
            **({"training": {**progress, "environment": made["environment"]}} if progress else {}),
            **{key: made[key] for key in ("parent", "plugin_helpers") if made.get(key)},
        }
        return cls(model, file, which, run, made["config"], backend)

    @property
    def plugin_helpers(self) -> dict[str, str]:
        network = self.model.network
        return network.plan.plugin_helpers() if isinstance(network, Network) else {}

    def own_folder(self, runs_root: Path) -> RunFolder:
        """Where its scores go unless the user says otherwise."""
        if self.file is None:
            return RunFolder(runs_root / "imagenet" / self.weights["checkpoint"].replace("/", "-"))
        file = self.file.absolute()
        if file.name == WEIGHTS_NAME:
            return RunFolder(self.file.parent)
        if file.parent.name == "checkpoints":
            return RunFolder(self.file.parent.parent if len(self.file.parts) > 2 else file.parent.parent)
        return RunFolder(self.file.with_name(f"{file.stem}-scores"))
