"""What a variant is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from robust_attention.errors import UserError


@dataclass(frozen=True)
class Site:
    """Where in a model a variant sits. `tokens` is the longest sequence; layers count from 0."""

    heads: int
    head_dim: int
    tokens: int
    layer: int
    causal: bool = False
    grid: tuple[int, int] | None = None  # the rows and columns of an image's patches; None for text
    prefix_tokens: int = 0  # those before the patches, such as the class token
    depth: int | None = None  # the model's number of layers; an `AttentionPlan` fills it in


@dataclass(frozen=True)
class Context:
    """What changes from call to call, beside q, k and v."""

    key_padding_mask: Tensor | None = None  # [B, N], true at padding
    dropout: float = 0.0  # on attention weights; 0 outside training
    previous_values: Tensor | None = None  # [B, H, N, D]; None in layer 0
    first_values: Tensor | None = None  # [B, H, N, D], of layer 0
    layer_input: Tensor | None = None  # [B, N, C], from which q, k and v are projected
    state: Any = None  # what this variant returned beside its output in its last layer; None in its first


class Attended(NamedTuple):
    """A variant's output with scalars to log, and a scalar to add to the training loss."""

    output: Tensor
    statistics: dict[str, Tensor] | None = None
    auxiliary_loss: Tensor | None = None


Result = Tensor | Attended | tuple[Tensor | Attended, Any]


def split_result(result: Result) -> tuple[Attended, Any]:
    """Any of the forms that a variant returns, as an `Attended` and a state, which may be None."""
    attended: Any = result
    state = None
    if isinstance(result, tuple) and not isinstance(result, Attended) and len(result) == 2:
        attended, state = result
    return Attended(attended) if isinstance(attended, Tensor) else attended, state


class Carry(NamedTuple):
    """What travels from layer to layer. Kept on modules instead, it would go stale under activation checkpointing."""

    previous_values: Any = None
    first_values: Any = None
    states: tuple[Any, Any] = (None, None)  # of `attention`'s variant, and of `attention.others`'


class Variant(nn.Module):
    """The q/k/v mathematics of one layer. Arguments of `__init__` after `site` become config options."""

    default_layers: ClassVar[Sequence[int] | str] = "all"  # or "last"
    default_share_qk: ClassVar[bool] = False
    # If false, the host builds no query projection here, since it would never get a gradient.
    uses_queries: bool = True
    # 1 for a variant that needs an earlier layer's values; `layers=all` starts here.
    first_layer: ClassVar[int] = 0
    # Parameters that belong to particular tokens. They start afresh in a model that has others.
    position_bound: ClassVar[Sequence[str]] = ()
    # Parameters that get no weight decay. Those of one dimension, such as biases, never get any.
    no_weight_decay: Sequence[str] = ()
    # Those of q, k, v and the context's tensors whose gradient is cut on purpose. `check` reports them, and passes.
    detached_inputs: Sequence[str] = ()
    # True if a token's output uses no earlier token's query or `layer_input`, which a KV cache does not keep.
    works_with_cache: bool = False
    # Options that are newer than some of its runs. At their defaults they stay out of a run's settings and hash.
    added_options: ClassVar[Sequence[str]] = ()

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Result:
        """q, k, v and the output are [B, H, N, D]. `return output, state` hands tensors on to its next layer."""
        raise NotImplementedError

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | None:
        """For `attention_maps`: the [B, H, N, N] weights that it gives the values, or None if it has none."""
        return None

    @classmethod
    def query_defaults(cls, options: Mapping[str, Any]) -> tuple[bool, bool]:
        """`uses_queries` and `default_share_qk`. A variant overrides this if they depend on its options."""
        return cls.uses_queries, cls.default_share_qk

    def masks(self, context: Context) -> dict[str, Any]:
        """The arguments that every function in `ops` takes to hide attention weights."""
        return {"causal": self.site.causal, "key_padding_mask": context.key_padding_mask, "dropout": context.dropout}

    def describe(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """A line that a run prints once, such as the backend in use."""
        return None


def declares_for_its_forward(variant: Variant, name: str) -> bool:
    """False if it only inherits that attribute from a variant whose `forward` it has replaced."""
    for kind in type(variant).__mro__:
        if name in vars(kind):
            return True
        if "forward" in vars(kind):
            break
    return False


def parameters_without_decay(model: nn.Module) -> set[str]:
    """The full names of what the model's variants list in `no_weight_decay`."""
    variants = ((path, module) for path, module in model.named_modules() if isinstance(module, Variant))
    return {f"{path}.{name}".lstrip(".") for path, variant in variants for name in variant.no_weight_decay}


def call_variant(
    variant: Variant, is_other: bool, qkv: Sequence[Tensor], carry: Carry, **context: Any
) -> tuple[Attended, Carry]:
    """Runs a variant for a host layer, and returns what the next layer needs.

    Args:
        is_other: whether the layer is outside `attention.layers`.
        context: the `Context` fields that do not come from earlier layers.
    """
    q, k, v = qkv
    first = v if variant.site.layer == 0 else carry.first_values
    state = carry.states[1] if is_other else carry.states[0]
    given = Context(**context, previous_values=carry.previous_values, first_values=first, state=state)
    attended, state = split_result(variant(q, k, v, given))
    states = (carry.states[0], state) if is_other else (state, carry.states[1])
    return attended, Carry(v, first, states)


def require_earlier(values: Tensor | None, name: str) -> Tensor:
    if values is None:
        raise UserError(
            f"{name} needs the values of earlier layers; run the model's blocks through run_blocks, or pass each "
            "AttentionLayer the Carry of the last."
        )
    return values
