"""Sees what a model's attention layers are given, without changing the model.

Our variants are hooked. Any other model is seen through its calls of `scaled_dot_product_attention`.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from robust_attention.attention import Attended, Context, Variant
from robust_attention.attention.interface import Result, split_result
from robust_attention.attention.maps import map_of
from robust_attention.errors import UserError

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
SUPPORTED = "give a run of ours, a plain ViT of timm, or an encoder such as hf/google-bert/bert-base-uncased"


@dataclass
class Layer:
    """Tensors are [B, H, N, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    result: Attended
    products: list[dict[str, Any]]  # the arguments of its calls of the library's attention
    variant: Variant | None = None
    context: Context = field(default_factory=Context)
    name: str = ""  # of its block
    tokens: Tensor | None = None  # that block's output, [B, N, C]
    projected: Tensor | None = None  # the attention's output after its projection, [B, N, C]

    @property
    def values(self) -> Tensor:
        """What the weights are applied to: for Scaled attention, (I − S) v."""
        applied = self.products[-1]["value"] if self.products else None
        return applied if applied is not None and applied.shape == self.v.shape else self.v

    def weights(self) -> Tensor | None:
        """[B, H, N, N]: its variant's map, or else those of its one fused product. None if it has neither."""
        own = None if self.variant is None else map_of(self.variant, self.q, self.k, self.v, self.context)
        if own is not None or len(self.products) != 1:
            return own
        (product,) = self.products
        if not product["query"].shape[:3] == product["key"].shape[:3] == self.k.shape[:3]:
            return None
        identity = torch.eye(self.k.shape[2]).to(product["value"]).expand(*self.k.shape[:2], -1, -1)
        arguments: dict[str, Any] = product | {"value": identity}
        return scaled_dot_product_attention(**arguments)


class _Recorder(TorchFunctionMode):
    def __init__(self, has_variants: bool) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self._has_variants = has_variants
        self._products: list[dict[str, Any]] = []
        self._starts: list[int] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if function is scaled_dot_product_attention:
            product = dict(zip(_ARGUMENTS, arguments, strict=False)) | (options or {})
            if self._has_variants:
                self._products.append(product)
            else:
                self.layers.append(_plain_layer(product, result))
        # A layer's projection is the first linear map after its attention. GPT-2 writes it as `addmm`.
        elif function in (linear, torch.addmm) and self.layers and self.layers[-1].projected is None:
            batch, _, tokens, _ = self.layers[-1].k.shape
            self.layers[-1].projected = result.reshape(batch, tokens, -1)
        return result

    def after_variant(self, variant: Variant, inputs: Any, result: Result) -> None:
        q, k, v, context = inputs
        self.layers.append(Layer(q, k, v, split_result(result)[0], self._products, variant, context))
        self._products = []

    def before_block(self, *_: Any) -> None:
        self._starts.append(len(self.layers))

    def after_block(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """A layer's block is the outermost member of a list of modules that holds no other layer."""
        while isinstance(output, tuple | list):
            output = output[0]
        if len(self.layers) - self._starts.pop() == 1 and isinstance(output, Tensor) and output.ndim == 3:
            self.layers[-1].name, self.layers[-1].tokens = name, output


def _plain_layer(product: dict[str, Any], output: Tensor) -> Layer:
    q, k, v, mask = product["query"], product["key"], product["value"], product.get("attn_mask")
    if q.ndim != 4 or not q.shape == k.shape == v.shape or len(q) > 1:
        raise UserError(f"This model has attention that is not plain self-attention over all tokens; {SUPPORTED}.")
    if mask is not None and not (mask if mask.dtype == torch.bool else mask == 0).all():
        raise UserError(f"This model adds a bias or a window to its scores, so its kernel is another; {SUPPORTED}.")
    # The formulas divide by √D.
    factor = math.sqrt((product.get("scale") or q.shape[3] ** -0.5) * math.sqrt(q.shape[3]))
    return Layer(factor * q, factor * k, v, Attended(output), [product])


@contextmanager
def recording(network: nn.Module) -> Iterator[list[Layer]]:
    """The list fills as the network runs. A model that is not ours must be given one sample, with no padding."""
    variants = [module for module in network.modules() if isinstance(module, Variant)]
    recorder = _Recorder(bool(variants))
    with ExitStack() as stack:
        for variant in variants:
            stack.enter_context(variant.register_forward_hook(recorder.after_variant))
        for name, module in network.named_modules():
            if not isinstance(module, nn.ModuleList | nn.Sequential):
                continue
            for place, block in module.named_children():
                stack.enter_context(block.register_forward_pre_hook(recorder.before_block))
                stack.enter_context(block.register_forward_hook(partial(recorder.after_block, f"{name}.{place}")))
        stack.enter_context(recorder)
        yield recorder.layers
