"""The values of `trainer.precision`, and what each means for PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The type of autocast. `tf32` is float32 whose matrix products and convolutions run on tensor cores.
PRECISIONS = {
    "32-true": torch.float32,
    "tf32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Switches TF32 on or off for matrix products and for convolutions, where PyTorch has it on by default."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]
