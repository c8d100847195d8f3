"""What an attack works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass(frozen=True)
class Target:
    """A batch under attack. Each image has its own generator, so its fate does not depend on the batch."""

    model: Callable[[Tensor], Tensor]
    images: Tensor
    labels: Tensor
    generators: Sequence[torch.Generator]
    bounds: tuple[float, float] = (0.0, 1.0)

    def part(self, rows: Tensor) -> "Target":
        generators = [self.generators[row] for row in rows.tolist()]
        return Target(self.model, self.images[rows], self.labels[rows], generators, self.bounds)

    def uniform(self, *shape: int) -> Tensor:
        """[B, *shape] in [0, 1); by default of the images' shape."""
        size = shape or self.images.shape[1:]
        return torch.stack([torch.rand(size, generator=one, device=self.images.device) for one in self.generators])

    def project(self, inputs: Tensor, eps: float) -> Tensor:
        """The nearest valid images within `eps` of the originals."""
        return inputs.clamp(self.images - eps, self.images + eps).clamp(*self.bounds)

    def gradient(self, inputs: Tensor) -> Tensor:
        """Of each image's cross-entropy. Zero where the model gives none, or none that is finite."""
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            loss = cross_entropy(self.model(inputs), self.labels, reduction="sum")
            if not loss.requires_grad:
                return torch.zeros_like(inputs)
            return torch.autograd.grad(loss, inputs, materialize_grads=True)[0].nan_to_num(0, 0, 0)

    @torch.no_grad()
    def margin(self, inputs: Tensor) -> Tensor:
        """The true logit less the best other one: negative once the model is fooled."""
        logits, labels = self.model(inputs), self.labels[:, None]
        return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(1)
