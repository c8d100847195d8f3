"""The model that `init_from` names, and how a run records it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robust_attention.attention import AttentionPlan
from robust_attention.errors import UserError
from robust_attention.models.checkpoints import (
    checkpoint_file,
    model_from_checkpoint,
    names_timm_model,
    read_checkpoint,
    weights_hash,
)
from robust_attention.models.kinds import Model, Network
from robust_attention.models.language_model import LanguageModel
from robust_attention.models.pretrained import load_timm_vit
from robust_attention.runs import RunFolder
from robust_attention.settings import settings_hash


@dataclass(frozen=True)
class Parent:
    model: Model
    # The same for all of one experiment's seeds, so that their children are one experiment too.
    settings: dict[str, Any]
    record: dict[str, Any]  # these very weights

    @classmethod
    def load(cls, name: str) -> Self:
        if names_timm_model(name):
            model: Model = load_timm_vit(name)
            return cls(model, {"pretrained": name}, {"source": name, "weights": weights_hash(model.network)})
        path = Path(name).expanduser()
        status = RunFolder(path).status()
        if status and status["step"] < status["total_steps"]:
            raise UserError(
                f"The run in {path} is at step {status['step']:,} of {status['total_steps']:,}; let it finish, "
                "or give init_from one of its checkpoints."
            )
        file = checkpoint_file(path)
        content = read_checkpoint(file)
        model, run = model_from_checkpoint(content, file), content["run"]
        step = (content.get("progress") or {}).get("step")
        settings = {
            "run": settings_hash(run["settings"]),
            "attention": run["settings"]["attention"]["name"],
            "step": "best" if content["chosen_by"] else step,
        }
        record = {"source": str(file), "weights": weights_hash(model.network), "seed": run["seed"], "step": step}
        return cls(model, settings, record)

    def keeping_queries(self, plan: AttentionPlan, attention: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unless the user ties q to k, the layers that stay softmax keep the queries that the parent has learnt."""
        assert isinstance(self.model.network, Network)
        keeps = attention.get("share_qk") is None and not self.model.network.plan.share_qk
        return {**attention, "share_qk": False} if keeps and len(plan.layers) < plan.depth else attention


def normalisation(parent: Parent | None) -> dict[str, Any]:
    """The mean and std that a parent's weights expect of an image; nothing if there is no such parent."""
    if parent is None or isinstance(parent.model, LanguageModel):
        return {}
    return {"mean": parent.model.preprocessing.mean, "std": parent.model.preprocessing.std}
