"""What tells one call of a fused kernel from another."""

from typing import NamedTuple

import torch

# The operator, type, head width, whether it is causal, and whether its sequences are long.
# Calls of one case share a backend and a schedule.
Case = tuple[str, torch.dtype, int, bool, bool]

_LONGEST_SHORT_SEQUENCE = 512


def case_of(operator: str, dtype: torch.dtype, width: int, tokens: int, causal: bool) -> Case:
    if tokens > _LONGEST_SHORT_SEQUENCE:  # Under torch.compile the comparison may be symbolic, and no key.
        return operator, dtype, width, causal, True
    return operator, dtype, width, causal, False


class KernelCall(NamedTuple):
    """All that decides which code Triton builds for a call."""

    operator: str  # "RPC" or "Fourier"
    dtype: torch.dtype
    heads: int
    tokens: int
    width: int
    causal: bool = False
    padding: bool = False
    dropout: float = 0.0

    @property
    def case(self) -> Case:
        return case_of(self.operator, self.dtype, self.width, self.tokens, self.causal)

    def __str__(self) -> str:
        masks = [name for name in ("causal", "padding", "dropout") if getattr(self, name)]
        shape = f"{self.tokens} tokens of width {self.width}"
        return f"{self.operator} kernel ({', '.join([str(self.dtype).removeprefix('torch.'), shape, *masks])})"


def uses_tf32(dtype: torch.dtype) -> bool:
    """The kernels follow PyTorch's own matrix products."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
