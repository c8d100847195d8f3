"""Seeds the global random generators of Python, NumPy and PyTorch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


def seed_all(seed: int, device: torch.device = _CPU) -> None:
    """Of PyTorch's generators, those of the CPU and of `device`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(seed: int = 0, device: torch.device = _CPU) -> Iterator[None]:
    """`seed_all` within the block. Afterwards the generators go on as if it had not run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            seed_all(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
