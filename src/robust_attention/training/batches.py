"""How the global batch is shared among devices and accumulation steps."""

from dataclasses import dataclass
from typing import Self

from robust_attention.errors import UserError
from robust_attention.options import require_integer


@dataclass(frozen=True)
class BatchPlan:
    size: int
    ranks: int
    accumulation: int

    @classmethod
    def fit(cls, size: int, ranks: int, most_per_device: int, accumulation: int | None = None) -> Self:
        """Unless it is given, the least accumulation that keeps a device's batch within its limit."""
        require_integer("batch_size", size)
        require_integer("max_device_batch", most_per_device)
        parts, cause = ranks, f"{ranks} devices"
        if accumulation is not None:
            parts *= require_integer("trainer.accumulate_grad_batches", accumulation)
            cause = f"{ranks} device(s) × {accumulation} accumulation steps"
        if size % parts:
            below = size // parts * parts
            near = f"{below} or {below + parts}" if below else str(parts)
            raise UserError(f"batch_size={size} cannot be divided among {cause}; use {near}.")
        share = size // ranks
        fitting = (n for n in range(1, share + 1) if share % n == 0 and share // n <= most_per_device)
        return cls(size, ranks, accumulation or next(fitting))

    @property
    def per_device(self) -> int:
        return self.size // (self.ranks * self.accumulation)

    def __str__(self) -> str:
        return f"{self.size} = {self.ranks} device(s) × {self.per_device} × {self.accumulation} accumulation step(s)"
