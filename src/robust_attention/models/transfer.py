"""Carries one model's weights into another, and accounts for every tensor of both."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from robust_attention.errors import UserError, some_of
from robust_attention.models.base import Backbone, Model
from robust_attention.runs.settings import canonical, spell

State = dict[str, Tensor]

_MUST_AGREE = ("patch_size", "width", "depth", "heads", "mlp_ratio", "cutoffs", "decoder_depth")


@dataclass(frozen=True)
class Transfer:
    """Names of tensors. Of a `qkv` projection, the queries' part is `qkv.weight[q]` or `qkv.bias[q]`."""

    kept: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # what was done to make kept ones fit

    def __str__(self) -> str:
        groups = {"not loaded": self.dropped, "new": self.added}
        parts = [f"{title}: {some_of(name_patterns(names), 6)}" for title, names in groups.items() if names]
        return "; ".join([f"{len(self.kept)} tensors loaded", *dict.fromkeys(self.changes), *parts])


def name_patterns(names: Iterable[str]) -> list[str]:
    shortened = (re.sub(r"^(decoder|head)\..*|(?<=\.)(\d+|weight|bias)\b", _wildcard, name) for name in names)
    return list(dict.fromkeys(shortened))


def _wildcard(found: re.Match[str]) -> str:
    return f"{found[1]}.*" if found[1] else "*"


def misfits_of(network: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """The names that only one of them has, or that they have in different shapes."""
    wanted = {name: tensor.shape for name, tensor in network.state_dict().items()}
    found = {name: tensor.shape for name, tensor in state.items()}
    return sorted(name for name in wanted | found if wanted.get(name) != found.get(name))


def transfer_model(source: Model, target: Model) -> Transfer:
    """Between two models of one kind, or between a classifier and a segmenter's encoder."""
    if source.reads != target.reads:
        raise UserError(
            f"init_from mixes a model of {source.reads} with one of {target.reads}; "
            "start from a model of this task's input."
        )
    return transfer_weights(source.network, target.network, target.head_rows(source))


def transfer_weights(source: Backbone, target: Backbone, head_rows: list[int] | None = None) -> Transfer:
    """`head_rows` are the target's classes among the source's. Without them, a classifier's head starts afresh."""
    _require_same_shape(source, target)
    same_kind = source.architecture == target.architecture
    old, new = ("", "") if same_kind else (source.weights_prefix, target.weights_prefix)
    wanted = target.state_dict()
    offered = {new + name.removeprefix(old): tensor for name, tensor in source.state_dict().items()}
    transfer, usable = Transfer(), dict(offered)
    for name in (new + name.removeprefix(old) for name in source.head_names()):
        if head_rows is None:
            del usable[name]
        else:
            usable[name] = usable[name][head_rows]
    same_tokens = _fit_positions(usable, wanted, target.prefix_positions, transfer) and same_kind
    layers = {new + name.removeprefix(old): module for name, module in source.named_modules()}
    for name, layer in target.named_modules():
        if not hasattr(layer, "share_qk") or name not in layers:
            continue
        # The source's layer may be timm's own, which has queries and no variant.
        fit_queries(usable, name, getattr(layers[name], "share_qk", False), bool(layer.share_qk), transfer)
        if layer.share_qk and f"{name}.qkv.weight" not in wanted:
            transfer.changes.append("where q is tied to k, the queries go unused")
        variant: Any = layer.variant
        before: Any = getattr(layers[name], "variant", nn.Identity())
        # A variant's parameters mean nothing to another variant, nor a table of positions to other tokens.
        if type(before) is not type(variant):
            afresh = list(before.state_dict())
        else:
            afresh = [] if same_tokens else list(variant.position_bound)
        for parameter in afresh:
            usable.pop(f"{name}.variant.{parameter}", None)
    usable = {name: tensor for name, tensor in usable.items() if name in wanted and tensor.shape == wanted[name].shape}
    target.load_state_dict(wanted | usable)
    transfer.kept.extend(usable)
    transfer.dropped.extend(name.removeprefix(new) for name in offered if name not in usable)
    transfer.added.extend(name for name in wanted if name not in usable)
    target.require_loaded(transfer.added)
    if not usable:
        raise UserError(
            f"No tensor of init_from fits this model, which is a '{target.architecture}'; "
            f"add model={source.architecture}, or start from other weights."
        )
    return transfer


def fit_queries(state: State, layer: str, was_shared: bool, is_shared: bool, transfer: Transfer) -> None:
    """Drops the queries' projection, or starts one as a copy of the keys', which changes no output."""
    for name in (f"{layer}.qkv.weight", f"{layer}.qkv.bias"):
        if name in state and is_shared and not was_shared:
            state[name] = state[name][len(state[name]) // 3 :]
            transfer.dropped.append(f"{name}[q]")
        elif name in state and was_shared and not is_shared:
            state[name] = torch.cat([state[name].chunk(2)[0], state[name]])
            transfer.added.append(f"{name}[q]")
            transfer.changes.append("queries start as copies of the keys")


def _require_same_shape(source: Backbone, target: Backbone) -> None:
    theirs, ours = canonical(asdict(source.shape)), canonical(asdict(target.shape))
    if differing := [key for key in _MUST_AGREE if key in theirs and key in ours and theirs[key] != ours[key]]:
        words = " ".join(f"model.{key}={spell(theirs[key])}" for key in differing)
        raise UserError(f"The weights of init_from do not fit this model; add {words}, or start from others.")


def _fit_positions(state: State, wanted: State, prefix: int, transfer: Transfer) -> bool:
    """Resizes a table of positions, whose first `prefix` rows belong to no patch. Returns whether it fitted already."""
    for name in wanted.keys() & state.keys():
        if name.endswith("pos_embed") and state[name].shape != wanted[name].shape:
            before, after = (round((table[name].shape[1] - prefix) ** 0.5) for table in (state, wanted))
            if state[name].shape == (1, before**2 + prefix, wanted[name].shape[-1]):
                state[name] = resample_abs_pos_embed(state[name], [after, after], [before, before], prefix)
                transfer.changes.append(f"positions resized from {before}×{before} to {after}×{after}")
            return False
    return True
