"""A model's size, and the arithmetic of its forward pass."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from robust_attention.models import Model
from robust_attention.ops.kernels.backends import recording_calls


def _attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    batch, heads, queries, width = q
    return 2 * batch * heads * queries * k[2] * (width + v[3])


def _fourier_score_flops(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
    """A sinc counts as one multiply-add, though it costs far more."""
    return _attention_flops(q, k, k) // 2


# PyTorch counts an operator without a formula as zero, its own attention on a CPU among them.
_FORMULAS = {
    torch.ops.robust_attention.fourier_log_weights: _fourier_score_flops,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
}


@torch.no_grad()
def model_cost(model: Model, device: torch.device) -> dict[str, int]:
    """`macs` counts the multiply-adds of matrix products and convolutions.

    They are for one image, or for one whole context of frequent words, with causal attention counted in full.
    """
    # Recording keeps the calls off the fused kernels, which may not have been checked in this type.
    with recording_calls(), FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
        model.run_example(device)
    return {"parameters": sum(weight.numel() for weight in model.parameters()), "macs": counter.get_total_flops() // 2}
