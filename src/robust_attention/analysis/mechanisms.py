"""What the robust variants claim to change: the collapse of tokens and heads, and what shrinkage removes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from robust_attention.analysis.analyzed_model import AnalyzedModel
from robust_attention.analysis.layer_statistics import head_distance, token_similarity
from robust_attention.analysis.recording import Layer
from robust_attention.attention.rpc import RPC
from robust_attention.ops.rpc.reference import shrinkage_threshold, sweeps

_REPLACED_SHARE = 1 / 8


@torch.no_grad()
def collapse(layer: Layer) -> dict[str, float]:
    """The mean cosine between a block's output tokens, and the mean L2 distance between two heads' weights."""
    assert layer.tokens is not None
    found, weights = {"token_similarity": token_similarity(layer.tokens[0])}, layer.weights()
    if weights is not None and layer.k.shape[1] > 1:
        found["head_distance"] = head_distance(weights[0])
    return {name: float(value) for name, value in (found | (layer.result.statistics or {})).items()}


def removed_by_shrinkage(layer: Layer) -> Tensor:
    """Each token's mean |S| over the iterations, heads and features, [N]."""
    rpc = layer.variant
    assert isinstance(rpc, RPC)
    k, v, causal = layer.k.double(), layer.v.double(), rpc.site.causal
    tau = shrinkage_threshold(k, rpc.lam, rpc.threshold, causal=causal)
    iterations = sweeps(k, v, tau, rpc.iterations, causal=causal, q=layer.q.double() if rpc.queries else None)
    removed = [sparse.abs().mean((0, 1, 3)) for _, sparse, _ in iterations]
    return torch.stack(removed).mean(0)


def shrinkage_view(analyzed: AnalyzedModel, image: Any, seed: int) -> dict[str, Any] | None:
    """The first RPC layer on an image, and on that image with some patches replaced by black and white noise."""
    model: Any = analyzed.model
    if model is None or not hasattr(model.network.shape, "grid"):
        return None
    clean, generator = analyzed.encode(image), torch.Generator().manual_seed(seed)
    side, grid = clean.shape[2], model.network.shape.grid
    replaced = torch.randperm(grid**2, generator=generator) < max(1, round(_REPLACED_SHARE * grid**2))
    noise = model.normalise(torch.randint(2, clean.shape, generator=generator))
    corrupted = noise.where(interpolate(replaced.view(1, 1, grid, grid).float(), side) > 0, clean)
    view: dict[str, Any] = {"replaced": replaced.view(grid, grid).tolist()}
    for name, inputs in (("clean", clean), ("corrupted", corrupted)):
        layers = analyzed.layers(analyzed.network, inputs)
        layer = next((one for one in layers if isinstance(one.variant, RPC) and "decoder" not in one.name), None)
        if layer is None:
            return None
        pixels = 255 * (inputs[0] * model.std + model.mean)
        view["layer"], view[name] = (
            layer.name,
            {
                "pixels": pixels.round().clamp(0, 255).byte().permute(1, 2, 0).numpy(),
                "removed": removed_by_shrinkage(layer)[1:].view(grid, grid).tolist(),
                "share": float((layer.result.statistics or {})["shrinkage_share"]),
            },
        )
    return view
