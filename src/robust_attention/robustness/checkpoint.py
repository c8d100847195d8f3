"""The weights that an evaluation scores, with what is known of how they were made."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from robust_attention.attention import AttentionPlan, variant_class
from robust_attention.core.code_hash import code_hash
from robust_attention.core.plugins import has_changed, plugin_of
from robust_attention.core.runs import RunFolder
from robust_attention.core.settings import canonical, flatten, folder_name, spell
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.models import Backbone, Model, load_model
from robust_attention.models.checkpoints import (
    checkpoint_file,
    model_from_checkpoint,
    model_hash,
    read_checkpoint,
    weights_hash,
    with_backends,
)
from robust_attention.models.exports import WEIGHTS_NAME, state_hash
from robust_attention.models.pretrained import names_published_model, pretrained_name
from robust_attention.models.swap import change_attention


@dataclass(frozen=True)
class LoadedCheckpoint:
    model: Model
    file: Path | None
    weights: dict[str, Any]  # which weights these are
    run: dict[str, Any]  # the head of `results.json`
    config: dict[str, Any]  # of the training run; empty for a published model
    backend: str = "auto"
    reuses_scores: bool = True
    remarks: Sequence[str] = ()  # what a swap of its attention has lost or added

    @classmethod
    def load(
        cls,
        checkpoint: str,
        weights: str = "raw",
        backend: str = "auto",
        *,
        in_sweep: bool = False,
        attention: Mapping[str, Any] | None = None,
    ) -> Self:
        """`attention` has the `attention.*` keys to change. In a sweep, `backend` applies where there is one."""
        loaded = cls._as_trained(checkpoint, weights, "auto" if attention else backend, in_sweep)
        loaded.model.load_unchanged = partial(load_model, checkpoint, weights=weights)
        if not attention:
            return loaded
        changes = {**attention, **({} if backend == "auto" else {"backend": backend})}
        plan, remarks = change_attention(loaded.model, changes, trained_here=loaded.file is not None)
        if plan is None:  # The changes are those that it was trained with.
            return loaded if backend == "auto" else cls.load(checkpoint, weights, backend, in_sweep=in_sweep)
        return replace(loaded._swapped(plan, remarks), backend=backend)

    def _swapped(self, plan: AttentionPlan, remarks: list[str]) -> Self:
        """With a hash and settings of its own, so that its scores are never taken for the trained model's."""
        sources = [choice.plugin_source() for choice in plan.choices]
        code = digest([sources, plan.plugin_helpers()], 10) if any(sources) else None
        swap = canonical(plan.hashed_settings() | {"plugin_source": code})
        which = self.weights | {"hash": digest([self.weights["hash"], swap]), "trained_hash": self.weights["hash"]}
        changed = [key for key in plan.changed_settings() if key != "backend"]
        run = self.run | {"settings": self.run["settings"] | {"swap": swap}, "changed_swap": changed}
        self.model.is_swapped = True
        return replace(self, weights=which, run=run, remarks=remarks)

    @classmethod
    def _as_trained(cls, checkpoint: str, weights: str, backend: str, in_sweep: bool) -> Self:
        if names_published_model(checkpoint):
            if backend != "auto" and not in_sweep:
                raise UserError(f"{checkpoint} has no backends to choose from; leave attention.backend out.")
            model = load_model(checkpoint, weights=weights)
            state = model_hash(model)
            name = pretrained_name(checkpoint, state)
            run: dict[str, Any] = {
                "task": model.default_task,
                "attention": None,
                "seed": None,
                "settings": {"pretrained": name},
            }
            which = {"hash": state, "kind": weights, "checkpoint": name}
            return cls(model, None, which, run, {})

        file = checkpoint_file(Path(checkpoint))
        content = read_checkpoint(file)
        if in_sweep and not with_backends(content["model"]["attention"]):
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
        if edit := _edit_of(model.network, made):
            which["edited_plugin"] = edit
        run = {
            "task": made["settings"]["task"],
            "attention": made["settings"]["attention"],
            "changed_attention": list(model.network.plan.changed_settings()),
            "seed": made["seed"],
            "settings": made["settings"],
            **({"training": {**progress, "environment": made["environment"]}} if progress else {}),
            **{key: made[key] for key in ("parent", "plugin_helpers") if made.get(key)},
        }
        return cls(model, file, which, run, made["config"], backend)

    @classmethod
    def of_module(cls, model: Model, task: str, name: str | None = None) -> Self:
        """A model in memory, which must be in eval mode.

        It goes by its weights, its code and its output on one random input, which together name its folder. Since a
        module may depend on anything, each evaluation still scores it anew.
        """
        network = model.network
        parts = [weights_hash(network), sorted(map(code_hash, {type(part) for part in network.modules()}))]
        fingerprint = digest([*parts, _probe(model), model.stored()], 16)
        title = re.sub(r"[^\w.-]+", "_", name or type(network).__name__).strip(".")
        label = f"{title}@{fingerprint[:8]}"
        run = {"task": task, "attention": None, "seed": None, "settings": {"pretrained": label}}
        return cls(model, None, {"hash": fingerprint, "kind": "raw", "checkpoint": label}, run, {}, reuses_scores=False)

    @property
    def plugin_helpers(self) -> dict[str, str]:
        return self.model.backbone.plugin_helpers() if self.model.backbone else {}

    def scores_folder(self, runs_root: Path, run_dir: Path | None) -> RunFolder:
        folder = self.own_folder(runs_root) if run_dir is None else RunFolder(run_dir)
        if (swap := self.run["settings"].get("swap")) is None:
            return folder
        return folder.swap(folder_name([word.replace("=", "") for word in self.swap_words], swap))

    @property
    def swap_words(self) -> list[str]:
        """The variant that was swapped in, and those of its options that are not its defaults."""
        swap = flatten(self.run["settings"]["swap"])
        return [
            swap["name"],
            *(f"{key.removesuffix('.name')}={spell(swap.get(key))}" for key in self.run["changed_swap"]),
        ]

    def own_folder(self, runs_root: Path) -> RunFolder:
        """Where the scores of its unchanged model go, unless the user says otherwise."""
        if self.file is None:
            return RunFolder(runs_root / self.run["task"] / self.weights["checkpoint"].replace("/", "-"))
        file = self.file.absolute()
        if file.name == WEIGHTS_NAME:
            return RunFolder(self.file.parent)
        is_in_logs = any(folder.name == "logs" and RunFolder(folder.parent).exists() for folder in file.parents)
        if file.parent.name == "checkpoints" and not is_in_logs:
            return RunFolder(self.file.parent.parent if len(self.file.parts) > 2 else file.parent.parent)
        return RunFolder(self.file.with_name(f"{file.stem}-scores"))


def _edit_of(network: Backbone, run: dict[str, Any]) -> str | None:
    """A hash of the plug-ins' code if that has changed since the run, so that its scores are kept apart."""
    definitions = {"plugin_source": variant_class(network.plan.name), "backbone_source": type(network)}
    if network.plan.others is not None:
        definitions["others_source"] = network.plan.others.variant
    plugins = {key: plugin for key, one in definitions.items() if (plugin := plugin_of(one))}
    if not any(has_changed(definitions[key], run["settings"].get(key), run.get("plugin_helpers")) for key in plugins):
        return None
    source, helpers = "+".join(plugin["source"] for plugin in plugins.values()), network.plugin_helpers()
    return digest([source, helpers], 10) if helpers else source


@torch.no_grad()
def _probe(model: Model) -> str:
    """A hash of the model's output on one fixed input."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.manual_seed(0)
        return state_hash({"output": model.probe(device)})
