"""What every attention function does with its tensors first."""

import torch
from torch import Tensor

from robust_attention.errors import UserError


def prepare(key_padding_mask: Tensor | None, **tensors: Tensor) -> list[Tensor]:
    """They follow autocast, are checked, and are zero at padding: not even a NaN there reaches a product."""
    tensors = {name: follow_autocast(tensor) for name, tensor in tensors.items()}
    (first_name, first), *others = tensors.items()
    for name, other in others:
        if first.ndim != 4 or first.shape != other.shape:
            raise UserError(
                f"{first_name} is {list(first.shape)} and {name} is {list(other.shape)}; "
                "give both one shape, [B, H, N, D]."
            )
        if first.dtype != other.dtype or first.device != other.device or not first.is_floating_point():
            raise UserError(
                f"{first_name} is {first.dtype} on {first.device} and {name} is {other.dtype} on {other.device}; "
                "give both one floating-point type and one device."
            )
    if key_padding_mask is None:
        return list(tensors.values())
    if key_padding_mask.dtype != torch.bool or key_padding_mask.shape != (first.shape[0], first.shape[2]):
        raise UserError(
            f"key_padding_mask is {key_padding_mask.dtype} {list(key_padding_mask.shape)}; "
            f"give booleans of shape [B, N] = {[first.shape[0], first.shape[2]]}, true at padding."
        )
    return [tensor.masked_fill(key_padding_mask[:, None, :, None], 0) for tensor in tensors.values()]


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_length(x: Tensor) -> Tensor:
    """Along the last dimension. Zeros stay zeros."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return (x * length.clamp_min(1e-6).reciprocal()).to(x.dtype)


def follow_autocast(x: Tensor) -> Tensor:
    """As PyTorch's own attention does."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
