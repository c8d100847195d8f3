"""Puts a variant into one model of `transformers`, through its attention interface. No class is patched."""

import copy
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from robust_attention.attention import AttentionPlan, Carry, Site, Variant
from robust_attention.attention.interface import call_variant, declares_for_its_forward
from robust_attention.attention.softmax import Softmax
from robust_attention.errors import UserError
from robust_attention.models.transfer import Transfer
from robust_attention.ops import softmax_attention
from robust_attention.runs.settings import canonical

# The name of our attention function in transformers' registries, and of the variant's settings in a config.
NAME = "robust_attention"
MODEL_TYPES = ("bert", "distilbert", "dinov2", "gpt2", "llama", "roberta", "vit")

# By the name of the queries' projection. GPT-2 has one matrix for q, k and v.
_KEY_PROJECTIONS = {"q_proj": "k_proj", "q_lin": "k_lin", "query": "key"}
_UNKNOWN_TERMS = ("softcap", "position_bias", "sliding_window", "s_aux", "cu_seq_lens_q")


@dataclass
class Call:
    """What the layers of one forward pass share. It travels as a keyword, so that no module keeps state."""

    returns_extras: bool = False  # whether the caller reads the two last fields
    has_gradients: bool = field(default_factory=lambda: torch.is_grad_enabled())
    carries: dict[int, Carry] = field(default_factory=lambda: {0: Carry()})  # what each layer is given
    statistics: dict[str, Tensor] = field(default_factory=dict)
    auxiliary_losses: dict[int, Tensor] = field(default_factory=dict)


def is_hf_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def sites_of(config: Any, image_size: int | None = None) -> list[Site]:
    """The site of each layer. It refuses an architecture whose attention may hold more than we know of."""
    if config.model_type not in MODEL_TYPES:
        raise UserError(
            f"The attention of a {config.model_type} model cannot be changed; choose from {', '.join(MODEL_TYPES)}."
        )
    if getattr(config, "add_cross_attention", False):
        raise UserError("This model has cross-attention, which no variant takes; choose one without.")
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    if hasattr(config, "patch_size"):
        side = (image_size or config.image_size) // config.patch_size
        tokens, grid, prefix = side**2 + 1, (side, side), 1
    else:
        tokens, grid, prefix = config.max_position_embeddings, None, 0
    is_decoder = config.model_type in ("gpt2", "llama") or (
        config.model_type in ("bert", "roberta") and config.is_decoder
    )
    causal = bool(is_decoder and getattr(config, "is_causal", True))
    return [Site(heads, width, tokens, layer, causal, grid, prefix) for layer in range(config.num_hidden_layers)]


def swap_hf_attention(model: Any, attention: Mapping[str, Any], image_size: int | None = None) -> Transfer:
    """`swap_attention` for a model of `transformers`. One that was swapped before keeps what fits the new variant."""
    sites = sites_of(model.config, image_size)
    hosts = {name: one for name, one in model.named_modules() if hasattr(one, "is_causal") and hasattr(one, "scaling")}
    if len(hosts) != len(sites) or not all(type(one).__module__.startswith("transformers.") for one in hosts.values()):
        raise UserError("This model's attention layers are not those that transformers builds; give an unchanged one.")
    plan = AttentionPlan(len(sites), **attention)
    variants = [plan.build(site) for site in sites]

    before, transfer = list(model.state_dict()), Transfer()
    for (name, host), variant in zip(hosts.items(), variants, strict=True):
        tied = plan.ties_queries(variant, attention.get("share_qk"))
        _install(host, name, variant, tied, transfer)
        host.is_other = variant.site.layer not in plan.layers
    transfer.kept.extend(
        name for name in before if name not in transfer.dropped and f"{name}[q]" not in transfer.dropped
    )

    if model.config._attn_implementation != NAME:
        _use_our_function(model)
    ties, settings = {host.share_qk for host in hosts.values() if host.variant.uses_queries}, plan.settings()
    if ties:  # If they differ, the variant ties by default, and the other layers have kept their queries.
        settings["share_qk"] = ties.pop() if len(ties) == 1 else None
    setattr(model.config, NAME, canonical(settings))
    return transfer


def _install(host: Any, name: str, variant: Variant, tied: bool, transfer: Transfer) -> None:
    """Makes the variant a submodule, so that it is saved, moved and trained with its layer."""
    weight, earlier = next(host.parameters()), getattr(host, "variant", None)
    variant.to(weight.device, weight.dtype).train(host.training)
    new, old = variant.state_dict(), {} if earlier is None else earlier.state_dict()
    kept = {
        key: old[key]
        for key in old
        if type(earlier) is type(variant) and key in new and new[key].shape == old[key].shape
    }
    variant.load_state_dict(new | kept)
    transfer.dropped.extend(f"{name}.variant.{key}" for key in old if key not in kept)
    transfer.added.extend(f"{name}.variant.{key}" for key in new if key not in kept)
    if tied != getattr(host, "share_qk", False):
        projection = next((one for one in _KEY_PROJECTIONS if hasattr(host, one)), "c_attn")
        names = [f"{name}.{projection}.{key}[q]" for key in getattr(host, projection).state_dict()]
        (transfer.dropped if tied else transfer.added).extend(names)
        if not tied:
            _start_queries_as_keys(host, projection, variant.site)
        if projection != "c_attn":  # DistributedDataParallel refuses a parameter that gets no gradient.
            getattr(host, projection).requires_grad_(not tied)
    if earlier is None:
        host.register_forward_pre_hook(_pass_layer_input, with_kwargs=True)
    host.variant, host.share_qk = variant, tied


@torch.no_grad()
def _start_queries_as_keys(host: Any, projection: str, site: Site) -> None:
    """A layer that was tied then computes what it did. Its own queries would be those from before its training."""
    factor = 1 / (host.scaling * site.head_dim**0.5)
    for name, weight in getattr(host, projection).named_parameters():
        if projection == "c_attn":
            queries, keys, _ = weight.chunk(3, -1)
            queries.copy_(factor * keys)
        else:
            heads = getattr(getattr(host, _KEY_PROJECTIONS[projection]), name).unflatten(0, (-1, site.head_dim))
            weight.copy_(factor * heads.repeat_interleave(site.heads // len(heads), 0).flatten(0, 1))


def _use_our_function(model: Any) -> None:
    register()
    # Another model may have been built from the same config object.
    shared, own = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    own._attn_implementation = NAME
    # This is saved, so that transformers' own `from_pretrained` cannot return to softmax without a word.
    own.attn_implementation = NAME
    model.base_model.register_forward_pre_hook(_start_call, with_kwargs=True)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, partial(_real_tokens, (causal_mask_function, bidirectional_mask_function)))


def _start_call(_: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    return arguments, options if "variant_call" in options else options | {"variant_call": Call()}


def _pass_layer_input(_: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    return arguments, options | {"layer_input": arguments[0] if arguments else options["hidden_states"]}


def _real_tokens(
    known_functions: tuple[Any, ...],
    *,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    attention_mask: Tensor | None = None,
    q_offset: Any = 0,
    **_: Any,
) -> Tensor | None:
    """In place of a [B, 1, N, N] mask, the layers get the [B, N] one of the real tokens."""
    if mask_function not in known_functions:
        raise UserError(
            "A variant takes causal attention and padding, and no packed sequences or windows; pad the sequences, "
            "and give attention_mask."
        )
    if isinstance(q_offset, Tensor) or q_offset + q_length != kv_length:
        raise UserError("A variant cannot use a static cache, or a mask longer than its tokens; use the default cache.")
    return attention_mask


def _padding_in(mask: Tensor | None, q: Tensor, k: Tensor, causal: bool) -> Tensor | None:
    """[B, N], true at padding. A caller's 4-D mask reaches us as it is, and may hide nothing else."""
    if mask is None:
        return None
    if mask.ndim == 2:
        return ~mask.bool()
    queries, keys = q.shape[2], k.shape[2]
    visible = (mask if mask.dtype == torch.bool else mask == 0).expand(len(q), -1, queries, keys)
    real = visible[:, :1, -1:]
    expected = real.expand_as(visible).tril(keys - queries) if causal else real.expand_as(visible)
    has_bias = mask.dtype != torch.bool and bool(((mask != 0) & (mask > -1e4)).any())
    if has_bias or not torch.equal(visible, expected):
        raise UserError("A variant takes causal attention and padding, and this 4-D mask holds more; give a 2-D one.")
    return ~real[:, 0, 0]


def _attend(
    host: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers calls this with q, k and v after RoPE and the cache, and before grouped heads are repeated."""
    call = _checked_call(host, options)
    variant, layer_input, new = host.variant, options["layer_input"], q.shape[2]
    layer, padding = variant.site.layer, _padding_in(attention_mask, q, k, variant.site.causal)
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if scaling is not None and not math.isclose(scaling, q.shape[3] ** -0.5):
        q = q * (scaling * q.shape[3] ** 0.5)
    # RoPE leaves q and k in float32 under autocast.
    q, k, carry = q.to(v.dtype), k.to(v.dtype), call.carries[layer]

    if cached := k.shape[2] - new:
        _require_cache_support(variant)
        if new == 1 and type(variant).forward is Softmax.forward:
            call.carries[layer + 1] = Carry(v, v if layer == 0 else carry.first_values, carry.states)
            q = variant.scaled(k[:, :, -1:] if host.share_qk else q)
            output = softmax_attention(q, k, v, key_padding_mask=padding, dropout=dropout)
            return output.transpose(1, 2), None
        # A variant takes a query for each key. The cached tokens get zeros, and their outputs are dropped.
        q, layer_input = pad(q, (0, 0, cached, 0)), pad(layer_input, (0, 0, cached, 0))

    qkv = k if host.share_qk else q, k, v
    result, carry = call_variant(
        variant, host.is_other, qkv, carry, key_padding_mask=padding, dropout=dropout, layer_input=layer_input
    )
    if layer + 1 not in call.carries:  # Activation checkpointing runs a layer again.
        call.carries[layer + 1] = carry
        for name, value in (result.statistics or {}).items():
            call.statistics[f"layer{layer}/{name}"] = value.detach().clone()
        if result.auxiliary_loss is not None:
            if host.training and not call.returns_extras:
                raise UserError("This model cannot return the variant's auxiliary loss; train it with init_from=hf/...")
            call.auxiliary_losses[layer] = result.auxiliary_loss
    return result.output[:, :, cached:].transpose(1, 2).contiguous(), None


def _checked_call(host: Any, options: Mapping[str, Any]) -> Call:
    if not hasattr(host, "variant"):
        raise UserError("This model was saved with a variant; load it with robust_attention.from_pretrained.")
    call = options.get("variant_call")
    if call is None or host.variant.site.layer not in call.carries:
        raise UserError("A variant needs every layer to run, in turn; call the model or its base_model.")
    if call.has_gradients and not torch.is_grad_enabled():
        raise UserError("Reentrant checkpointing would lose gradients between the layers; give use_reentrant=False.")
    if options.get("output_attentions"):
        raise UserError("output_attentions does not see a variant; use robust_attention.attention_maps.")
    for name in _UNKNOWN_TERMS:
        if options.get(name) is not None:
            raise UserError(f"A variant cannot honour {name}; leave it out.")
    if options.get("is_causal") not in (None, host.variant.site.causal):
        raise UserError("A variant is causal or not from the swap on; set config.is_causal before it, not in a call.")
    return call


def _require_cache_support(variant: Variant) -> None:
    if not (variant.site.causal and variant.works_with_cache and declares_for_its_forward(variant, "works_with_cache")):
        raise UserError(
            f"{type(variant).__name__} may need the queries of earlier tokens, which a KV cache does not keep; "
            "give use_cache=False."
        )
