"""The weights that an evaluation scores, with what is known of how they were made."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from robust_attention.attention import AttentionPlan
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.models import Model, load_model
from robust_attention.models.behaviour import measure_code, measure_outputs
from robust_attention.models.loading import (
    has_edited_source,
    load_published,
    model_from_checkpoint,
    model_hash,
    weights_hash,
    with_backends,
)
from robust_attention.models.swap import change_attention
from robust_attention.plugins.code_hash import code_hash
from robust_attention.runs.checkpoints import read_checkpoint
from robust_attention.runs.exports import WEIGHTS_NAME, state_hash
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.identity import Identity
from robust_attention.runs.settings import canonical, flatten, folder_name, spell
from robust_attention.runs.weight_source import WeightSource
from robust_attention.seeding import seeded

log = logging.getLogger(__name__)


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
    identity: Identity | None = None  # the checkpoint's own; after `identified`, all that is known
    has_edited_source: bool = False  # whether a plug-in's text differs from that of training
    validated_on: str | None = None  # a `split_record` of the training run's validation samples
    swapped_in: AttentionPlan | None = None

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
        source = WeightSource.parse(checkpoint)
        loaded = cls._as_trained(source, weights, "auto" if attention else backend, in_sweep)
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
        return replace(self, weights=which, run=run, remarks=remarks, swapped_in=plan)

    def identified(self, folder: RunFolder) -> Self:
        """Compares the code with that of training. If it computes something else, `weights` has `edited_code`.

        Args:
            folder: where its scores go. Nothing is written.
        """
        if self.file is None and self.swapped_in is None:  # Its hash says all that is known of it.
            return self
        known = self.identity or Identity()
        for place in dict.fromkeys([folder] if self.file is None else [folder, self.own_folder(Path())]):
            known = known.merged(Identity.known_of(place))
        code = measure_code(self.model, self.swapped_in if self.file is None else None)
        is_swap = self.swapped_in is not None
        outputs = measure_outputs(self.model, self.weights["hash"]) if code["values"] and self.file is not None else {}
        identity, edit = known.scored_with(code, outputs, is_swap=is_swap, may_be_original=not self.has_edited_source)
        if edit is None:
            return replace(self, identity=identity)
        log.warning(
            "The code has changed since %s, and the model %s something else. Its scores are recorded apart.",
            f"{folder.path} was first scored" if is_swap else f"{self.file} was trained",
            "computes" if is_swap or known.code else "may compute",
        )
        return replace(self, identity=identity, weights=self.weights | {"edited_code": edit})

    @classmethod
    def _as_trained(cls, source: WeightSource, weights: str, backend: str, in_sweep: bool) -> Self:
        if source.is_published:
            if backend != "auto" and not in_sweep:
                raise UserError(f"{source} has no backends to choose from; leave attention.backend out.")
            model = load_published(source, weights)
            state = model_hash(model)
            name = source.recorded_name(state)
            run: dict[str, Any] = {
                "task": model.default_task,
                "attention": None,
                "seed": None,
                "settings": {"pretrained": name},
            }
            which = {"hash": state, "kind": weights, "checkpoint": name}
            return cls(model, None, which, run, {})

        file = source.checkpoint_file()
        content = read_checkpoint(file)
        if in_sweep and not with_backends(content["model"]["attention"]):
            backend = "auto"
        model = model_from_checkpoint(content, file, weights=weights, backend=backend, warn_of_edits=False)
        made, progress = content["run"], content.get("progress")  # An imported model has none.
        which = {
            "hash": weights_hash(model.network),
            "kind": content.get("weights", {}).get("kind", weights),
            "checkpoint": file.name,
            **({key: progress[key] for key in ("step", "total_steps")} if progress else {}),
            "chosen_by": content["chosen_by"],
        }
        run = {
            "task": made["settings"]["task"],
            "attention": made["settings"]["attention"],
            "changed_attention": list(model.network.plan.changed_settings()),
            "seed": made["seed"],
            "settings": made["settings"],
            **({"training": {**progress, "environment": made["environment"]}} if progress else {}),
            **{key: made[key] for key in ("parent", "plugin_helpers") if made.get(key)},
        }
        return cls(
            model,
            file,
            which,
            run,
            made["config"],
            backend,
            identity=Identity.from_stored(made.get("identity")),
            has_edited_source=has_edited_source(content, model),
            validated_on=made.get("validated_on"),
        )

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
    def trained_data(self) -> dict[str, Any]:
        """The training run's `data.*`."""
        return self.run["settings"].get("data", {}) | self.config.get("data", {})

    @property
    def plugin_helpers(self) -> dict[str, str]:
        """Part of a cell's key. Those of training stand for any that compute the same."""
        own = self.model.backbone.plugin_helpers() if self.model.backbone else {}
        trained = self.run.get("plugin_helpers", {}) if self.swapped_in is None else {}
        return {name: trained.get(name, source) for name, source in own.items()}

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


@torch.no_grad()
def _probe(model: Model) -> str:
    """A hash of the model's output on one fixed input."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    with seeded(0, device):
        return state_hash({"output": model.probe(device)})
