"""RPC-Attention (Teo and Nguyen, arXiv:2406.13762), with the published defaults."""

import torch
from torch import Tensor

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops.rpc import check_rpc_options, rpc_attention_with_shrinkage, rpc_backend


@register("rpc")
class RPC(Variant):
    default_layers = (0,)
    default_share_qk = True
    uses_queries = False

    def __init__(
        self,
        site: Site,
        iterations: int = 4,
        lam: float = 4.0,
        threshold: str = "released",
        backend: str = "auto",
    ) -> None:
        super().__init__(site)
        check_rpc_options(iterations, lam, threshold, backend, prefix="attention.")
        self.iterations, self.lam, self.threshold, self.backend = iterations, lam, threshold, backend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output, share = rpc_attention_with_shrinkage(
            k,
            v,
            iterations=self.iterations,
            lam=self.lam,
            threshold=self.threshold,
            backend=self.backend,
            **self.masks(context),
        )
        return Attended(output, {"shrinkage_share": share})

    def describe(self, device: torch.device, dtype: torch.dtype) -> str:
        backend = rpc_backend(self.backend, device, dtype, self.site.head_dim, self.site.tokens, self.site.causal)
        return f"RPC backend: {backend.name} ({backend.reason})"
