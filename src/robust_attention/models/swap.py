"""Changes the attention of a trained model: one of ours, a timm ViT, or a transformer of Hugging Face."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from robust_attention.attention import AttentionPlan, Variant
from robust_attention.errors import UserError, some_of
from robust_attention.models.base import Backbone, Model
from robust_attention.models.hf.attention import is_hf_model, swap_hf_attention
from robust_attention.models.hf.backbones import HFBackbone
from robust_attention.models.timm.attention import swap_timm_attention
from robust_attention.models.transfer import Transfer, name_patterns, transfer_weights
from robust_attention.runs.settings import differences


def swap_attention(
    model: nn.Module,
    name: str,
    *,
    layers: Sequence[int] | int | str | None = None,
    share_qk: bool | None = None,
    **options: Any,
) -> Transfer:
    """Changes `model` in place, or not at all. Make the optimiser afterwards.

    Args:
        model: what `load_model` returns, a backbone of ours, a timm `VisionTransformer`, or a model of `transformers`.
        name, layers, options: as `attention`, `attention.layers` and the variant's other `attention.*` keys.
        share_qk: true ties q to k in every layer. By default the other layers stay as they were trained.

    Returns:
        The names of the tensors that were `kept`, `dropped` and `added`.
    """
    host: Any = model.network if isinstance(model, Model) else model
    attention = {"name": name, "layers": layers, "share_qk": share_qk, **options}
    if isinstance(host, Backbone):
        return _swap_backbone(host, _tied_as_trained(host, attention))
    return swap_hf_attention(host, attention) if is_hf_model(host) else swap_timm_attention(host, attention)


def _tied_as_trained(network: Backbone, attention: Mapping[str, Any]) -> dict[str, Any]:
    """Unless the user says otherwise, no layer gains or loses queries that its variant does not force it to."""
    trained, filled = network.plan.settings(), dict(attention)
    if "decoder_share_qk" in trained and filled.get("decoder_share_qk") is None:
        filled["decoder_share_qk"] = trained["decoder_share_qk"]
    if filled.get("share_qk") is None:
        plan = network.shape.plan(filled | {"share_qk": True})
        has_other_layers = len(plan.layers) < plan.depth
        if trained["share_qk"] or (has_other_layers and (plan.others is None or plan.others.uses_queries)):
            filled["share_qk"] = trained["share_qk"]
    return filled


def _swap_backbone(network: Backbone, attention: Mapping[str, Any]) -> Transfer:
    plan = network.shape.plan(attention)
    if isinstance(network, HFBackbone):
        transfer = swap_hf_attention(network.hf, plan.settings(), getattr(network.shape, "image_size", None))
        network.plan = plan
        return transfer
    for name, module in network.named_modules():
        if name and (module._forward_hooks or module._forward_pre_hooks):
            raise UserError(f"The model's {name} has hooks, which would be lost; add them afterwards.")
    weight = next(network.parameters())
    twin = type(network)(network.shape, network.outputs, attention).to(weight.device, weight.dtype)
    transfer = transfer_weights(network, twin, list(range(network.outputs)))
    frozen = {name for name, weight in network.named_parameters() if not weight.requires_grad}
    for name, weight in twin.named_parameters():
        if name in frozen:
            weight.requires_grad_(False)
    if any(getattr(module, "recompute", False) for module in network.modules()):
        twin.set_activation_checkpointing()
    twin.train(network.training)
    for name, part in [*twin.named_children(), *twin.named_parameters(recurse=False), ("plan", twin.plan)]:
        setattr(network, name, part)
    return transfer


def change_attention(model: Model, changes: Mapping[str, Any], *, trained_here: bool) -> tuple[Any, list[str]]:
    """Applies `attention=` and `attention.*` at test time. New parameters start alike in every process.

    Args:
        changes: options alone, or with the trained variant's name, change its settings. Another name starts from
            its own defaults.
        trained_here: false for a published model, whose own attention is not our `softmax`.

    Returns:
        The new plan, or None if the changes are none. And a sentence on each kind of tensor that is lost or untrained.
    """
    trained: dict[str, Any] = model.backbone.plan.settings() if model.backbone else {"name": "softmax"}
    attention = dict(changes)
    if attention.get("name") in (None, trained["name"]):
        # The trained tying is decided anew, since other layers or options may need another.
        kept = {key: value for key, value in trained.items() if key != "share_qk"}
        if isinstance(kept.get("others"), dict) and isinstance(others := attention.get("others"), dict):
            is_same = others.get("name", kept["others"]["name"]) == kept["others"]["name"]
            attention["others"] = kept["others"] | others if is_same else others
        attention = kept | attention | {"name": trained["name"]}
    if model.backbone is not None and trained_here:
        wanted = model.backbone.shape.plan(_tied_as_trained(model.backbone, attention))
        if not differences(wanted.hashed_settings(), model.backbone.plan.hashed_settings()):
            return None, []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transfer = swap_attention(model, **attention)
    plan = model.backbone.plan if model.backbone else _timm_plan(model.network, attention)
    return plan, _describe_changes(transfer)


def _timm_plan(host: nn.Module, attention: Mapping[str, Any]) -> AttentionPlan:
    return AttentionPlan(sum(isinstance(module, Variant) for module in host.modules()), **attention)


def _describe_changes(transfer: Transfer) -> list[str]:
    queries = [name for name in transfer.dropped if name.endswith("[q]")]
    kinds = {
        "drops trained queries": queries,
        "drops trained parameters": [name for name in transfer.dropped if name not in queries],
        "adds untrained parameters": transfer.added,
    }
    return [
        f"The swap {what} ({some_of(name_patterns(names))}), so the model may need fine-tuning."
        for what, names in kinds.items()
        if names
    ]
