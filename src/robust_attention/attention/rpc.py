"""RPC-Attention (Teo and Nguyen, arXiv:2406.13762), with the published defaults."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.errors import UserError
from robust_attention.ops import attention_weights
from robust_attention.ops.arguments import prepare
from robust_attention.ops.rpc import ASYMMETRIC, check_rpc_options, rpc_attention_with_shrinkage, rpc_backend
from robust_attention.ops.rpc import reference as rpc_reference
from robust_attention.options import require


@register("rpc")
class RPC(Variant):
    works_with_cache = True
    default_layers = (0,)
    default_share_qk = True
    uses_queries = False
    added_options = ("queries",)

    def __init__(
        self,
        site: Site,
        iterations: int = 4,
        lam: float = 4.0,
        threshold: str = "released",
        backend: str = "auto",
        queries: bool = False,
    ) -> None:
        super().__init__(site)
        check_rpc_options(iterations, lam, threshold, backend, prefix="attention.")
        self.iterations, self.lam, self.threshold, self.backend = iterations, lam, threshold, backend
        self.queries = require("attention.queries", queries, bool)
        if queries:
            self.uses_queries, self.works_with_cache = True, False
            if backend == "triton":
                raise UserError(f"attention.queries is true, and {ASYMMETRIC}; leave attention.backend out.")

    @classmethod
    def query_defaults(cls, options: Mapping[str, Any]) -> tuple[bool, bool]:
        return (True, False) if options.get("queries") is True else super().query_defaults(options)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output, share = rpc_attention_with_shrinkage(
            k,
            v,
            iterations=self.iterations,
            lam=self.lam,
            threshold=self.threshold,
            backend=self.backend,
            q=q if self.queries else None,
            **self.masks(context),
        )
        return Attended(output, {"shrinkage_share": share})

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """The last iteration's."""
        masks: dict[str, Any] = {"causal": self.site.causal, "key_padding_mask": context.key_padding_mask}
        k, v = prepare(context.key_padding_mask, k=k, v=v)
        tau = rpc_reference.shrinkage_threshold(k, self.lam, self.threshold, **masks)
        *_, (_, _, cleaned) = rpc_reference.sweeps(k, v, tau, self.iterations, q=q if self.queries else None, **masks)
        return attention_weights(q if self.queries else cleaned, cleaned, **masks)

    def describe(self, device: torch.device, dtype: torch.dtype) -> str:
        if self.queries:
            return f"RPC backend: reference ({ASYMMETRIC})"
        backend = rpc_backend(self.backend, device, dtype, self.site.head_dim, self.site.tokens, self.site.causal)
        return f"RPC backend: {backend.name} ({backend.reason})"
