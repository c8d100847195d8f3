"""The model that `init_from` names, and how a run records it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robust_attention.attention import AttentionPlan
from robust_attention.errors import UserError, some_of
from robust_attention.models.base import BackboneConfig, LibraryModelConfig, Model
from robust_attention.models.loading import model_from_checkpoint, weights_hash
from robust_attention.models.timm.pretrained import load_pretrained_vit
from robust_attention.runs.checkpoints import ForeignFile, read_checkpoint
from robust_attention.runs.folder import RunFolder, expand, find_runs, unless_damaged
from robust_attention.runs.settings import differences, settings_hash
from robust_attention.runs.weight_source import WeightSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parent:
    model: Model
    # The same for all of one experiment's seeds, so that their children are one experiment too.
    settings: dict[str, Any]
    record: dict[str, Any]  # these very weights
    state: dict[str, Any] | None = None  # its checkpoint, if the child takes all of it

    @classmethod
    def load(cls, name: str, shape: BackboneConfig | None = None, *, whole_state: bool = False) -> Self:
        """`shape` is the child's config, which reads weights that are not ours."""
        source = WeightSource.parse(name)
        if source.is_published:
            return cls._pretrained(source, shape, whole_state)
        if unfinished := _unfinished(source.path):
            log.warning("%s", unfinished)
        file = source.checkpoint_file()
        try:
            content = read_checkpoint(file)
        except ForeignFile:
            return cls._pretrained(WeightSource(str(file)), shape, whole_state)
        model, run = model_from_checkpoint(content, file), content["run"]
        step = (content.get("progress") or {}).get("step")
        settings = {
            "run": settings_hash(run["settings"]),
            "attention": run["settings"]["attention"]["name"],
            "step": "best" if content["chosen_by"] else step,
            **({"state": "all"} if whole_state else {}),
        }
        record = {"source": str(file), "weights": weights_hash(model.network), "seed": run["seed"], "step": step}
        return cls(model, settings, record, content if whole_state else None)

    @classmethod
    def _pretrained(cls, source: WeightSource, shape: BackboneConfig | None, whole_state: bool) -> Self:
        model: Model
        if isinstance(shape, LibraryModelConfig):
            model = shape.load_pretrained(source)
        else:
            model = load_pretrained_vit(source, getattr(shape, "heads", 1))
        if whole_state:
            raise UserError(f"{source} has only weights; leave init_state out.")
        weights = weights_hash(model.network)
        return cls(model, {"pretrained": source.recorded_name(weights)}, {"source": source.text, "weights": weights})

    def keeping_queries(self, plan: AttentionPlan, attention: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unless the user ties q to k, the layers that stay softmax keep the queries that the parent has learnt."""
        keeps = attention.get("share_qk") is None and not self.model.network.plan.share_qk
        return {**attention, "share_qk": False} if keeps and len(plan.layers) < plan.depth else attention


def _unfinished(path: Path) -> str | None:
    status = unless_damaged(RunFolder(path).status)
    if status and status["step"] < status["total_steps"]:
        return f"init_from names an unfinished run: {path} is at step {status['step']} of {status['total_steps']}."
    return None


def choose_parent(pattern: str, attention: Mapping[str, Any], seed: int) -> str:
    """Of a folder of runs or a glob, the run with this variant and seed; if several have, with these options too."""
    paths = [] if WeightSource.parse(pattern).is_published else expand(pattern)
    runs = find_runs(paths)
    if not paths or (len(paths) == 1 and [run.path for run in runs] in ([], paths)):
        return str(paths[0]) if paths else pattern
    known = [(run, unless_damaged(run.status)) for run in runs if run.last_checkpoint.is_file()]
    theirs = {
        str(run.path): status["settings"]["attention"]
        for run, status in known
        if status and (status["seed"], status["settings"]["attention"]["name"]) == (seed, attention["name"])
    }
    alike = [
        path for path, other in theirs.items() if not differences(other, {key: attention.get(key) for key in other})
    ]
    # A run's settings lack the newer options that it left at their defaults.
    encoder = {key: value for key, value in attention.items() if not key.startswith("decoder_")}
    equal = [path for path in alike if not differences(theirs[path], encoder)]
    for fitting in (list(theirs), alike, equal):
        if len(fitting) == 1:
            if unfinished := _unfinished(Path(fitting[0])):
                raise UserError(f"{unfinished} Let it finish, or give init_from that run alone to take it as it is.")
            return fitting[0]
    which = f"attention={attention['name']} seed={seed}"
    if not theirs:
        raise UserError(f"{pattern} has no saved run of {which}; train one, or give init_from a single run.")
    raise UserError(
        f"{pattern} has several runs of {which} ({some_of(alike or list(theirs))}); narrow init_from with a glob."
    )
