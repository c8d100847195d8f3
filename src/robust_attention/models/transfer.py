"""Carries one model's weights into another, and accounts for every tensor of both."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from robust_attention.attention import AttentionLayer
from robust_attention.core.settings import canonical, spell
from robust_attention.errors import UserError, some_of
from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.decoder import LanguageModel
from robust_attention.models.kinds import Model
from robust_attention.models.segmenter import Segmenter
from robust_attention.models.vit import VisionTransformer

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
        parts = [f"{title}: {some_of(_patterns(names), 6)}" for title, names in groups.items() if names]
        return "; ".join([f"{len(self.kept)} tensors loaded", *dict.fromkeys(self.changes), *parts])


def _patterns(names: Iterable[str]) -> list[str]:
    shortened = (re.sub(r"^(decoder|head)\..*|(?<=\.)(\d+|weight|bias)\b", _wildcard, name) for name in names)
    return list(dict.fromkeys(shortened))


def _wildcard(found: re.Match[str]) -> str:
    return f"{found[1]}.*" if found[1] else "*"


def transfer_model(source: Model, target: Model) -> Transfer:
    """Between two models of one kind, or between a classifier and a segmenter's encoder."""
    if isinstance(source, LanguageModel) != isinstance(target, LanguageModel):
        raise UserError("init_from mixes a model of text with one of images; start from a model of this task's input.")
    if isinstance(source, LanguageModel) and isinstance(target, LanguageModel):
        if source.vocabulary.fingerprint != target.vocabulary.fingerprint:
            raise UserError("init_from names a model with another vocabulary; train on the text that it was made from.")
        return transfer_weights(source.network, target.network)
    assert not isinstance(source, LanguageModel) and not isinstance(target, LanguageModel)
    known = {name: row for row, name in enumerate(source.classes)}
    both_classify = isinstance(source, ImageClassifier) and isinstance(target, ImageClassifier)
    rows = [known[name] for name in target.classes] if both_classify and known.keys() >= {*target.classes} else None
    return transfer_weights(source.network, target.network, head_rows=rows)


def transfer_weights(source: nn.Module, target: nn.Module, head_rows: list[int] | None = None) -> Transfer:
    """`head_rows` are the target's classes among the source's. Without them, a classifier's head starts afresh."""
    _require_same_shape(source, target)
    same_kind = type(source) is type(target)
    old, new = _prefix(source, same_kind), _prefix(target, same_kind)
    wanted = target.state_dict()
    offered = {new + name.removeprefix(old): tensor for name, tensor in source.state_dict().items()}
    transfer, usable = Transfer(), dict(offered)

    if isinstance(source, VisionTransformer):
        for name in (f"{new}head.weight", f"{new}head.bias"):
            if head_rows is None:
                usable.pop(name, None)
            else:
                usable[name] = usable[name][head_rows]
    same_tokens = _fit_positions(usable, wanted, transfer) and same_kind
    layers = {new + name.removeprefix(old): module for name, module in source.named_modules()}
    for name, layer in target.named_modules():
        if isinstance(layer, AttentionLayer) and isinstance(before := layers.get(name), AttentionLayer):
            fit_queries(usable, name, before.share_qk, layer.share_qk, transfer)
            # A variant's parameters mean nothing to another variant, nor a table of positions to other tokens.
            if type(before.variant) is not type(layer.variant):
                afresh = list(before.variant.state_dict())
            else:
                afresh = [] if same_tokens else list(layer.variant.position_bound)
            for parameter in afresh:
                usable.pop(f"{name}.variant.{parameter}", None)

    usable = {name: tensor for name, tensor in usable.items() if name in wanted and tensor.shape == wanted[name].shape}
    target.load_state_dict(wanted | usable)
    transfer.kept.extend(usable)
    transfer.dropped.extend(name.removeprefix(new) for name in offered if name not in usable)
    transfer.added.extend(name for name in wanted if name not in usable)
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


def _prefix(network: nn.Module, same_kind: bool) -> str:
    return "encoder." if isinstance(network, Segmenter) and not same_kind else ""


def _require_same_shape(source: nn.Module, target: nn.Module) -> None:
    theirs, ours = canonical(vars(source.shape)), canonical(vars(target.shape))
    if differing := [key for key in _MUST_AGREE if key in theirs and key in ours and theirs[key] != ours[key]]:
        words = " ".join(f"model.{key}={spell(theirs[key])}" for key in differing)
        raise UserError(f"The weights of init_from do not fit this model; add {words}, or start from others.")


def _fit_positions(state: State, wanted: State, transfer: Transfer) -> bool:
    """Whether they fitted as they were."""
    for name in wanted:
        if name.endswith("pos_embed") and state[name].shape != wanted[name].shape:
            before, after = (round((table[name].shape[1] - 1) ** 0.5) for table in (state, wanted))
            state[name] = resample_abs_pos_embed(state[name], [after, after], [before, before])
            transfer.changes.append(f"positions resized from {before}×{before} to {after}×{after}")
            return False
    return True
