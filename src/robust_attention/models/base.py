"""What training, checkpoints and scoring need of a model, and backbones by name.

A `Backbone` is the network. A `Model` holds one, with what it needs to read its input, such as classes or a vocabulary.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from robust_attention.attention import AttentionPlan, Site, Variant
from robust_attention.errors import UserError
from robust_attention.models.blocks import Extras, set_activation_checkpointing
from robust_attention.options import Options
from robust_attention.plugins.loading import helpers_of
from robust_attention.plugins.registry import Registry
from robust_attention.runs.weight_source import WeightSource

B = TypeVar("B", bound=type["Backbone"])


@dataclass(frozen=True, kw_only=True)
class BackboneConfig(Options):
    """A subclass's fields are the `model.*` options. They are stored in checkpoints, and feed a run's hash.

    It has a field `depth` and a method `site`, or else overrides `plan` and `variants`.
    """

    key_prefix = "model"

    def site(self, layer: int) -> Site:
        """The heads and tokens of that layer's attention."""
        raise NotImplementedError

    def plan(self, attention: Mapping[str, Any]) -> AttentionPlan:
        return AttentionPlan(self.depth, **attention)  # type: ignore[attr-defined]

    def variants(self, attention: Mapping[str, Any]) -> list[Variant]:
        """Builds the variants alone, which lets them refuse their options before there is a model."""
        return self.plan(attention).variants(self.site)

    def settings(self) -> dict[str, Any]:
        """What it adds to a run's settings and hash."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class LibraryModelConfig(BackboneConfig):
    """Of another library's model, which trains as it is where its attention cannot be changed."""

    @cached_property
    def sites(self) -> list[Site] | UserError:
        """Those of its layers, or why it takes no variant."""
        raise NotImplementedError

    def load_pretrained(self, source: WeightSource) -> "Model":
        """Reads `init_from` when it names a published model or a plain file of weights."""
        raise NotImplementedError

    @property
    def takes_variants(self) -> bool:
        return not isinstance(self.sites, UserError)

    def plan(self, attention: Mapping[str, Any]) -> AttentionPlan:
        if not isinstance(self.sites, UserError):
            return AttentionPlan(len(self.sites), **attention)
        plan = AttentionPlan(1, **attention) if attention["name"] == "softmax" else None
        if plan is None or plan.changed_settings():
            raise self.sites
        return plan

    def variants(self, attention: Mapping[str, Any]) -> list[Variant]:
        plan, sites = self.plan(attention), self.sites
        return [] if isinstance(sites, UserError) else plan.variants(sites.__getitem__)


class Model(nn.Module):
    """What `load_model` returns. This class serves a task whose backbone takes its batches as they are."""

    reads: ClassVar[str] = "tensors"  # `init_from` carries weights only between models that read the same
    default_task: ClassVar[str | None] = None  # scores one that was not trained here
    # In `eval`: loads this model again as it was trained, which a transfer attack may take as its source.
    load_unchanged: Callable[[], "Model"] | None = None
    # Of one that was trained here: its `task`, and the `data` and `suites` options that `evaluate` starts from.
    # `chosen_by` and `validated_on` are its checkpoint's.
    training_run: dict[str, Any] | None = None
    is_swapped = False  # whether `eval` has changed its attention

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    @property
    def backbone(self) -> "Backbone | None":
        """The network, unless it is a user's own module or a pretrained timm model."""
        return self.network if isinstance(self.network, Backbone) else None

    def stored(self) -> dict[str, Any]:
        """What `from_stored` needs beside the backbone's config, as plain data."""
        return {"outputs": self.network.outputs}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], build: Callable[[int], "Backbone"]) -> Self:
        """`build` makes the backbone from its number of outputs."""
        return cls(build(stored["outputs"]))

    def run_example(self, device: torch.device) -> None:
        """A forward pass on one blank sample, from which the cost is counted and the kernels are checked."""
        self(self.network.example_input().to(device))

    def probe_input(self, device: torch.device) -> Any:
        """A small input, perhaps from the global random generator."""
        return self.network.example_input().to(device)

    def probe(self, device: torch.device) -> Tensor:
        """The output on `probe_input`, which tells two models apart."""
        return self(self.probe_input(device))

    def normalisation(self) -> dict[str, Any]:
        """The `mean` and `std` that its weights expect of an image."""
        return {}

    def head_rows(self, source: Any) -> list[int] | None:
        """For `init_from`: this model's outputs among those of `source`. None starts its head afresh."""
        return None


class Backbone(nn.Module):
    """A subclass builds its layers from `self.shape` and `self.plan`, and defines `forward_with_extras`.

    Args:
        shape: an instance of its `config_class`.
        outputs: the number of classes or words.
        attention: the `attention.*` options.
    """

    architecture: ClassVar[str]  # its name, which `register_backbone` sets
    config_class: ClassVar[type[BackboneConfig]]
    model_class: ClassVar[type[Model]] = Model
    # In front of the tensors' names that it shares with other backbones, such as `blocks.0.attn.qkv.weight`.
    weights_prefix: ClassVar[str] = ""

    def __init__(self, shape: Any, outputs: int, attention: Mapping[str, Any]) -> None:
        super().__init__()
        self.shape, self.outputs = shape, outputs
        self.plan = shape.plan(attention)

    def forward_with_extras(self, inputs: Tensor) -> tuple[Tensor, Extras]:
        """The output, and what `run_blocks` collected from the variants."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_with_extras(inputs)[0]

    def example_input(self) -> Tensor:
        """A batch of one sample. Backbones for images and text need none."""
        raise UserError(
            f"The backbone '{self.architecture}' needs a method example_input; return one sample, [1, ...]."
        )

    @property
    def label(self) -> str:
        """Stands for it in the name of a run's folder."""
        width = f"x{self.shape.width}" if hasattr(self.shape, "width") else ""
        return f"{self.architecture}{self.plan.depth}{width}"

    def no_weight_decay(self) -> set[str]:
        """The names of parameters that are not decayed, beside biases and norms."""
        return set()

    def set_activation_checkpointing(self) -> None:
        set_activation_checkpointing(self)

    def head_names(self) -> list[str]:
        """The tensors that have a row for each class."""
        return []

    @property
    def prefix_positions(self) -> int:
        """The rows of `pos_embed` before those of the patches."""
        return 1

    def require_loaded(self, added: list[str]) -> None:
        """May refuse an `init_from` that left those tensors at their random start."""

    def plugin_helpers(self) -> dict[str, str]:
        return self.plan.plugin_helpers() | helpers_of(type(self))

    def stored(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "shape": asdict(self.shape), "attention": self.plan.settings()}


BACKBONES = Registry[Backbone]("backbone", "register_backbone", "model")


def register_backbone(name: str) -> Callable[[B], B]:
    """A class decorator that makes `model=<name>` work, and lets checkpoints of the backbone be loaded."""
    BACKBONES.require_name(name)

    def add(backbone: B) -> B:
        if not (isinstance(backbone, type) and issubclass(backbone, Backbone)):
            raise UserError(f"'{name}' is not a backbone; derive it from robust_attention.models.Backbone.")
        config = getattr(backbone, "config_class", None)
        if not (isinstance(config, type) and is_dataclass(config) and issubclass(config, BackboneConfig)):
            raise UserError(
                f"The backbone '{name}' needs a config_class; give a dataclass derived from BackboneConfig."
            )
        BACKBONES.add(name, backbone)
        backbone.architecture = name
        return backbone

    return add
