"""Whether weights fit a network."""

from collections.abc import Mapping

from torch import Tensor, nn


def misfits_of(network: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """The names that only one of them has, or that they have in different shapes."""
    wanted = {name: tensor.shape for name, tensor in network.state_dict().items()}
    found = {name: tensor.shape for name, tensor in state.items()}
    return sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
