"""Compares a fused kernel's output and gradients with those of the reference in float64.

The inputs are made so that rounding stays small, which leaves a wide gap between a sound kernel and a faulty one.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_attention.ops.arguments import prepare
from robust_attention.ops.fourier import fourier_attention
from robust_attention.ops.fourier import reference as fourier_reference
from robust_attention.ops.kernels.calls import KernelCall, uses_tf32
from robust_attention.ops.rpc import reference as rpc_reference
from robust_attention.ops.rpc import rpc_attention
from robust_attention.ops.rpc import threshold as rpc_threshold
from robust_attention.ops.softmax import softmax_attention

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 2e-2

# A first, a middle and a last iteration. In three, an ordinary entry of A stays within ±6 and an outlier beyond τ,
# so that no entry lies where rounding would decide whether the clamp acts.
_ITERATIONS, _TAU, _OUTLIER = 3, 7.0, 24.0
_LARGEST_TILE = 128


def tolerance(dtype: torch.dtype) -> float:
    """The largest relative error that passes."""
    return _TF32_TOLERANCE if uses_tf32(dtype) else _TOLERANCES[dtype]


def kernel_errors(call: KernelCall, device: torch.device) -> dict[str, float]:
    """The relative error of the kernel's output and of each gradient. The random state is left as it was."""
    # Triton builds the same code for this smaller call.
    tokens = min(call.tokens, 2 * _LARGEST_TILE + call.tokens % _LARGEST_TILE)
    call = call._replace(heads=min(call.heads, 2), tokens=tokens)
    q, k, v, upstream = _inputs(call, device)
    padding = None
    if call.padding:  # On the left in one sample, and on the right in the other.
        left = torch.arange(tokens, device=device) < tokens // 4
        padding = torch.stack([left, left.flip(0)])
    masks = {"causal": call.causal, "key_padding_mask": padding}

    errors: dict[str, float] = {}
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        kept = _dropout_factors(call, v, masks) if call.dropout else 1.0
        for kernel, weights, inputs in _OPERATORS[call.operator](q, k, v):
            attend = partial(_seeded_kernel, kernel, dropout=call.dropout, **masks)
            _note_errors(errors, "", attend, partial(_reference, weights, kept, masks), inputs, upstream)
        if call.operator == "RPC":  # τ has so small a share in the keys' gradient that it is also checked alone.
            (keys,) = prepare(padding, k=k)
            for threshold in rpc_reference.THRESHOLDS:
                options = {"lam": _TAU, "threshold": threshold, **masks}
                pair = [partial(ops.shrinkage_threshold, **options) for ops in (rpc_threshold, rpc_reference)]
                _note_errors(errors, "threshold's ", pair[0], pair[1], {"k": keys}, upstream[..., 0].abs().float())
    return errors


def _note_errors(
    errors: dict[str, float],
    prefix: str,
    kernel: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    upstream: Tensor,
) -> None:
    """Raises each entry of `errors` to what this comparison finds."""
    found = _with_gradients(kernel, inputs, upstream)
    exact = _with_gradients(reference, {name: x.double() for name, x in inputs.items()}, upstream.double())
    with torch.no_grad():  # Inference runs other code, which keeps nothing for a backward pass.
        found["output in inference"], exact["output in inference"] = kernel(**inputs), exact["output"]
    for name in found:
        key = prefix + name
        errors[key] = max(errors.get(key, 0.0), _relative_error(found[name], exact[name]))


def _inputs(call: KernelCall, device: torch.device) -> list[Tensor]:
    """q, k, v and the output's gradient, within ±1 and strided as a projection leaves them."""
    generator = torch.Generator().manual_seed(0)
    drawn = 2 * torch.rand(2, call.tokens, 4, call.heads, call.width, generator=generator, device="cpu") - 1
    return list(drawn.to(device, call.dtype).permute(2, 0, 3, 1, 4))


_Check = tuple[Callable[..., Tensor], Callable[..., Tensor], dict[str, Tensor]]  # the kernel, exact weights, inputs


def _rpc_checks(q: Tensor, k: Tensor, v: Tensor) -> Iterator[_Check]:
    """One for each threshold. Every other key has an outlier, so that shrinkage acts."""
    rows = torch.arange(0, k.shape[2], 2, device=k.device)
    places = ..., rows, rows // 2 % k.shape[3]
    k[places] = _OUTLIER * q[places].sign()
    for threshold in rpc_reference.THRESHOLDS:
        lam = _TAU / rpc_reference.shrinkage_threshold(k, 1.0, threshold).mean().item()
        options: dict[str, Any] = {"lam": lam, "threshold": threshold}
        yield (
            partial(rpc_attention, iterations=_ITERATIONS, **options),
            partial(_rpc_weights, **options),
            {"k": k, "v": v},
        )


def _rpc_weights(k: Tensor, v: Tensor, lam: float, threshold: str, **masks: Any) -> Tensor:
    """The attention weights of the last iteration."""
    tau = rpc_reference.shrinkage_threshold(k, lam, threshold, **masks)
    *_, (_, _, cleaned) = rpc_reference.sweeps(k, v, tau, _ITERATIONS, **masks)
    return softmax_attention(cleaned, cleaned, _identity(v), **masks)


def _fourier_checks(q: Tensor, k: Tensor, v: Tensor) -> Iterator[_Check]:
    r = 2 / math.sqrt(max(k.shape[3], 2))  # The weights then differ widely, and no sinc is near a zero.

    def weights(q: Tensor, k: Tensor, v: Tensor, **masks: Any) -> Tensor:
        return fourier_reference.attend(r * q, r * k, _identity(v), 0.0, dropout=0.0, **masks)

    yield partial(fourier_attention, r=r), weights, {"q": q, "k": k, "v": v}


_OPERATORS = {"RPC": _rpc_checks, "Fourier": _fourier_checks}


def _identity(like: Tensor) -> Tensor:
    """With these values, attention gives its weights."""
    batch, heads, tokens, _ = like.shape
    return torch.eye(tokens, dtype=like.dtype, device=like.device).expand(batch, heads, -1, -1)


def _reference(weights: Callable[..., Tensor], kept: Tensor | float, masks: dict[str, Any], **inputs: Tensor) -> Tensor:
    inputs = dict(zip(inputs, prepare(masks["key_padding_mask"], **inputs), strict=True))
    return weights(**inputs, **masks) * kept @ inputs["v"]


def _dropout_factors(call: KernelCall, v: Tensor, masks: dict[str, Any]) -> Tensor:
    """0 for each weight that the kernel drops under `_seeded_kernel`, and 1/(1 − p) for the others.

    With equal keys all weights are positive, and values from an identity matrix show some columns of them at a time.
    """
    zeros, columns = torch.zeros_like(v), []
    if call.operator == "RPC":
        kernel = partial(rpc_attention, zeros, iterations=1)
    else:
        kernel = partial(fourier_attention, zeros, zeros, r=1.0)
    for part in pad(_identity(v), (0, -call.tokens % call.width)).split(call.width, 3):
        columns.append(_seeded_kernel(kernel, v=part.contiguous(), dropout=call.dropout, **masks))
    kept = torch.cat(columns, 3)[..., : call.tokens] != 0

    visible = softmax_attention(zeros.double(), zeros.double(), _identity(v.double()), **masks) != 0
    count = visible.sum().item()
    dropped = (visible & ~kept).sum().item()
    if abs(dropped - call.dropout * count) > 6 * math.sqrt(call.dropout * count) + 1:
        return torch.zeros_like(kept, dtype=torch.float64)  # It drops the wrong share, so the comparison must fail.
    return kept.double() / (1 - call.dropout)


def _seeded_kernel(kernel: Callable[..., Tensor], **arguments: Any) -> Tensor:
    with _seeded(arguments["v"].device):
        return kernel(**arguments, backend="triton")


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Seeds that device's generator, and restores it afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        else:
            torch.default_generator.manual_seed(0)
        yield


def _with_gradients(attend: Callable[..., Tensor], inputs: dict[str, Tensor], upstream: Tensor) -> dict[str, Tensor]:
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    output = attend(**leaves)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
    return {"output": output.detach()} | {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}


def _relative_error(found: Tensor, exact: Tensor) -> float:
    """Infinite for a result that is not finite. With one token a gradient is zero, so the norm counts as at least 1."""
    error = ((found.double() - exact).norm() / exact.norm().clamp_min(1)).item()
    return error if math.isfinite(error) else math.inf
