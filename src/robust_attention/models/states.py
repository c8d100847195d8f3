"""Whether weights fit a network, and whether they are the same as others."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def misfits_of(network: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """The names that only one of them has, or that they have in different shapes."""
    wanted = {name: tensor.shape for name, tensor in network.state_dict().items()}
    found = {name: tensor.shape for name, tensor in state.items()}
    return sorted(name for name in wanted | found if wanted.get(name) != found.get(name))


def state_hash(state: Mapping[str, Tensor]) -> str:
    """The same for equal weights, whichever file or device holds them."""
    content = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        content.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return content.hexdigest()[:16]
